"""The choice of kernels, our calls to them, and the check at start-up. No TPU runs them here."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from ekiden.core.layout import CacheLayout, StateLayout
from ekiden.ops.checks.compare import check_kernels
from ekiden.ops.checks.delta_rule import delta_trial
from ekiden.ops.checks.experts import experts_trial
from ekiden.ops.choice import OpSizes, choose_ops
from ekiden.ops.delta_rule import DeltaInputs
from ekiden.ops.experts import Choices, ExpertSizes
from tests.support.ops import FP8, assert_agree, lower_for, stand_in_for_kernels
from tests.support.tpu import CHIPS, tpu_mesh

pytestmark = pytest.mark.kernels

STATE = StateLayout(1, 1, 2, key_dim=128, value_dim=128, taps=3, dtype="float32", taps_dtype="float32")
EXPERTS = ExpertSizes(total=48, local=6, per_token=3, hidden=256, width=128, dtype="float32")
SPANS = [(0, 1), (70, 1), (0, 2), (0, 64), (9, 1), (40, 70)]
CPU = jax.devices("cpu")[0]


def ops_for(chip="v7", dtype="float32", state=STATE, experts=EXPERTS, kernels="auto"):
    layout = CacheLayout(1, 1, 128, 128, dtype, state)
    return choose_ops(CHIPS[chip], kernels, OpSizes(layout, 1, dtype, experts))


@pytest.fixture
def references(monkeypatch):
    stand_in_for_kernels(monkeypatch)


@pytest.mark.parametrize(
    ("options", "forms"),
    [
        ({"chip": "v7"}, "Tpu Tpu Tpu"),
        ({"chip": "v6e"}, "Tpu Tpu Tpu"),
        ({"chip": "v5e"}, "Tpu Xla Tpu"),
        ({"state": replace(STATE, key_dim=64)}, "Tpu Xla Tpu"),
        ({"kernels": "xla"}, "Xla Xla Xla"),
    ],
)
def test_a_kernel_is_chosen_where_the_chip_has_one(options, forms):
    ops = ops_for(**options)
    assert [type(form).__name__[:3] for form in (ops.attention, ops.delta_rule, ops.experts)] == forms.split()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 5e-2)])
def test_the_call_to_the_delta_rule_is_right(references, dtype, tolerance):
    state = replace(STATE, dtype=dtype, taps_dtype=dtype)
    trial = delta_trial(state, dtype, SPANS, padding=2)
    assert_agree(trial.run(ops_for(state=state).delta_rule), trial.plain(), tolerance)


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": FP8, "block_rows": 64}, {"dtype": "int8", "width": 48}],
    ids=["plain", "fp8", "int8"],
)
def test_the_calls_to_the_grouped_product_are_right_over_several_slabs(references, changes):
    sizes = replace(EXPERTS, total=480, **changes)
    trial = experts_trial(sizes, "float32", 700)
    assert np.isin(trial.experts, range(sizes.local)).sum() > 2 * 128
    assert_agree(trial.run(ops_for(experts=sizes).experts), trial.plain(), 1e-5)


@pytest.mark.parametrize(("chip", "dtype"), [("v7", "float32"), ("v6e", "bfloat16")])
def test_the_delta_rule_lowers(chip, dtype):
    state = replace(STATE, dtype=dtype, taps_dtype="bfloat16")
    rule, trial = ops_for(chip, state=state).delta_rule, delta_trial(state, "bfloat16", SPANS, padding=2)
    arguments = DeltaInputs(*trial.inputs), trial.weights, rule.state_shapes(12), trial.batch
    assert "tpu_custom_call" in lower_for(tpu_mesh(chip), rule.advance, *arguments)


@pytest.mark.parametrize(
    ("chip", "changes"),
    [
        ("v7", {"dtype": FP8, "block_rows": 128}),
        ("v7", {"dtype": "int8"}),
        ("v6e", {"dtype": FP8, "block_rows": 64, "width": 192}),
        ("v5e", {"dtype": FP8, "block_rows": 128}),
        ("v5e", {"dtype": "bfloat16"}),
    ],
)
def test_experts_lower_with_their_matrices_as_they_are_stored(chip, changes):
    sizes = replace(EXPERTS, **changes)
    trial = experts_trial(sizes, "bfloat16", 40)
    arguments = trial.x, Choices(trial.experts, trial.weights), trial.gate_up, trial.down
    text = lower_for(tpu_mesh(chip), ops_for(chip, experts=sizes).experts, *arguments)
    assert text.count("tpu_custom_call") == 2
    assert not [line for line in text.splitlines() if "convert" in line and f"6x{sizes.width}x256x" in line]


def test_the_start_up_check_passes_right_kernels(references):
    state, experts = replace(STATE, taps_dtype="bfloat16"), replace(EXPERTS, dtype=FP8, block_rows=128)
    check_kernels(ops_for("v7", "bfloat16", state, experts), CPU)
