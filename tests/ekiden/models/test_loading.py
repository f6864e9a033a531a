import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from ekiden.core.errors import EkidenError
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.inspection import check_and_digest, find_storage
from ekiden.models.loading import bytes_per_device, load_weights
from ekiden.models.sharding import make_mesh
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.models.weights import describe
from tests.support.checkpoints import write_checkpoint
from tests.support.prediction_head import PlainHead
from tests.support.runners import DEVICES
from tests.support.weights import seeded_weights

EMBEDDING = "model.embed_tokens.weight"


def digest(folder, dtype="float32", quantization="auto"):
    checkpoint, spec = Checkpoint(folder), read_spec(folder)
    return check_and_digest(checkpoint, spec, find_storage(checkpoint, spec, quantization), dtype)


def load(folder, tensor=1, ranks=1, experts=None, quantization="auto"):
    checkpoint, split = Checkpoint(folder), Split(read_spec(folder), tensor, ranks, experts)
    weights = describe(split.spec, find_storage(checkpoint, split.spec, quantization))
    model = load_weights(checkpoint, weights, split, "float32", make_mesh(DEVICES[: split.devices], ranks))
    held = {id(array): array.addressable_data(0).nbytes for array in jax.tree.leaves(model)}
    assert sum(held.values()) == bytes_per_device(weights, split, "float32")
    return model


def rewrite(folder, changes):
    """Merge the checkpoint into one file. A change to None drops the tensor."""
    tensors = seeded_weights(json.loads((folder / "config.json").read_text()), seed=0)
    for path in folder.glob("model*"):
        path.unlink()
    kept = {name: value for name, value in (tensors | changes).items() if value is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def test_a_head_stores_its_experts_its_own_way_and_changes_the_digest(tmp_path):
    head = PlainHead("qwen3_5_moe")
    checkpoint, spec = Checkpoint(head.write(tmp_path)), read_spec(tmp_path)
    storage = replace(find_storage(checkpoint, spec, "auto"), mtp=True)
    assert len(storage.stacked_experts) == spec.layers
    assert check_and_digest(checkpoint, spec, storage, "float32") != digest(tmp_path)
    model = load_weights(checkpoint, describe(spec, storage), Split(spec), "float32", make_mesh(DEVICES[:1]))
    stored = head.stored["mtp.layers.0.mlp.experts.5.down_proj.weight"]
    np.testing.assert_array_equal(model.mtp.layer.feed_forward.down[5].T, stored.astype(np.float32))


def test_the_digest_follows_the_weights_and_not_their_files(tmp_path):
    original = digest(write_checkpoint("llama", tmp_path / "shards"))
    assert digest(rewrite(write_checkpoint("llama", tmp_path / "merged"), {})) == original
    assert (
        digest(tmp_path / "shards", "bfloat16")
        != original
        != digest(tmp_path / "shards", quantization="int8")
    )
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
    model = load(tmp_path, 2, 2)
    np.testing.assert_array_equal(model.embedding, np.pad(table, [(0, 3), (0, 0)]))
    np.testing.assert_array_equal(model.head.kernel, np.asarray(model.embedding).T)


LAYER = "model.language_model.layers.0"


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        ("mlp.experts.15.up_proj.weight", None, "lacks the tensor"),
        ("mlp.experts.3.down_proj.weight_scale_inv", None, "lacks the tensor"),
        ("linear_attn.in_proj_z.weight_scale_inv", np.ones(1, np.float32), r"implies \[8, 4\]"),
        (
            "mlp.experts.7.gate_proj.weight",
            np.ones((64, 128), np.float32),
            "is F32. Here Ekiden reads F8_E4M3",
        ),
        ("linear_attn.out_proj.weight", np.ones((128, 128), "float8_e5m2"), "is F8_E5M2"),
    ],
)
def test_a_fault_in_an_fp8_checkpoint_is_named(tmp_path, name, tensor, complaint):
    with pytest.raises(EkidenError, match=complaint) as raised:
        digest(rewrite(write_checkpoint("qwen3_5_moe_fp8", tmp_path), {f"{LAYER}.{name}": tensor}))
    assert name in str(raised.value)


def test_an_fp8_checkpoint_is_not_quantised_again(tmp_path):
    write_checkpoint("qwen3_5_moe_fp8", tmp_path)
    assert digest(tmp_path, quantization="fp8") == digest(tmp_path)
    with pytest.raises(EkidenError, match="int8, but the checkpoint is FP8"):
        digest(tmp_path, quantization="int8")


def test_fp8_keeps_its_bits_where_a_share_cuts_a_block(tmp_path):
    layers = load(write_checkpoint("qwen3_5_moe_fp8", tmp_path), 8, 1, 2).layers
    stored, out, down = Checkpoint(tmp_path), layers[0].mixer.out.kernel, layers[0].feed_forward.down
    assert out.values.dtype == down.values.dtype == "float8_e4m3fn"
    assert np.asarray(out.values).tobytes() == stored.view(f"{LAYER}.linear_attn.out_proj.weight").tobytes()
    scales = stored.view(f"{LAYER}.linear_attn.out_proj.weight_scale_inv").astype(np.float32)
    np.testing.assert_array_equal(out.scales, scales.repeat(16, axis=0).repeat(2, axis=1))
    assert layers[1].mixer.out.kernel.dtype == "float32"  # one of modules_to_not_convert


def test_stacked_fp8_experts_load_as_those_stored_one_by_one(tmp_path):
    apart = load(write_checkpoint("qwen3_5_moe_fp8", tmp_path), 2, 2, 2)
    stored, changes = Checkpoint(tmp_path), {}
    for layer, suffix in itertools.product(range(4), ("", "_scale_inv")):
        module = f"model.language_model.layers.{layer}.mlp.experts"
        names = [
            [f"{module}.{n}.{part}_proj.weight{suffix}" for n in range(16)] for part in ("gate", "up", "down")
        ]
        gate, up, down = (np.stack([stored.view(name) for name in part]) for part in names)
        changes |= dict.fromkeys(itertools.chain(*names))
        changes[f"{module}.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
        changes[f"{module}.down_proj{suffix}"] = down
    jax.tree.map(np.testing.assert_array_equal, load(rewrite(tmp_path, changes), 2, 2, 2), apart)


@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.01), ("fp8", 0.03)])
def test_quantising_on_load_gives_the_same_numbers_on_any_mesh(tmp_path, monkeypatch, quantization, error):
    write_checkpoint("qwen3_5_moe", tmp_path)
    exact, whole = load(tmp_path), load(tmp_path, quantization=quantization)
    monkeypatch.setattr("ekiden.models.loading._PIECE_ELEMENTS", 5000)
    divided = load(tmp_path, 4, quantization=quantization)
    wanted, (values, scales), shared = (model.layers[0].mixer.out.kernel for model in (exact, whole, divided))
    assert values.dtype.itemsize == 1
    assert np.linalg.norm(np.asarray(values, np.float32) * scales - wanted.T) < error * np.linalg.norm(wanted)
    np.testing.assert_array_equal(shared.values, values)
    np.testing.assert_array_equal(shared.scales, np.repeat(scales, 4, axis=1))
    assert whole.layers[0].feed_forward.router.kernel.dtype == whole.head.kernel.dtype == "float32"
