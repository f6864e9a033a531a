"""Contexts and chunks long enough to take several tiles and several turns, against dense attention."""

import jax
import numpy as np
import pytest

from ekiden.core.layout import CacheLayout
from ekiden.ops.checks.attention import attention_trial
from ekiden.ops.xla_attention import XlaAttention
from tests.support.ops import FP8, assert_agree, temporary_bytes

SPANS = [(1499, 1), (0, 1), (512, 1), (441, 259), (0, 130)]


@pytest.mark.parametrize(
    ("page_size", "kv_dtype", "dtype", "tolerance"),
    [
        (5, "float32", "float32", 1e-5),
        (256, "float32", "float32", 1e-5),
        (16, FP8, "float32", 1e-5),
        (16, "bfloat16", "bfloat16", 2e-2),
    ],
)
def test_a_ragged_batch_matches_dense_attention_and_other_pages_keep_their_bits(
    page_size, kv_dtype, dtype, tolerance
):
    layout = CacheLayout(1, 2, 8, page_size, kv_dtype)
    trial = attention_trial(layout, 6, dtype, SPANS, padding=3)
    assert_agree(trial.run(XlaAttention(layout)), trial.plain(), tolerance)


@pytest.mark.parametrize(
    "spans",
    [[(600, 2), (0, 100)], [(9, 129)], [(30, 128), (600, 385), (0, 65)], [(0, 3), (5, 64), (0, 2), (1, 512)]],
)
def test_spans_of_any_length_are_covered_by_the_tiles(spans):
    layout = CacheLayout(1, 2, 8, 16, "float32")
    trial = attention_trial(layout, 6, "float32", spans, padding=0)
    assert_agree(trial.run(XlaAttention(layout)), trial.plain(), 1e-5)


def test_fp8_saturates_and_a_nan_fails_only_its_own_sequence():
    layout = CacheLayout(1, 1, 8, 16, FP8)
    trial = attention_trial(layout, 2, "float32", [(5, 1), (0, 4), (3, 4)], padding=0)
    trial.keys[0], trial.values[0], trial.values[2] = 1e4, -1e4, np.nan
    outcome = trial.run(XlaAttention(layout))
    assert np.flatnonzero(np.isnan(outcome.numbers["output"]).any(axis=(1, 2))).tolist() == [2, 3, 4]
    first, second = outcome.bits["pages"].view(FP8).astype(float)[trial.batch.page_table[:2, 0], 0]
    assert first[:, 5].tolist() == [[448] * 8, [-448] * 8]
    assert np.isfinite(second[1, :4]).all()


@pytest.mark.parametrize("kv_dtype", ["bfloat16", FP8])
def test_a_step_neither_copies_nor_widens_the_pool(kv_dtype):
    layout = CacheLayout(1, 2, 8, 16, kv_dtype)
    attention, trial = XlaAttention(layout), attention_trial(layout, 2, "float32", SPANS[1:], padding=0)
    pool = jax.ShapeDtypeStruct(attention.pool_shape(100_000), attention.pool_dtype)

    def step(pool, batch, *heads):
        return attention.attend(*heads, pool, attention.prepare(batch))

    assert temporary_bytes(step, pool, trial.batch, trial.queries, trial.keys, trial.values) < pool.size / 10
