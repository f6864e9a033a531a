"""Our call to the kernel, with tokamax's reference form in the kernel's place. No TPU runs it here."""

import math
from dataclasses import replace
from importlib import import_module

import jax
import numpy as np
import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.ops.checks.attention import attention_trial
from ekiden.ops.xla_attention import XlaAttention
from tests.support.ops import FP8, assert_agree, stand_in_for_kernels, tokamax_internals
from tests.support.tpu import CHIPS, tpu_mesh

pytestmark = pytest.mark.kernels

LAYOUT = CacheLayout(layers=1, kv_heads=2, head_dim=64, page_size=128, dtype="float32")
# (cached tokens, new tokens), around the edges of pages. The last one-token span is not a leading one.
MIXED = [(0, 1), (127, 1), (128, 1), (300, 1), (0, 40), (120, 20), (250, 6), (9, 1)]


@pytest.fixture
def tpu(monkeypatch):
    """The module under test. It needs tokamax, which collecting the tests must not."""
    stand_in_for_kernels(monkeypatch)
    return import_module("ekiden.ops.tpu_attention")


def make_trial(spans, padding=0):
    return attention_trial(LAYOUT, 4, "float32", spans, padding)


def assert_matches_xla(attention, trial, tolerance=1e-5):
    assert_agree(trial.run(attention), trial.run(XlaAttention(attention.layout)), tolerance)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "kv_dtype", "dtype", "tolerance"),
    [
        (9, 3, 64, "float32", "float32", 1e-5),
        (6, 3, 80, "bfloat16", "bfloat16", 2e-2),
        (4, 1, 128, FP8, "float32", 1e-5),
        (4, 1, 256, FP8, "bfloat16", 2e-2),
        (4, 2, 256, FP8, "float32", 1e-5),
    ],
)
def test_a_mixed_batch_matches_the_xla_form(tpu, heads, kv_heads, head_dim, kv_dtype, dtype, tolerance):
    layout = replace(LAYOUT, kv_heads=kv_heads, head_dim=head_dim, dtype=kv_dtype)
    assert_matches_xla(tpu.TpuAttention(layout), attention_trial(layout, heads, dtype, MIXED, 3), tolerance)


@pytest.mark.parametrize("spans", [MIXED[:4], MIXED[4:7]], ids=["decodes", "prefills"])
def test_a_full_batch_of_one_kind_matches_the_xla_form(tpu, spans):
    assert_matches_xla(tpu.TpuAttention(LAYOUT), make_trial(spans))


def test_a_batch_too_large_for_one_schedule_takes_several_calls(tpu, monkeypatch):
    monkeypatch.setattr(tpu, "_SCHEDULE_TILES", 4)
    attention, trial = tpu.TpuAttention(LAYOUT), make_trial([*MIXED[:5], (300, 300), (9, 1)], padding=3)
    batch, edges = attention.prepare(jax.device_put(trial.batch))
    # Each of the long span's three rows of tiles has two blocks.
    assert edges.tolist() == [0, 3, 172, 300, *[345] * (len(edges) - 4)]
    # The reference form does not read the count of one-token spans.
    parts = [tpu._part(batch, edges[call], edges[call + 1]) for call in range(4)]
    assert [(part.decodes, part.spans) for part in parts] == [(3, 3), (1, 3), (0, 1), (0, 2)]
    assert_matches_xla(attention, trial)


def test_a_nan_value_fails_its_own_sequence_and_is_not_kept(tpu):
    trial = make_trial([(5, 1), (0, 4), (3, 4)])
    trial.values[2] = np.nan
    outcome = trial.run(tpu.TpuAttention(LAYOUT))
    assert np.flatnonzero(np.isnan(outcome.numbers["output"]).any(axis=(1, 2))).tolist() == [2, 3, 4]
    assert np.isfinite(outcome.bits["pages"].view(np.float32)[trial.batch.page_table[1, 0], :, 1, :4]).all()


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
def test_the_pages_of_qwen3_5_have_no_padding(tpu, kv_heads, dtype):
    layout = CacheLayout(1, kv_heads, 256, 256, dtype)
    *_, packed, lanes = shape = tpu.TpuAttention(layout).pool_shape(7)
    assert math.prod(shape) == math.prod(layout.frame_shape(7))
    assert (packed * np.dtype(dtype).itemsize, lanes % 128) == (4, 0)  # whole words, in whole lanes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("page_size", [128, 256, 1024])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(4, 1, 128), (28, 4, 128), (32, 8, 128), (64, 8, 128), (16, 16, 128), (4, 1, 256), (32, 2, 256)],
)
@pytest.mark.parametrize("kv_dtype", ["bfloat16", FP8])
def test_tokamax_agrees_that_the_kernel_fits_the_chip(
    tpu, chip, page_size, heads, kv_heads, head_dim, kv_dtype
):
    configs, dtype = tokamax_internals("batched_rpa.kernel.configs"), np.dtype("bfloat16")
    attention = tpu.TpuAttention(CacheLayout(1, kv_heads, head_dim, page_size, kv_dtype))
    config = attention.kernel_config
    model = configs.ModelConfigs(heads, kv_heads, head_dim, mask_value=0)
    serve = configs.ServingConfigs(1024, page_size, 2048, 1024 * 1024, dtype, np.dtype(kv_dtype), dtype)
    modes = {
        configs.RpaCase.DECODE: (1, config.decode_batch_size),
        configs.RpaCase.MIXED: (config.prefill_bq_sz, config.prefill_batch_size),
    }
    with jax.sharding.use_abstract_mesh(tpu_mesh(chip)):
        vmem_bytes = import_module("jax.experimental.pallas.tpu").get_tpu_info().vmem_capacity_bytes
        for mode, (queries, tiles) in modes.items():
            block = configs.BlockSizes(queries, queries, config.bkv_sz, tiles)
            call = configs.RpaConfigs(block, model, serve, mode, vmem_bytes)
            steps = tokamax_internals("batched_rpa.kernel.schedule").RpaSchedule.max_steps_ub(call)
            assert steps * call.max_schedule_size_multiplier * tiles >= tpu._SCHEDULE_TILES
            usage = tokamax_internals("batched_rpa.kernel.tuning").calculate_vmem_usage
            assert usage(call.layout, serve, tiles, queries, config.bkv_sz) <= 0.8 * vmem_bytes
            assert call.layout.kv_cache_shape(3) == attention.pool_shape(3)


def test_sizes_that_the_kernel_cannot_take_name_the_way_out(tpu, monkeypatch):
    with pytest.raises(EkidenError, match=r"page_size is 16.*kernels: xla"):
        tpu.TpuAttention(replace(LAYOUT, page_size=16))
    monkeypatch.setattr(tpu, "_SCHEDULE_TILES", 2)
    with pytest.raises(EkidenError, match=r"Lower max_context.*kernels: xla"):
        make_trial([(600, 1)]).run(tpu.TpuAttention(LAYOUT))
