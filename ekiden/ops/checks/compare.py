"""Before a worker is ready, each of its kernels must agree with the XLA form on its own chip."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ekiden.core.errors import EkidenError
from ekiden.ops.checks.attention import attention_trial
from ekiden.ops.checks.delta_rule import delta_trial
from ekiden.ops.checks.experts import experts_trial
from ekiden.ops.checks.trial import Jit, Outcome, Trial
from ekiden.ops.choice import Ops, xla_ops

WAY_OUT = "Set `kernels: xla` to serve without the TPU kernels."
# Of a vector's length. Arithmetic in bfloat16 stays well inside; a wrong page, slot or expert is near 1.
_TOLERANCE = 0.1
_FLOAT32_TOLERANCE = 1e-3
_EXPERT_TOKENS = 384


class Verdict(NamedTuple):
    op: str
    kernel: bool  # a kernel against the XLA form, or else the XLA form against the op's definition
    error: float | None  # the largest, as a share of its vector's length, if there is a number
    problem: str | None


class _Case(NamedTuple):
    op: str
    form: Any
    xla: Any
    trial: Callable[[], Trial]


def check_kernels(ops: Ops, device: jax.Device) -> None:
    for case in _cases(ops):
        if case.form != case.xla and (problem := _judge(case, ops, device, jax.jit).problem):
            raise EkidenError(
                f"The {case.op} kernel fails its check on {device.device_kind}: {problem}. {WAY_OUT}"
            )


def judge_ops(ops: Ops, device: jax.Device, jit: Jit) -> list[Verdict]:
    """Every op that the model uses, with or without a kernel."""
    return [_judge(case, ops, device, jit) for case in _cases(ops)]


def difference(found: Outcome, wanted: Outcome, tolerance: float) -> tuple[float | None, str | None]:
    """The largest error, and what is wrong."""
    errors = {}
    for name, numbers in wanted.numbers.items():
        lengths = np.linalg.norm(numbers.astype(float), axis=-1)
        misses = np.linalg.norm(found.numbers[name].astype(float) - numbers.astype(float), axis=-1)
        # A sum that happens to cancel keeps the rounding errors of its terms.
        errors[name] = float(np.max(misses / np.maximum(lengths, np.median(lengths[lengths > 0]))))
        if not np.isfinite(errors[name]):
            return None, f"its {name} is not finite"
    worst = max(errors, key=errors.__getitem__)
    problems = [f"its {worst} is off by {errors[worst]:.1%}"] if errors[worst] > tolerance else []
    problems += [
        f"it leaves other bits in the {name}"
        for name, bits in wanted.bits.items()
        if not np.array_equal(found.bits[name], bits)
    ]
    return errors[worst], " and ".join(problems) or None


def _cases(ops: Ops) -> Iterator[_Case]:
    sizes, xla = ops.sizes, xla_ops(ops.sizes)
    layout, dtype, page = sizes.layout, sizes.dtype, sizes.layout.page_size
    spans = [(0, 1), (page - 1, 1), (page, 1), (4 * page + 9, 1), (0, 151), (3 * page - 1, 97), (7, 2)]
    trial = partial(attention_trial, layout, sizes.heads, dtype, spans, padding=2)
    yield _Case("attention", ops.attention, xla.attention, trial)
    if layout.state:
        yield _Case(
            "delta rule", ops.delta_rule, xla.delta_rule, partial(delta_trial, layout.state, dtype, spans, 2)
        )
    if sizes.experts:
        yield _Case(
            "experts", ops.experts, xla.experts, partial(experts_trial, sizes.experts, dtype, _EXPERT_TOKENS)
        )


def _judge(case: _Case, ops: Ops, device: jax.Device, jit: Jit) -> Verdict:
    trial, kernel, wide = case.trial(), case.form != case.xla, ops.sizes.dtype == "float32"
    state = ops.sizes.layout.state
    exact = wide and not kernel and (state is None or state.dtype == "float32")
    with jax.default_device(device), jax.default_matmul_precision("highest" if wide else "default"):
        wanted = trial.run(case.xla, jit) if kernel else trial.plain()
        try:
            found = trial.run(case.form, jit)
        except Exception as error:
            return Verdict(case.op, kernel, None, f"it raises {type(error).__name__}: {error}")
    return Verdict(case.op, kernel, *difference(found, wanted, _FLOAT32_TOLERANCE if exact else _TOLERANCE))
