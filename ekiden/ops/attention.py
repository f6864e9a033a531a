"""Paged, ragged, causal attention: one signature, and the choice of the form behind it."""

from typing import Any, Protocol, TypeVar

import jax

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import Kernels
from ekiden.ops.batch import Batch
from ekiden.ops.xla_attention import XlaAttention

Plan = TypeVar("Plan")


class Attention(Protocol[Plan]):
    """One device's share of one layer. Its methods run under `shard_map` and see local heads only."""

    @property
    def layout(self) -> CacheLayout: ...

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        """One axis counts the pages. The others are the form's own affair."""

    def prepare(self, batch: Batch) -> Plan:
        """Work out, once a step, the arrays that every layer's `attend` needs."""

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, pool: jax.Array, plan: Plan
    ) -> tuple[jax.Array, jax.Array]:
        """Write the keys and values to the pool and attend. Returns the output and the pool.

        Queries and output are [T, heads, head_dim]; keys and values [T, kv_heads, head_dim].
        Scores are scaled by head_dim ** -0.5. The output of a padding token may be anything.
        """

    def to_frame(self, pages: jax.Array) -> jax.Array:
        """Turn a pool of n pages into [n, kv_heads, 2, page_size, head_dim]."""

    def from_frame(self, frame: jax.Array) -> jax.Array:
        """The inverse of `to_frame`."""


def choose_attention(device_kind: str, kernels: Kernels, layout: CacheLayout) -> Attention[Any]:
    """`device_kind` is JAX's name for the chip, and `layout` counts one device's KV heads."""
    if kernels == "xla" or not device_kind.startswith("TPU"):
        return XlaAttention(layout)
    try:
        from ekiden.ops.tpu_attention import TpuAttention
    except ImportError as error:
        raise EkidenError(
            f"The TPU kernels could not be imported ({error}). "
            "Install `ekiden[tpu]` on Python 3.12 or later, or set `kernels: xla`."
        ) from error
    return TpuAttention(layout)
