"""What the trials of all ops share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from ekiden.core.layout import unsigned
from ekiden.ops.batch import Batch

Jit: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
Spans: TypeAlias = Sequence[tuple[int, int]]
"""(earlier tokens, new tokens)"""


class Outcome(NamedTuple):
    """By what a message calls them."""

    numbers: dict[str, NDArray[Any]]  # to be near another form's, as vectors along the last axis
    bits: dict[str, NDArray[Any]]  # to be equal to another form's


class Trial(Protocol):
    """One step of one layer, on random numbers."""

    def run(self, form: Any, jit: Jit = jax.jit) -> Outcome: ...

    def plain(self) -> Outcome:
        """From the op's definition, in NumPy's float64."""


def make_batch(spans: Spans, padding: int, page_table: NDArray[Any], slots: Sequence[int]) -> Batch:
    """`padding` tokens and spans follow the real ones."""
    starts, lengths = np.array([*spans, *[(0, 0)] * padding]).T
    positions = [at for start, length in spans for at in range(start, start + length)] + [0] * padding
    decodes = next((index for index, (_, length) in enumerate(spans) if length > 1), len(spans))
    rows = positions, starts + lengths, np.cumsum([0, *lengths]), page_table, decodes, len(spans)
    no_cuts = np.zeros((2, len(starts)))
    return Batch._make(np.asarray(field, np.int32) for field in (*rows, slots, *no_cuts))


def rows_of(batch: Batch) -> list[slice]:
    """Of each real span."""
    return [slice(*batch.cu_q_lens[span : span + 2]) for span in range(batch.spans)]


def bits_of(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(unsigned(array.itemsize))


def silu(x: NDArray[Any]) -> NDArray[Any]:
    gated: NDArray[Any] = x * (1 + np.tanh(x / 2)) / 2
    return gated
