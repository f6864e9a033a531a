"""Keeping recurrent state from the middle of a span, with any form of the op."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.batch import Batch
from ekiden.ops.delta_rule import State
from ekiden.ops.xla_decode import pick

Progress: TypeAlias = tuple[jax.Array, State[jax.Array]]
"""The output so far, and the slots."""


def advance_in_parts(
    advance: Callable[[Batch, Progress], Progress], batch: Batch, start: Progress
) -> Progress:
    """Take the rows up to each cut in turn, and copy the cut span's slot to its spare one.

    A part is a batch whose spans are clipped to its rows, so some are empty. Most steps have one part.
    """
    if batch.decodes_only:
        return advance(batch, start)
    total = batch.cu_q_lens[-1]
    cut_rows = jnp.where(batch.cuts > 0, batch.cu_q_lens[:-1] + batch.cuts, total)

    def take_part(carried: tuple[jax.Array, Progress]) -> tuple[jax.Array, Progress]:
        first, progress = carried
        ahead = jnp.where(cut_rows > first, cut_rows, total)
        span, end = ahead.argmin(), ahead.min()
        part = batch.clipped(first, end)._replace(decodes=jnp.where(first == 0, batch.decodes, 0))
        out, state = advance(part, progress)
        spare = jnp.where(end < total, pick(batch.spare_slots, span), len(state.taps))
        # Without the barrier, XLA would copy all slots to keep this read apart from the write.
        held = lax.optimization_barrier([pick(array, pick(batch.slots, span)) for array in state])
        copies = (array.at[spare].set(own, mode="drop") for array, own in zip(state, held, strict=True))
        return end, (out, State(*copies))

    return lax.while_loop(lambda carried: carried[0] < total, take_part, (jnp.int32(0), start))[1]
