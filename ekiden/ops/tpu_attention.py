"""Paged attention on tokamax's ragged kernel, for TPU v5 and later. Lowered for TPU, not run on one.

The kernel cuts a step into tiles, some queries of one span against one block of its context, and
lists them in a schedule before it starts. It checks neither that the schedule has room for them nor
that its buffers fit the chip, so this call site sees to both.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from tokamax.ops.tpu import BatchedRpa, BatchedRpaConfig

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.ops.batch import Batch

_LANES = 128
_MIN_PAGE_SIZE = 128  # a tile lists its pages in scalar memory, which smaller ones would overfill
_TILE_QUERIES = 128
_MIN_BLOCK_TOKENS = 512
_SCHEDULE_TILES = 24_576  # what a schedule holds at the least, with pages of _MIN_PAGE_SIZE
_BLOCK_BUFFER_BYTES = 32 << 20  # half the vector memory of a v7 core, which has the least


class Calls(NamedTuple):
    """A batch as C calls of the kernel, G spans to each. Only very long contexts need more than one."""

    needed: jax.Array  # [], how many hold a real span
    first_rows: jax.Array  # [C]
    kv_lens: jax.Array  # [C, G]
    page_indices: jax.Array  # [C, G * pages of max_context]
    cu_q_lens: jax.Array  # [C, G + 1], counted from the call's first row
    distribution: jax.Array  # [C, 3], where the one-token spans end (twice), and where all do


@dataclass(frozen=True, slots=True)
class TpuAttention:
    layout: CacheLayout

    def __post_init__(self) -> None:
        if self.layout.page_size < _MIN_PAGE_SIZE:
            raise EkidenError(
                f"page_size is {self.layout.page_size}, but the TPU attention kernel needs at least "
                f"{_MIN_PAGE_SIZE}. Raise it, or set `kernels: xla`."
            )

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        """Each head's key, then its value, packed into 32-bit words and padded to whole lanes."""
        packing = 4 // jnp.dtype(self.layout.dtype).itemsize
        return (pages, self.layout.page_size, 2 * self.layout.kv_heads // packing, packing, self._head_lanes)

    def to_frame(self, pages: jax.Array) -> jax.Array:
        paired = pages.reshape(*pages.shape[:2], self.layout.kv_heads, 2, self._head_lanes)
        return jnp.moveaxis(paired[..., : self.layout.head_dim], 1, 3)

    def from_frame(self, frame: jax.Array) -> jax.Array:
        keys, values = _move_nans_to_keys(frame[:, :, 0], frame[:, :, 1])
        paired = jnp.moveaxis(jnp.stack([keys, values], axis=2), 3, 1)
        padded = jnp.pad(paired, [(0, 0)] * 4 + [(0, self._head_lanes - self.layout.head_dim)])
        return padded.reshape(self.pool_shape(len(frame)))

    def prepare(self, batch: Batch) -> Calls:
        width = self._spans_a_call(batch)
        firsts = jnp.arange(0, batch.kv_lens.size, width)[:, None]
        edges = firsts + jnp.arange(width + 1)[None]
        cu_q_lens = batch.cu_q_lens.at[edges].get(mode="clip")
        ends = jnp.stack([batch.decodes, batch.decodes, batch.spans])
        return Calls(
            needed=-(-batch.spans // width),
            first_rows=cu_q_lens[:, 0],
            kv_lens=batch.kv_lens.at[edges[:, :-1]].get(mode="fill", fill_value=0),
            page_indices=batch.page_table.at[edges[:, :-1]].get(mode="clip").reshape(len(firsts), -1),
            cu_q_lens=cu_q_lens - cu_q_lens[:, :1],
            distribution=jnp.clip(ends[None] - firsts, 0, width),
        )

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, pool: jax.Array, plan: Calls
    ) -> tuple[jax.Array, jax.Array]:
        """A padding token's output is its query. The kernel reads no token past a span's end."""
        inputs = (queries, *_move_nans_to_keys(keys, values))
        # The form was chosen by the mesh's chip. tokamax would ask this process's default device.
        kernel = BatchedRpa(self.kernel_config, bypass_device_check=True)

        def call(index: jax.Array | int, pool: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
            out, pool = kernel(
                *inputs,
                pool,
                kv_lens=plan.kv_lens[index],
                page_indices=plan.page_indices[index],
                cu_q_lens=plan.cu_q_lens[index],
                distribution=plan.distribution[index],
                # A sink of -inf weighs nothing, but makes the kernel reset its sums between long
                # spans. Without one it multiplies them by zero, which hands a NaN on.
                attention_sink=jnp.full(queries.shape[1], -jnp.inf, jnp.float32),
                sm_scale=self.layout.head_dim**-0.5,
            )
            return out, pool

        def call_in_turn(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (earlier, pool), first = state, plan.first_rows[index]
            out, pool = call(index, pool, *(jnp.roll(rows, -first, axis=0) for rows in inputs))
            done = jnp.arange(len(queries))[:, None, None] < first
            return jnp.where(done, earlier, jnp.roll(out, first, axis=0)), pool

        if len(plan.first_rows) == 1:
            return call(0, pool, *inputs)
        out, pool = lax.fori_loop(0, plan.needed, call_in_turn, (queries, pool))
        return out, pool

    @property
    def kernel_config(self) -> BatchedRpaConfig:
        """tokamax's own block sizes, with fewer tiles at a time where a device has many KV heads."""
        # A block is buffered three times, with up to a pair of rows of padding a token.
        token_bytes = (
            2 * (self.layout.kv_heads + 1) * self._head_lanes * jnp.dtype(self.layout.dtype).itemsize
        )
        tiles = max(1, _BLOCK_BUFFER_BYTES // (3 * self._block_tokens * token_bytes))
        return BatchedRpaConfig(
            prefill_bq_sz=_TILE_QUERIES,
            bkv_sz=self._block_tokens,
            decode_batch_size=min(8, tiles),
            prefill_batch_size=2 if tiles >= 6 else 1,
        )

    @property
    def _block_tokens(self) -> int:
        return max(_MIN_BLOCK_TOKENS, self.layout.page_size)

    @property
    def _head_lanes(self) -> int:
        return -(-self.layout.head_dim // _LANES) * _LANES

    def _spans_a_call(self, batch: Batch) -> int:
        """As many as fit a schedule even if each has the longest context, as a shared prefix allows."""
        spans, table_pages = batch.page_table.shape
        blocks = -(-table_pages * self.layout.page_size // self._block_tokens)
        # Each span starts one row of tiles, and all of them together fill only so many more.
        fitting = _SCHEDULE_TILES // blocks - batch.positions.size // _TILE_QUERIES
        if fitting < 1:
            raise EkidenError(
                f"The TPU attention kernel cannot take {batch.positions.size} tokens a step in a context of "
                f"{table_pages * self.layout.page_size}. Lower max_step_tokens or max_context, or set "
                "`kernels: xla`."
            )
        return min(spans, fitting)


def _move_nans_to_keys(keys: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Keep every value in the pool finite, while the sequence that owns a bad one still gets NaN.

    Rows that an earlier sequence left in the kernel's buffers are masked if they are keys, but only
    multiplied by zero if they are values.
    """
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
