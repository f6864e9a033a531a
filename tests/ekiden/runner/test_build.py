import re
from dataclasses import replace

import numpy as np
import psutil
import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.sharding import make_mesh
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.models.weights import Storage
from ekiden.runner import devices, sizing
from ekiden.runner.memory import GIB, host_limit_bytes
from ekiden.runner.programs import Programs
from tests.support.checkpoints import write_checkpoint
from tests.support.references import tiny_reference
from tests.support.runners import DEVICES, logits_after, small_runner, span


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint("qwen3", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"kv_cache_gib": 1e6}, r"do not fit.* usable; weights .* KV cache 1000000\.00"),
        ({"engines_on_host": 10**6}, r"do not fit.* 0\.00 usable"),
        ({"kv_cache_gib": 1e-4, "max_context": 512}, "max_context of 512 takes"),
        ({"kv_cache_gib": 1e-9}, "one page takes"),
        ({"max_context": 513}, "the model has 512 positions"),
        ({"devices": DEVICES[:3]}, "8 attention heads do not divide by 3. It can be 1, 2, 4, 8."),
    ],
)
def test_impossible_settings_are_refused_with_the_reason(model, settings, complaint):
    with pytest.raises(EkidenError, match=complaint):
        small_runner(model, **settings)


def test_scarce_memory_shrinks_the_pool_and_the_context(model, monkeypatch):
    """Also the one run in bfloat16."""
    lines = []

    def scarce(*arguments, measure=sizing.measure_budget):
        budget = measure(*arguments)
        room = budget.weight_bytes + budget.transfer_bytes + 4 * 2**20
        return replace(budget, free_bytes=int(room / 0.95), page_bytes=2**18)

    monkeypatch.setattr(sizing, "measure_budget", scarce)
    runner = small_runner(model, shapes=[(64, 4)], progress=lines.append, dtype="bfloat16", host_cache_gib=1)
    info = runner.info
    assert 4 <= info.pages < 15  # 15 or 16 would fit, but for the step's temporaries
    assert info.limits.max_context == info.pages * 16
    assert info.host_pages == GIB // info.identity.layout.page_bytes
    assert any(f"max_context is lowered to {info.limits.max_context}" in line for line in lines)
    assert re.fullmatch(r"compiled (\d+) of \1 programs", [line for line in lines if "compiled" in line][-1])

    saved = tiny_reference("qwen3")
    [logits] = logits_after(runner, span(saved.prompt, 0, 40, [3, 1, 2, 0]))
    assert np.corrcoef(logits, saved.logits[39])[0, 1] > 0.99


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/pod/box", "pod/memory.max"), ("4:memory:/pod/box", "memory/memory.limit_in_bytes")],
)
def test_a_limit_above_the_cgroup_binds(tmp_path, line, file):
    (tmp_path / "cgroup").write_text(line)
    (tmp_path / file).parent.mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    assert host_limit_bytes(tmp_path / "cgroup", tmp_path) == psutil.virtual_memory().total
    (tmp_path / file).write_text("12345\n")
    assert host_limit_bytes(tmp_path / "cgroup", tmp_path) == 12345


@pytest.mark.parametrize(
    ("hardware", "tpu_chips", "complaint"),
    [
        ("tpu-v7", False, "no TPU chips"),
        ("gpu", False, r"jax\[cuda13\]"),
        ("auto", True, r"without libtpu. Install `ekiden\[tpu\]`"),
        ("cpu", False, "needs 9 devices, but JAX has 8"),
    ],
)
def test_missing_hardware_is_an_error(tmp_path, monkeypatch, hardware, tpu_chips, complaint):
    if tpu_chips:
        (tmp_path / "chip").mkdir()
        (tmp_path / "chip" / "vendor").write_text("0x1ae0\n")
        (tmp_path / "chip" / "device").write_text("0x0076\n")
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    with pytest.raises(EkidenError, match=complaint):
        devices.claim_devices(hardware, 9)


@pytest.mark.parametrize(
    ("family", "dtype", "devices", "engines_on_host", "free_gib", "decodes", "wanted"),
    [
        ("qwen3", "float32", 1, 1, 2, True, "all"),
        ("qwen3", "float32", 1, 1, 2, False, "head"),
        ("qwen2", "float32", 1, 1, 2, True, "none"),  # its checkpoint is float32
        ("qwen2", "bfloat16", 1, 1, 2, True, "all"),
        ("qwen3", "float32", 2, 1, 2, True, "none"),
        ("qwen3", "float32", 1, 10**7, 2, True, "none"),
        ("qwen3", "float32", 1, 1, 0.5, True, "none"),  # other programs hold the rest
    ],
)
def test_narrow_matrices_are_kept_only_where_they_are_exact_and_affordable(
    tmp_path, monkeypatch, family, dtype, devices, engines_on_host, free_gib, decodes, wanted
):
    folder = write_checkpoint(family, tmp_path)
    settings = EngineSettings(str(folder), engines_on_host=engines_on_host)
    split, layout = Split(read_spec(folder), devices), CacheLayout(2, 2, 16, 16, dtype)
    mesh = make_mesh(DEVICES[:devices])
    programs = Programs(split, layout, Limits(16, 1, 16), mesh, dtype, Storage(), decodes=decodes)
    monkeypatch.setattr(sizing, "free_device_bytes", lambda *_: free_gib * GIB)
    assert sizing.choose_narrow(settings, Checkpoint(folder), programs, DEVICES[:devices]) == wanted


@pytest.mark.parametrize("key", ["kv_cache_gib", "max_context"])
def test_narrow_matrices_give_way_to_the_pool_that_the_config_asks_for(tmp_path, monkeypatch, key):
    folder = write_checkpoint("qwen3", tmp_path)
    split, layout = Split(read_spec(folder), 1), CacheLayout(2, 2, 16, 16, "float32")
    pages = 2 * GIB // layout.page_bytes
    settings = EngineSettings(str(folder), **{key: 2 if key == "kv_cache_gib" else 16 * pages})
    programs = Programs(split, layout, Limits(16, 1, 16), make_mesh(DEVICES[:1]), "float32", Storage())
    for free_gib, wanted in ((2.2, "none"), (4, "all")):
        monkeypatch.setattr(sizing, "free_device_bytes", lambda *_, gib=free_gib: int(gib * GIB))
        assert sizing.choose_narrow(settings, Checkpoint(folder), programs, DEVICES[:1]) == wanted
