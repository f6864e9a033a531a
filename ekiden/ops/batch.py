"""A ragged batch, as the device sees it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Batch(NamedTuple):
    """Where a step's tokens belong. All int32, padded to T tokens and S spans.

    Span `s` owns tokens `cu_q_lens[s]` to `cu_q_lens[s + 1]`, the last of its `kv_lens[s]`.
    A padding span owns no token and has no context. Tokens past `cu_q_lens[-1]` are padding.
    """

    positions: jax.Array  # [T]
    kv_lens: jax.Array  # [S], this step's tokens included
    cu_q_lens: jax.Array  # [S + 1]
    page_table: jax.Array  # [S, pages of max_context]; unused entries are 0, which is a real page
    decodes: jax.Array  # [], how many leading spans are one token long
    spans: jax.Array  # [], how many spans are real
    slots: jax.Array  # [S], of this device's recurrent state; past the last for padding
    # A longer span may also leave, in a spare slot, the state that it has after its first `cuts` tokens.
    cuts: jax.Array  # [S], 0 for none, else below the span's length
    spare_slots: jax.Array  # [S]

    @property
    def decodes_only(self) -> bool:
        """Known while tracing: a program that takes no longer spans gives one array for both counts."""
        return self.decodes is self.spans

    def clipped(self, first: jax.Array, end: jax.Array) -> "Batch":
        """Only those rows, once the earlier ones have been computed. Spans outside them are left empty."""
        return self._replace(
            kv_lens=self.kv_lens - jnp.diff(jnp.maximum(self.cu_q_lens, end)),
            cu_q_lens=jnp.clip(self.cu_q_lens, first, end),
        )

    def shortened(self, lengths: jax.Array) -> tuple["Batch", jax.Array]:
        """With at most the first `lengths` tokens of each span. Also gives the row that each came from."""
        dropped = jnp.maximum(jnp.diff(self.cu_q_lens) - lengths, 0)
        dropped_before = jnp.cumulative_sum(dropped, include_initial=True)
        short = self._replace(kv_lens=self.kv_lens - dropped, cu_q_lens=self.cu_q_lens - dropped_before)
        rows = jnp.minimum(
            jnp.arange(self.positions.size) + dropped_before[short.owners()], self.positions.size - 1
        )
        return short._replace(positions=self.positions[rows]), rows

    def streams(self, positions: jax.Array, count: jax.Array) -> "Batch":
        """One more token, at `positions`, for each of the first `count` spans."""
        real = jnp.arange(positions.size) < count
        return self._replace(
            positions=jnp.where(real, positions, 0),
            kv_lens=jnp.where(real, positions + 1, 0),
            cu_q_lens=jnp.minimum(jnp.arange(positions.size + 1), count),
            decodes=count,
            spans=count,
        )

    def owners(self) -> jax.Array:
        """[T], each token's span. Padding tokens get the last."""
        return jnp.sum(jnp.arange(self.positions.size)[:, None] >= self.cu_q_lens[None, 1:-1], axis=1)
