"""Our call to the kernel, with tokamax's reference form in the kernel's place. No TPU runs it here."""

from dataclasses import replace
from importlib import import_module

import jax
import numpy as np
import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.ops.attention_check import check_kernel, make_trial
from ekiden.ops.xla_attention import XlaAttention
from tests.support.tpu import CHIPS, tpu_mesh

pytestmark = pytest.mark.kernels

LAYOUT = CacheLayout(layers=1, kv_heads=2, head_dim=64, page_size=128, dtype="float32")
# (cached tokens, new tokens), around the edges of pages. The last one-token span is not a leading one.
MIXED = [(0, 1), (127, 1), (128, 1), (300, 1), (0, 40), (120, 20), (250, 6), (9, 1)]


def internals(module):
    return import_module(f"tokamax._src.ops.batched_rpa.{module}")


@pytest.fixture
def tpu(monkeypatch):
    """The module under test. It needs tokamax, which collecting the tests must not."""
    module = import_module("ekiden.ops.tpu_attention")
    monkeypatch.setattr(module, "BatchedRpa", internals("base").BatchedRpa)
    return module


def assert_matches_xla(attention, trial, tolerance=1e-5):
    (out, pages), (wanted, wanted_pages) = trial.run(attention), trial.run(XlaAttention(attention.layout))
    np.testing.assert_allclose(out, wanted, atol=tolerance, equal_nan=False)
    np.testing.assert_array_equal(np.nan_to_num(pages), np.nan_to_num(wanted_pages))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "tolerance"),
    [
        (9, 3, 64, "float32", 1e-5),
        (4, 1, 128, "bfloat16", 3e-2),
        (6, 3, 80, "bfloat16", 3e-2),
        (2, 2, 256, "float32", 1e-5),
    ],
)
def test_a_mixed_batch_matches_the_xla_form(tpu, heads, kv_heads, head_dim, dtype, tolerance):
    layout = replace(LAYOUT, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
    assert_matches_xla(tpu.TpuAttention(layout), make_trial(layout, heads, MIXED, padding=3), tolerance)


@pytest.mark.parametrize("spans", [MIXED[:1], MIXED[:4], MIXED[4:7]], ids=["one", "decodes", "prefills"])
def test_a_full_batch_of_one_kind_matches_the_xla_form(tpu, spans):
    assert_matches_xla(tpu.TpuAttention(LAYOUT), make_trial(LAYOUT, 4, spans, padding=0))


def test_a_batch_too_large_for_one_schedule_takes_several_calls(tpu, monkeypatch):
    monkeypatch.setattr(tpu, "_SCHEDULE_TILES", 3)
    attention, trial = tpu.TpuAttention(LAYOUT), make_trial(LAYOUT, 4, MIXED, padding=3)
    calls = attention.prepare(jax.device_put(trial.batch))
    # The reference form reads only the last column, so the others are checked here.
    assert calls.distribution.tolist() == [[3, 3, 3], [1, 1, 3], [0, 0, 2], [0, 0, 0]]
    assert calls.needed == 3
    assert_matches_xla(attention, trial)


def test_pages_written_by_one_form_are_read_by_the_other(tpu):
    prefill = make_trial(LAYOUT, 4, [(100, 50)], padding=0)
    decode = make_trial(LAYOUT, 4, [(150, 1)], padding=0)
    assert np.array_equal(prefill.batch.page_table, decode.batch.page_table)

    def hand_off(writer, reader):
        return replace(decode, pages=prefill.run(writer)[1]).run(reader)[0]

    kernel, xla = tpu.TpuAttention(LAYOUT), XlaAttention(LAYOUT)
    wanted = hand_off(xla, xla)
    np.testing.assert_allclose(hand_off(kernel, xla), wanted, atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(hand_off(xla, kernel), wanted, atol=1e-5, equal_nan=False)


def test_a_nan_value_fails_its_own_sequence_and_is_not_kept(tpu):
    trial = make_trial(LAYOUT, 4, [(5, 1), (0, 4), (3, 4)], padding=0)
    trial.values[2] = np.nan
    out, pages = trial.run(tpu.TpuAttention(LAYOUT))
    assert np.flatnonzero(np.isnan(out).any(axis=(1, 2))).tolist() == [2, 3, 4]
    assert np.isfinite(pages[:, :, 1]).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("page_size", [128, 256, 1024])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (28, 4), (32, 8), (64, 8), (16, 16)])
def test_tokamax_agrees_that_the_kernel_fits_the_chip(tpu, chip, page_size, heads, kv_heads):
    configs, dtype = internals("kernel.configs"), np.dtype("bfloat16")
    attention = tpu.TpuAttention(CacheLayout(1, kv_heads, 128, page_size, dtype.name))
    config = attention.kernel_config
    model = configs.ModelConfigs(heads, kv_heads, 128, mask_value=0)
    serve = configs.ServingConfigs(1024, page_size, 2048, 1024 * 1024, dtype, dtype, dtype)
    modes = {
        configs.RpaCase.DECODE: (1, config.decode_batch_size),
        configs.RpaCase.MIXED: (config.prefill_bq_sz, config.prefill_batch_size),
    }
    with jax.sharding.use_abstract_mesh(tpu_mesh(chip)):
        vmem_bytes = import_module("jax.experimental.pallas.tpu").get_tpu_info().vmem_capacity_bytes
        for mode, (queries, tiles) in modes.items():
            block = configs.BlockSizes(queries, queries, config.bkv_sz, tiles)
            call = configs.RpaConfigs(block, model, serve, mode, vmem_bytes)
            steps = internals("kernel.schedule").RpaSchedule.max_steps_ub(call)
            assert steps * call.max_schedule_size_multiplier * tiles >= tpu._SCHEDULE_TILES
            usage = internals("kernel.tuning").calculate_vmem_usage
            assert usage(call.layout, serve, tiles, queries, config.bkv_sz) <= 0.8 * vmem_bytes
            assert call.layout.kv_cache_shape(3) == attention.pool_shape(3)


def test_sizes_that_the_kernel_cannot_take_name_the_way_out(tpu, monkeypatch):
    with pytest.raises(EkidenError, match=r"page_size is 16.*kernels: xla"):
        tpu.TpuAttention(replace(LAYOUT, page_size=16))
    monkeypatch.setattr(tpu, "_SCHEDULE_TILES", 1)
    with pytest.raises(EkidenError, match=r"max_step_tokens or max_context.*kernels: xla"):
        make_trial(LAYOUT, 4, [(0, 128)], padding=0).run(tpu.TpuAttention(LAYOUT))


def test_the_start_up_check_passes_a_right_kernel(tpu):
    check_kernel(tpu.TpuAttention(replace(LAYOUT, dtype="bfloat16")), 4, jax.devices("cpu")[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out, pool: (out.at[3, 0].multiply(1.2), pool), "output is off by 20%"),
        (lambda out, pool: (out.at[3, 0, 0].set(np.nan), pool), "output is off by nan"),
        (lambda out, pool: (out, pool.at[0, 0].set(1)), "writes other keys and values"),
        (lambda out, pool: 1 / 0, "fails on cpu: division by zero"),
    ],
)
def test_the_start_up_check_stops_a_wrong_kernel(tpu, spoil, message):
    class Spoilt(tpu.TpuAttention):
        def attend(self, *arguments):
            return spoil(*super().attend(*arguments))

    with pytest.raises(EkidenError, match=f"(?s){message}.*kernels: xla"):
        check_kernel(Spoilt(replace(LAYOUT, kv_heads=1)), 1, jax.devices("cpu")[0])
