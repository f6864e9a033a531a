from dataclasses import replace

import jax
import numpy as np
import pytest

from ekiden.ops import xla_experts
from ekiden.ops.checks.experts import experts_trial
from ekiden.ops.experts import Choices, ExpertSizes
from ekiden.ops.xla_experts import XlaExperts
from tests.support.ops import FP8, assert_agree, temporary_bytes

SIZES = ExpertSizes(total=24, local=6, per_token=3, hidden=64, width=24, dtype="float32")


@pytest.mark.parametrize(
    ("tokens", "matrices", "block_rows", "dtype", "tolerance"),
    [
        (2, "float32", None, "float32", 1e-5),
        (300, "bfloat16", None, "float32", 1e-5),
        (300, FP8, 8, "float32", 1e-5),
        (40, "int8", None, "bfloat16", 3e-2),
    ],
)
def test_each_token_gets_the_weighted_sum_of_its_local_experts(
    tokens, matrices, block_rows, dtype, tolerance
):
    sizes = replace(SIZES, dtype=matrices, block_rows=block_rows)
    trial = experts_trial(sizes, dtype, tokens)
    assert_agree(trial.run(XlaExperts(sizes)), trial.plain(), tolerance)


def test_an_accelerator_takes_all_rows_in_tiles(monkeypatch):
    monkeypatch.setattr(xla_experts, "on_cpu", lambda: False)
    trial = experts_trial(SIZES, "float32", 600)
    assert_agree(trial.run(XlaExperts(SIZES)), trial.plain(), 1e-5)


def test_the_work_follows_the_rows_that_chose_a_local_expert(monkeypatch):
    computed, gated = [], xla_experts.gated

    def counted(gate_up):
        jax.debug.callback(lambda: computed.append(gate_up.size // (2 * SIZES.width)))
        return gated(gate_up)

    monkeypatch.setattr(xla_experts, "gated", counted)
    trial = experts_trial(SIZES, "float32", 64)
    trial.experts[:] = SIZES.local
    trial.experts[:10, 0], trial.experts[:2, 1], trial.experts[20:25, 2] = 4, 1, 0
    trial.run(XlaExperts(replace(SIZES, total=25)))
    jax.effects_barrier()
    assert sorted(computed) == [1, 1, 16, 16]  # two rows alone, and two tiles of 8 for a pair of experts


@pytest.mark.parametrize("matrices", ["bfloat16", FP8])
def test_only_one_expert_at_a_time_is_widened(matrices):
    sizes = replace(SIZES, total=10_000, local=10_000, dtype=matrices)
    trial = experts_trial(sizes, "float32", 16)
    gate_up, down = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((sizes.local, *array.shape[1:]), array.dtype),
        (trial.gate_up, trial.down),
    )
    choices = Choices(trial.experts, trial.weights)
    used = temporary_bytes(XlaExperts(sizes), trial.x, choices, gate_up, down, donate=())
    assert used < np.prod([sizes.local, sizes.hidden, sizes.width]) / 10
