"""The check at start-up, with spoilt XLA forms in the kernels' places."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout, StateLayout
from ekiden.ops.checks.compare import check_kernels, difference
from ekiden.ops.checks.trial import Outcome
from ekiden.ops.choice import OpSizes, xla_ops
from ekiden.ops.experts import ExpertSizes

LAYOUT = CacheLayout(1, 1, 4, 4, "float32", StateLayout(1, 1, 1, 4, 4, 3, "float32", "float32"))
OPS = xla_ops(OpSizes(LAYOUT, 1, "float32", ExpertSizes(2, 2, 1, 4, 4, "float32")))


class Spoilt:
    def __init__(self, form, method, spoil):
        self.form = form
        setattr(self, method, lambda *arguments: spoil(getattr(form, method)(*arguments)))

    def __getattr__(self, name):
        return getattr(self.form, name)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ({"attention": Spoilt(OPS.attention, "prepare", lambda plan: 1 / 0)}, "attention.*division by zero"),
        (
            {
                "delta_rule": Spoilt(
                    OPS.delta_rule, "to_frame", lambda state: state._replace(taps=state.taps + 1)
                )
            },
            "delta rule.*other bits in the taps",
        ),
        ({"experts": lambda *arguments: 1.2 * OPS.experts(*arguments)}, "experts.*output is off by 20.0%"),
    ],
)
def test_a_wrong_kernel_stops_the_start_and_names_the_way_out(kernel, message):
    with pytest.raises(EkidenError, match=f"(?s){message}.*kernels: xla"):
        check_kernels(replace(OPS, **kernel), jax.devices("cpu")[0])


def test_a_nan_agrees_with_nothing():
    wanted, found = (Outcome({"output": np.array([[1, 2], [3, last]])}, {}) for last in (4, np.nan))
    assert difference(found, wanted, 0.1) == (None, "its output is not finite")
