"""Paged, ragged, causal attention: one signature, and the choice of the form behind it."""

from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp

from ekiden.core.layout import CacheLayout
from ekiden.ops.batch import Batch

Plan = TypeVar("Plan")


class Attention(Protocol[Plan]):
    """One device's share of one layer. Its methods run under `shard_map` and see local heads only."""

    @property
    def layout(self) -> CacheLayout: ...

    @property
    def pool_dtype(self) -> str:
        """As wide as the layout's type. Slices of the pool, and updates of them, keep every bit."""

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        """One axis counts the pages. The others are the form's own affair."""

    def prepare(self, batch: Batch) -> Plan:
        """Work out, once a step, the arrays that every layer's `attend` needs."""

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, pool: jax.Array, plan: Plan
    ) -> tuple[jax.Array, jax.Array]:
        """Write the keys and values to the pool and attend. Returns the output and the pool.

        Queries and output are [T, heads, head_dim]; keys and values [T, kv_heads, head_dim]; all in
        the activations' type. A token attends to its own key and value as the pool holds them.
        Scores are scaled by head_dim ** -0.5. The output of a padding token may be anything.
        """

    def to_frame(self, pages: jax.Array) -> jax.Array:
        """Turn a pool of n pages into [n, kv_heads, 2, page_size, head_dim], in `frame_dtype`."""

    def from_frame(self, frame: jax.Array) -> jax.Array:
        """The inverse of `to_frame`, for any bits at all."""


def cacheable(keys: jax.Array, values: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """Keys and values in the cache's type. What is too large for it saturates.

    Values stay finite in any worker's pages, and the sequence that owns a bad one gets NaN through its
    key. The TPU kernel masks the keys that another sequence left in its buffers, but multiplies the
    values by zero.
    """
    finite, most = jnp.isfinite(values), float(jnp.finfo(dtype).max)  # type: ignore[no-untyped-call]
    keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    return jnp.clip(keys, -most, most).astype(dtype), jnp.clip(values, -most, most).astype(dtype)
