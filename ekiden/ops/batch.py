"""A ragged batch, as the device sees it."""

from typing import NamedTuple

import jax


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
    slots: jax.Array = None  # [S], of recurrent state, on this device; padding spans' are not used

    @property
    def decodes_only(self) -> bool:
        """Known while tracing: a program that takes no longer spans gives one array for both counts."""
        return self.decodes is self.spans
