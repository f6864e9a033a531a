import json

import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import load_file, save_file

from ekiden.core.errors import EkidenError
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.loading import check_and_digest, load_weights
from ekiden.models.sharding import MESH_AXIS
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from tests.support.checkpoints import write_checkpoint
from tests.support.runners import DEVICES

EMBEDDING = "model.embed_tokens.weight"


def digest(folder, dtype="float32"):
    return check_and_digest(Checkpoint(folder), Split(read_spec(folder), 1), dtype)


def rewrite(folder, changes):
    """Merge the checkpoint into one file. A change to None drops the tensor."""
    tensors = {
        name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()
    }
    for path in folder.glob("model*"):
        path.unlink()
    kept = {name: value for name, value in (tensors | changes).items() if value is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def test_the_digest_follows_the_weights_and_not_their_files(tmp_path):
    original = digest(write_checkpoint("llama", tmp_path / "shards"))
    assert digest(rewrite(write_checkpoint("llama", tmp_path / "merged"), {})) == original
    assert digest(tmp_path / "shards", "bfloat16") != original
    assert digest(rewrite(tmp_path / "merged", {"model.norm.weight": np.ones(128, np.float32)})) != original


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (None, "lacks the tensor model.norm.weight"),
        (np.ones(7, np.float32), r"model.norm.weight .* shape \[7\], but config.json implies \[128\]"),
        (np.ones(128, np.int8), "model.norm.weight .* is I8"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, tensor, complaint):
    with pytest.raises(EkidenError, match=complaint):
        digest(rewrite(write_checkpoint("qwen2", tmp_path), {"model.norm.weight": tensor}))


def test_a_truncated_file_is_named(tmp_path):
    file = write_checkpoint("qwen2", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(EkidenError, match=r"Cannot read .*model\.safetensors"):
        digest(tmp_path)


def test_a_vocabulary_that_does_not_divide_is_padded(tmp_path):
    table = np.random.default_rng(0).random((381, 128), np.float32)
    config = rewrite(write_checkpoint("qwen2", tmp_path), {EMBEDDING: table}) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 381}))
    mesh = Mesh(np.array(DEVICES[:4]), (MESH_AXIS,))
    model = load_weights(Checkpoint(tmp_path), Split(read_spec(tmp_path), 4), "float32", mesh)
    np.testing.assert_array_equal(model.embedding, np.pad(table, [(0, 3), (0, 0)]))
    np.testing.assert_array_equal(model.head.kernel, np.asarray(model.embedding).T)
