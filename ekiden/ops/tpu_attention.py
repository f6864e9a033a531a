"""Paged attention on tokamax's ragged kernel, for TPU v5 and later. Lowered for TPU, not run on one.

The kernel cuts a step into tiles, some queries of one span against one block of its context, and
lists them in a schedule before it starts. It checks neither that the schedule has room for them nor
that its buffers fit the chip, so this call site sees to both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from tokamax.ops.tpu import BatchedRpa, BatchedRpaConfig

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.ops.attention import cacheable
from ekiden.ops.batch import Batch
from ekiden.ops.bits import reinterpret, to_bits
from ekiden.ops.xla_decode import pick

_LANES = 128
_MIN_PAGE_SIZE = 128  # a tile lists its pages in scalar memory, which smaller ones would overfill
_TILE_QUERIES = 128
_MIN_BLOCK_TOKENS = 512
_SCHEDULE_TILES = 24_576  # what a schedule holds at the least, with pages of _MIN_PAGE_SIZE
_BLOCK_BUFFER_BYTES = 32 << 20  # half the vector memory of a v7 core, which has the least


class Calls(NamedTuple):
    """A batch as calls of the kernel, each with a run of rows. Only very long contexts need several."""

    batch: Batch
    edges: jax.Array  # [most calls + 1]; calls that are not needed start at the end of the real rows


@dataclass(frozen=True, slots=True)
class TpuAttention:
    layout: CacheLayout

    def __post_init__(self) -> None:
        if self.layout.page_size < _MIN_PAGE_SIZE:
            raise EkidenError(
                f"page_size is {self.layout.page_size}, but the TPU attention kernel needs at least "
                f"{_MIN_PAGE_SIZE}. Raise it, or set `kernels: xla`."
            )

    @property
    def pool_dtype(self) -> str:
        return self.layout.dtype

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        """A token is a few rows of whole lanes, packed into 32-bit words: each head's key, then its value.

        In fp8, a wide head is folded into several rows, so that even one head of 256 fills its words.
        """
        packing = 4 // jnp.dtype(self.layout.dtype).itemsize
        words = -(-self._folds * 2 * self.layout.kv_heads // packing)
        lanes = -(-self.layout.head_dim // self._folds // _LANES) * _LANES
        return (pages, self.layout.page_size, words, packing, lanes)

    def to_frame(self, pages: jax.Array) -> jax.Array:
        count, page_size, *_, lanes = pages.shape
        kv_heads, head_dim, folds = self.layout.kv_heads, self.layout.head_dim, self._folds
        rows = to_bits(pages).reshape(count, page_size, -1, lanes)
        used = rows[:, :, : folds * kv_heads * 2, : head_dim // folds]
        folded = used.reshape(count, page_size, folds, kv_heads, 2, -1)
        return folded.transpose(0, 3, 4, 1, 2, 5).reshape(count, kv_heads, 2, page_size, head_dim)

    def from_frame(self, frame: jax.Array) -> jax.Array:
        count, page_size, words, packing, lanes = shape = self.pool_shape(len(frame))
        folded = frame.reshape(*frame.shape[:-1], self._folds, -1).transpose(0, 3, 4, 1, 2, 5)
        used = folded.reshape(count, page_size, -1, folded.shape[-1])
        padding = [(0, 0), (0, 0), (0, words * packing - used.shape[2]), (0, lanes - used.shape[3])]
        return reinterpret(jnp.pad(used, padding).reshape(shape), self.pool_dtype)

    def prepare(self, batch: Batch) -> Calls:
        """A call takes rows of tiles until the longest one could overfill its schedule."""
        tokens, (spans, table_pages) = batch.positions.size, batch.page_table.shape
        most_blocks = -(-table_pages * self.layout.page_size // self._block_tokens)
        if (room := _SCHEDULE_TILES - most_blocks + 1) < most_blocks:
            raise EkidenError(
                f"The TPU attention kernel cannot take a context of {table_pages * self.layout.page_size} "
                "tokens. Lower max_context, or set `kernels: xla`."
            )
        calls = -(-min(tokens, spans + tokens // _TILE_QUERIES) * most_blocks // room)
        rows, owners, total = jnp.arange(tokens), batch.owners(), batch.cu_q_lens[-1]
        opens_tiles = (rows < total) & ((rows - batch.cu_q_lens[owners]) % _TILE_QUERIES == 0)
        tiles = jnp.where(opens_tiles, -(-batch.kv_lens[owners] // self._block_tokens), 0)
        past = (jnp.cumsum(tiles) - tiles)[None] >= room * jnp.arange(calls + 1)[:, None]
        return Calls(batch, jnp.where(past & opens_tiles[None], rows[None], total).min(axis=1))

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, pool: jax.Array, plan: Calls
    ) -> tuple[jax.Array, jax.Array]:
        """A padding token's output is its query. The kernel reads no token past a span's end."""
        inputs, (batch, edges) = (queries, *cacheable(keys, values, self.layout.dtype)), plan

        def call_next(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (earlier, pool), first = state, edges[index]
            moved = [jnp.roll(rows, -first, axis=0) for rows in inputs]
            out, pool = self._call(moved, pool, _part(batch, first, edges[index + 1]))
            done = jnp.arange(len(queries))[:, None, None] < first
            return jnp.where(done, earlier, jnp.roll(out, first, axis=0)), pool

        if len(edges) == 2:
            return self._call(inputs, pool, batch)
        start = self._call(inputs, pool, _part(batch, edges[0], edges[1]))
        out, pool = lax.fori_loop(1, jnp.sum(edges < edges[-1]), call_next, start)
        return out, pool

    def _call(
        self, inputs: Sequence[jax.Array], pool: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        # The form was chosen by the mesh's chip. tokamax would ask this process's default device.
        out, pool = BatchedRpa(self.kernel_config, bypass_device_check=True)(
            *inputs,
            pool,
            kv_lens=batch.kv_lens,
            page_indices=batch.page_table.reshape(-1),
            cu_q_lens=batch.cu_q_lens,
            distribution=jnp.stack([batch.decodes, batch.decodes, batch.spans]),
            # A sink of -inf weighs nothing, but makes the kernel reset its sums between long
            # spans. Without one it multiplies them by zero, which hands a NaN on.
            attention_sink=jnp.full(inputs[0].shape[1], -jnp.inf, jnp.float32),
            sm_scale=self.layout.head_dim**-0.5,
        )
        return out, pool

    @property
    def kernel_config(self) -> BatchedRpaConfig:
        """tokamax's own block sizes, with fewer tiles at a time where a device has many KV heads."""
        # A block is buffered three times, with up to a row of words of padding a token.
        _, _, words, _, lanes = self.pool_shape(1)
        token_bytes = 4 * (words + 1) * lanes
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
    def _folds(self) -> int:
        whole_lanes = self.layout.head_dim % _LANES == 0
        return self.layout.head_dim // _LANES if whole_lanes and self.layout.frame_dtype == "uint8" else 1


def _part(batch: Batch, first: jax.Array, end: jax.Array) -> Batch:
    """Some rows and their spans, moved to the front."""
    skipped, clipped = jnp.sum(batch.cu_q_lens[1:] <= first), batch.clipped(first, end)
    spans = jnp.maximum(jnp.sum(batch.cu_q_lens[:-1] < end) - skipped, 0)
    numbers = skipped + jnp.arange(batch.kv_lens.size + 1)
    return batch._replace(
        kv_lens=jnp.where(numbers[:-1] < skipped + spans, pick(clipped.kv_lens, numbers[:-1]), 0),
        cu_q_lens=pick(clipped.cu_q_lens, numbers) - first,
        page_table=pick(batch.page_table, numbers[:-1]),
        decodes=jnp.clip(batch.decodes - skipped, 0, spans),
        spans=spans,
    )
