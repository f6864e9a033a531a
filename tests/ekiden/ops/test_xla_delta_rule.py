from dataclasses import replace

import numpy as np
import pytest

from ekiden.core.layout import StateLayout
from ekiden.ops import xla_delta_rule
from ekiden.ops.checks.delta_rule import delta_trial
from ekiden.ops.delta_rule import DeltaInputs
from ekiden.ops.xla_delta_rule import XlaDeltaRule
from tests.support.ops import assert_agree, temporary_bytes

LAYOUT = StateLayout(1, 2, 6, key_dim=16, value_dim=8, taps=3, dtype="float32", taps_dtype="float32")
NARROW = replace(LAYOUT, dtype="bfloat16", taps_dtype="bfloat16")
# Spans shorter than the convolution, and around a chunk's length. One of one token is not a leading one.
SPANS = [(0, 1), (1, 1), (70, 1), (0, 2), (5, 31), (0, 32), (9, 1), (3, 33), (0, 64), (40, 150)]
TRIAL = delta_trial(LAYOUT, "float32", SPANS, padding=3)


def assert_right(trial, tolerance=2e-5):
    assert_agree(trial.run(XlaDeltaRule(trial.layout)), trial.plain(), tolerance)


def test_a_mixed_batch_matches_the_rule_taken_a_token_at_a_time():
    assert_right(TRIAL)


def test_bfloat16_costs_no_more_than_one_rounding():
    assert_right(delta_trial(NARROW, "bfloat16", SPANS, padding=0), 2**-8)


def test_an_accelerator_takes_several_streams_a_turn(monkeypatch):
    monkeypatch.setattr(xla_delta_rule, "on_cpu", lambda: False)
    monkeypatch.setattr(xla_delta_rule, "_STREAMS_A_TURN", 2)
    assert_right(delta_trial(LAYOUT, "float32", SPANS[:5], padding=1))


def test_decay_too_strong_for_float32_does_no_harm():
    qkv, b, a = TRIAL.inputs
    shocks = np.where(np.arange(len(a))[:, None] % 7 == 0, 1e30, a).astype(a.dtype)
    assert_right(replace(TRIAL, inputs=(qkv, b, shocks)), 1e-4)


def test_one_token_repeated_without_decay_is_stable():
    qkv, b, a = TRIAL.inputs
    assert_right(replace(TRIAL, inputs=(np.broadcast_to(qkv[0], qkv.shape), b * 0 + 20, a * 0 - 20)))


def test_a_nan_reaches_no_other_span():
    qkv, b, a = TRIAL.inputs
    spoilt = qkv.copy()
    spoilt[5] = np.nan  # the first of 31, which follow a span of 2 and precede one of 32
    outcome = replace(TRIAL, inputs=(spoilt, b, a)).run(XlaDeltaRule(LAYOUT))
    assert np.flatnonzero(np.isnan(outcome.numbers["output"]).any(axis=(1, 2))).tolist() == [*range(5, 36)]
    assert np.flatnonzero(np.isnan(outcome.numbers["state"]).any(axis=(1, 2))).tolist() == [4]


@pytest.mark.parametrize("layout", [LAYOUT, NARROW], ids=["float32", "bfloat16"])
def test_the_slots_are_updated_in_place(layout):
    rule = XlaDeltaRule(layout)
    state = rule.state_shapes(100_000)
    used = temporary_bytes(
        rule.advance, DeltaInputs(*TRIAL.inputs), TRIAL.weights, state, TRIAL.batch, donate=2
    )
    assert used < state.taps.size / 10
