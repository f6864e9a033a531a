"""From spans to the array that a draw reads, and back to named fields on the device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ekiden.core.runner import RunnerInfo
from ekiden.core.step import Span
from ekiden.ops.sampling import Draws

DRAW_WORDS = 7
_DRAW = np.dtype(
    [
        ("slot", "i4"),
        ("position", "i4"),
        ("top_k", "i4"),
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("seed", "<u8"),
    ]
)
_MAX_TEMPERATURE = 1e30  # fits a float32


def pack_draws(
    info: RunnerInfo, spans: Sequence[Span], rows: Sequence[int], size: int, step: int
) -> NDArray[np.int32]:
    draws = [(info.limits.max_sequences, 0, 0, 0.0, 1.0, 0)] * size
    for row, span in zip(rows, spans, strict=True):
        if sampling := span.sampling:
            top_k = min(sampling.top_k, info.identity.vocab_size)
            knobs = top_k, min(sampling.temperature, _MAX_TEMPERATURE), sampling.top_p, sampling.seed
            position = span.start + span.length + step
            draws[row] = span.slot, position, *(knobs if sampling.temperature > 0 else (0, 0.0, 1.0, 0))
    return np.array(draws, _DRAW).view(np.int32).reshape(-1, DRAW_WORDS)


def unpack_draws(words: jax.Array) -> tuple[jax.Array, Draws]:
    """Each row's slot, and its draw. A row that does not sample has a slot past the last."""
    temperature, top_p = lax.bitcast_convert_type(words[:, 3:5], jnp.float32).T
    seed = lax.bitcast_convert_type(words[:, 5:], jnp.uint32)
    return words[:, 0], Draws(temperature, top_p, words[:, 2], seed, words[:, 1])
