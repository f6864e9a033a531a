"""Paged attention in plain XLA, for any device.

Loops run over the work that exists, so the cost follows the tokens really in context. One-token
spans are left to `xla_decode`. Longer spans are cut into tiles: some queries of one span against
one block of its context.

Nothing outside a span's context enters a product, and spans are never mixed by one. So a NaN in a
free page or an unwritten tail reaches no output, and one sequence's NaN reaches no other's.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.core.layout import CacheLayout
from ekiden.ops.attention import cacheable
from ekiden.ops.batch import Batch
from ekiden.ops.bits import load, reinterpret, stored_dtype, to_bits
from ekiden.ops.xla_decode import MASKED, Softmax, Strips, attend_strips, pick, plan_strips

_NO_ROW = 2**31 - 1  # past any pool, so a write to it is dropped

_Progress: TypeAlias = tuple[jax.Array, jax.Array]  # the next row, and the output so far


class _Tile(NamedTuple):
    queries: int
    keys: int
    leaves: int = 0  # so many of a span's last rows go to a smaller tile


# Large tiles run faster, but cost the same when they are nearly empty. Each size makes the program larger.
_ONE_TILE = _Tile(128, 256)
_MIXED_TILES = (_Tile(256, 512, leaves=128), _Tile(64, 128))


class XlaPlan(NamedTuple):
    prefills: Batch | None  # None leaves their loop out of the program
    write_rows: jax.Array  # [kv_heads, T], among the keys or the values, seen as rows of head_dim
    strips: Strips


@dataclass(frozen=True, slots=True)
class XlaAttention:
    layout: CacheLayout

    @property
    def pool_dtype(self) -> str:
        return stored_dtype(self.layout.dtype)

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        """Keys lie apart from values, so that a run of pages is one stream for a CPU's prefetcher."""
        return (2, pages, self.layout.kv_heads, self.layout.page_size, self.layout.head_dim)

    def to_frame(self, pages: jax.Array) -> jax.Array:
        return jnp.moveaxis(to_bits(pages), 0, 2)

    def from_frame(self, frame: jax.Array) -> jax.Array:
        return reinterpret(jnp.moveaxis(frame, 2, 0), self.pool_dtype)

    def prepare(self, batch: Batch) -> XlaPlan:
        kv_heads, page_size = self.layout.kv_heads, self.layout.page_size
        tokens = jnp.arange(batch.positions.size)
        pages = batch.page_table[batch.owners(), batch.positions // page_size]
        rows = self._rows(pages, batch.positions % page_size)
        return XlaPlan(
            prefills=None if batch.decodes_only else batch,
            write_rows=jnp.where(tokens[None] < batch.cu_q_lens[-1], rows, _NO_ROW),
            strips=plan_strips(batch, kv_heads, page_size),
        )

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, pool: jax.Array, plan: XlaPlan
    ) -> tuple[jax.Array, jax.Array]:
        tokens, _, head_dim = queries.shape
        halves = pool.reshape(2, -1, head_dim)
        for half, new in enumerate(cacheable(keys, values, self.layout.dtype)):
            halves = halves.at[half, plan.write_rows].set(
                reinterpret(new, pool.dtype).swapaxes(0, 1), mode="drop", wrap_negative_indices=False
            )
        pool = halves.reshape(pool.shape)
        grouped = queries.reshape(tokens, self.layout.kv_heads, -1, head_dim)
        rows = tokens if plan.prefills is None else min(tokens, plan.prefills.kv_lens.size)
        out = attend_strips(grouped[:rows], pool, self.layout.dtype, plan.strips)
        if plan.prefills is not None:
            out = jnp.pad(out, [(0, tokens - rows), (0, 0), (0, 0), (0, 0)])
            out = self._attend_prefills(grouped, pool, plan.prefills, out)
        return out.reshape(queries.shape), pool

    def _rows(self, pages: jax.Array, offsets: jax.Array) -> jax.Array:
        """[kv_heads, tokens]: where some tokens are among the keys, seen as rows of head_dim."""
        heads = pages[None] * self.layout.kv_heads + jnp.arange(self.layout.kv_heads)[:, None]
        return heads * self.layout.page_size + offsets[None]

    def _attend_prefills(
        self, queries: jax.Array, pool: jax.Array, batch: Batch, out: jax.Array
    ) -> jax.Array:
        """Fill in the longer spans' rows of `out`, which is [T, kv_heads, group, head_dim]."""
        tokens = len(queries)
        tiles = _MIXED_TILES if tokens > _ONE_TILE.queries else (_ONE_TILE._replace(queries=tokens),)

        def attend_span(span: jax.Array, out: jax.Array) -> jax.Array:
            span_end, table = pick(batch.cu_q_lens, span + 1), pick(batch.page_table, span)
            shift = pick(batch.kv_lens, span) - span_end  # from a row to its position

            def goes_on(tile: _Tile, state: _Progress) -> jax.Array:
                return span_end - state[0] > tile.leaves

            def attend_tile(tile: _Tile, state: _Progress) -> _Progress:
                (row, out), height = state, min(tile.queries, tokens)
                end = jnp.minimum(row + height, span_end)
                first = jnp.minimum(row, tokens - height)  # the last tile moves up to fit
                rows, some = first + jnp.arange(height), lax.dynamic_slice_in_dim(queries, first, height)
                new = self._attend_context(some, rows + shift, pool, table, end + shift, tile.keys)
                own = ((rows >= row) & (rows < end))[:, None, None, None]
                new = jnp.where(own, new, lax.dynamic_slice_in_dim(out, first, height))
                return end, lax.dynamic_update_slice_in_dim(out, new, first, 0)

            state = pick(batch.cu_q_lens, span), out
            for tile in tiles:
                state = lax.while_loop(partial(goes_on, tile), partial(attend_tile, tile), state)
            return state[1]

        filled: jax.Array = lax.fori_loop(batch.decodes, batch.spans, attend_span, out)
        return filled

    def _attend_context(
        self,
        queries: jax.Array,
        positions: jax.Array,
        pool: jax.Array,
        table: jax.Array,
        length: jax.Array,
        block_tokens: int,
    ) -> jax.Array:
        """Queries [Q, kv_heads, group, head_dim] against the first `length` tokens of one sequence."""
        height, kv_heads, group, head_dim = queries.shape
        page_size = self.layout.page_size
        stacked = queries.swapaxes(0, 1).reshape(kv_heads, height * group, head_dim)
        positions = jnp.repeat(positions, group)

        def turn(block: jax.Array, state: Softmax) -> Softmax:
            top, total, weighted = state
            columns = block * block_tokens + jnp.arange(block_tokens)
            written = jnp.minimum(columns, length - 1)
            rows = self._rows(pick(table, written // page_size), written % page_size)
            every = pool.reshape(-1, head_dim)
            keys, values = (
                load(pick(every, rows + half), self.layout.dtype).astype(queries.dtype)
                for half in (0, len(every) // 2)
            )
            scores = jnp.einsum("hqd,hkd->hqk", stacked, keys, preferred_element_type=jnp.float32)
            visible = columns[None, None] <= positions[None, :, None]
            scores = jnp.where(visible, scores * head_dim**-0.5, MASKED)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            sums = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
            return new_top, total * fade + weights.sum(-1, keepdims=True), weighted * fade + sums

        column = (kv_heads, height * group, 1)
        start = jnp.full(column, MASKED), jnp.zeros(column), jnp.zeros(stacked.shape)
        _, total, weighted = lax.fori_loop(0, -(-length // block_tokens), turn, start)
        out: jax.Array = (weighted / total).reshape(kv_heads, height, group, head_dim)
        return out.swapaxes(0, 1).astype(queries.dtype)
