"""Paged attention in plain XLA, for any device.

A step's work is cut into tiles: some queries of one span against one block of its context. Loops
run over the tiles that exist, so the cost follows the tokens really in context. One-token spans
take several tiles a turn, of any sequences; longer spans take one large tile a turn.

A tile reads nothing outside its span's context, and spans are never mixed by a product. So a NaN
in a free page or an unwritten tail reaches no output, and one sequence's NaN reaches no other's.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.core.layout import CacheLayout
from ekiden.ops.batch import Batch

_DECODE_BLOCK_TOKENS = 128
_DECODE_TILES_A_TURN = 8
_PREFILL_BLOCK_TOKENS = 128
_PREFILL_TILE_QUERIES = 256
_NO_PAGE = 2**31 - 1  # past any pool, so a write to it is dropped
_MASKED = -1e30  # finite, so that the difference of two masked scores is no NaN

Softmax: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]
"""A softmax under way: the top score, the sum of weights, and the sum of weighted values."""


class DecodeTiles(NamedTuple):
    """The blocks of the one-token spans, W to a turn."""

    turns: jax.Array  # []
    spans: jax.Array  # [most turns, W]; past the last for padding, whose sums are then dropped
    pages: jax.Array  # [most turns, W, pages a block]
    lengths: jax.Array  # [most turns, W], the context left from the block's start


class XlaPlan(NamedTuple):
    prefills: Batch | None  # None leaves their loop out of the program
    write_pages: jax.Array  # [T]
    write_offsets: jax.Array  # [T]
    decode: DecodeTiles


@dataclass(frozen=True, slots=True)
class XlaAttention:
    layout: CacheLayout

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        return (pages, self.layout.kv_heads, 2, self.layout.page_size, self.layout.head_dim)

    def to_frame(self, pages: jax.Array) -> jax.Array:
        return pages

    def from_frame(self, frame: jax.Array) -> jax.Array:
        return frame

    def prepare(self, batch: Batch) -> XlaPlan:
        rows = jnp.arange(batch.positions.size)
        owners = jnp.sum(rows[:, None] >= batch.cu_q_lens[None, 1:-1], axis=1)
        pages = batch.page_table[owners, batch.positions // self.layout.page_size]
        pages = jnp.where(rows < batch.cu_q_lens[-1], pages, _NO_PAGE)
        prefills = None if batch.decodes_only else batch
        return XlaPlan(prefills, pages, batch.positions % self.layout.page_size, self._decode_tiles(batch))

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, pool: jax.Array, plan: XlaPlan
    ) -> tuple[jax.Array, jax.Array]:
        pool = pool.at[plan.write_pages, :, :, plan.write_offsets].set(
            jnp.stack([keys, values], axis=2), mode="drop"
        )
        tokens, _, head_dim = queries.shape
        grouped = queries.reshape(tokens, self.layout.kv_heads, -1, head_dim)
        rows = tokens if plan.prefills is None else min(tokens, plan.prefills.kv_lens.size)
        out = self._attend_decodes(grouped[:rows], pool, plan.decode)
        if plan.prefills is not None:
            out = jnp.pad(out, [(0, tokens - rows), (0, 0), (0, 0), (0, 0)])
            out = self._attend_prefills(grouped, pool, plan.prefills, out)
        return out.reshape(queries.shape), pool

    def _decode_tiles(self, batch: Batch) -> DecodeTiles:
        spans, table_pages = batch.page_table.shape
        block_pages = self.layout.pages_for(_DECODE_BLOCK_TOKENS)
        block_tokens = block_pages * self.layout.page_size
        width = min(_DECODE_TILES_A_TURN, 2 * spans)
        most_turns = -(-spans * -(-table_pages // block_pages) // width)

        kv_lens = jnp.where(jnp.arange(spans) < batch.decodes, batch.kv_lens, 0)
        counts = -(-kv_lens // block_tokens)
        ends = jnp.cumsum(counts)
        tiles = jnp.arange(most_turns * width).reshape(most_turns, width)
        owners = jnp.sum(tiles[..., None] >= ends[None, None, :-1], axis=-1)
        blocks = tiles - (ends - counts)[owners]
        columns = blocks[..., None] * block_pages + jnp.arange(block_pages)[None, None]
        return DecodeTiles(
            turns=-(-ends[-1] // width),
            spans=jnp.where(tiles < ends[-1], owners, spans),
            pages=batch.page_table.at[owners[..., None], columns].get(mode="clip"),
            lengths=kv_lens[owners] - blocks * block_tokens,
        )

    def _attend_decodes(self, queries: jax.Array, pool: jax.Array, tiles: DecodeTiles) -> jax.Array:
        """Queries are [S, kv_heads, group, head_dim], a row for each span."""

        def turn(index: jax.Array, state: Softmax) -> Softmax:
            top, total, weighted = state
            spans, lengths = _pick(tiles.spans, index), _pick(tiles.lengths, index)
            keys, values = jax.vmap(_block, (None, 0, 0))(pool, _pick(tiles.pages, index), lengths)
            visible = jnp.arange(keys.shape[-2])[None, None, None] < lengths[:, None, None, None]
            scores = _scores(_pick(queries, spans), keys, visible)
            new_top = top.at[spans].max(scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - _pick(new_top, spans)), jnp.exp(top - new_top)
            return (
                new_top,
                (total * fade).at[spans].add(weights.sum(-1, keepdims=True)),
                (weighted * fade).at[spans].add(_weigh(weights, values)),
            )

        return _finish(lax.fori_loop(0, tiles.turns, turn, _start(queries))).astype(queries.dtype)

    def _attend_prefills(
        self, queries: jax.Array, pool: jax.Array, batch: Batch, out: jax.Array
    ) -> jax.Array:
        """Fill in the longer spans' rows of `out`, which is [T, kv_heads, group, head_dim]."""
        tokens = len(queries)
        height = min(tokens, _PREFILL_TILE_QUERIES)

        def attend_tile(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            span, row, out = state
            span_end = _pick(batch.cu_q_lens, span + 1)
            end = jnp.minimum(row + height, span_end)
            first = jnp.minimum(row, tokens - height)  # the last tile moves up to fit
            shift = _pick(batch.kv_lens, span) - span_end  # from a row to its position
            rows = first + jnp.arange(height)
            tile = lax.dynamic_slice_in_dim(queries, first, height)
            tile = self._attend_context(tile, rows + shift, pool, _pick(batch.page_table, span), end + shift)
            own = ((rows >= row) & (rows < end))[:, None, None, None]
            tile = jnp.where(own, tile, lax.dynamic_slice_in_dim(out, first, height))
            return span + (end == span_end), end, lax.dynamic_update_slice_in_dim(out, tile, first, 0)

        start: tuple[jax.Array, ...] = (batch.decodes, batch.decodes, out)
        return lax.while_loop(lambda state: state[0] < batch.spans, attend_tile, start)[-1]

    def _attend_context(
        self, queries: jax.Array, positions: jax.Array, pool: jax.Array, table: jax.Array, length: jax.Array
    ) -> jax.Array:
        """Queries [Q, kv_heads, group, head_dim] against the first `length` tokens of one sequence."""
        height, kv_heads, group, head_dim = queries.shape
        block_pages = self.layout.pages_for(_PREFILL_BLOCK_TOKENS)
        block_tokens = block_pages * self.layout.page_size
        stacked = queries.swapaxes(0, 1).reshape(kv_heads, height * group, head_dim)
        positions = jnp.repeat(positions, group)

        def turn(block: jax.Array, state: Softmax) -> Softmax:
            top, total, weighted = state
            first = block * block_tokens
            pages = _pick(table, block * block_pages + jnp.arange(block_pages))
            keys, values = _block(pool, pages, length - first)
            visible = first + jnp.arange(block_tokens)[None, None] <= positions[None, :, None]
            scores = _scores(stacked, keys, visible)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            return (
                new_top,
                total * fade + weights.sum(-1, keepdims=True),
                weighted * fade + _weigh(weights, values),
            )

        out = _finish(lax.fori_loop(0, -(-length // block_tokens), turn, _start(stacked)))
        return out.reshape(kv_heads, height, group, head_dim).swapaxes(0, 1).astype(queries.dtype)


def _block(pool: jax.Array, pages: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys and values of some pages, each [kv_heads, B, head_dim].

    Tokens past `length` repeat the first, so nothing that the sequence has not written is read.
    """
    _, kv_heads, _, page_size, head_dim = pool.shape
    head_rows = 2 * page_size
    rows = (pages[:, None] * kv_heads * head_rows + jnp.arange(page_size)[None]).ravel()
    rows = jnp.where(jnp.arange(rows.size) < length, rows, rows[0])
    rows = rows[None] + jnp.arange(kv_heads)[:, None] * head_rows
    table = pool.reshape(-1, head_dim)
    keys, values = (
        table.at[rows + half].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for half in (0, page_size)
    )
    return keys, values


def _pick(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`, clamped. Wrapping negative indices would add code to every fusion of every layer."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _scores(queries: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
    scores = jnp.einsum("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible, scores * queries.shape[-1] ** -0.5, _MASKED)


def _weigh(weights: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)


def _start(queries: jax.Array) -> Softmax:
    column = (*queries.shape[:-1], 1)
    return jnp.full(column, _MASKED), jnp.zeros(column), jnp.zeros(queries.shape)


def _finish(state: Softmax) -> jax.Array:
    _, total, weighted = state
    return weighted / jnp.maximum(total, 1)  # the top score weighs 1, so only padding is below
