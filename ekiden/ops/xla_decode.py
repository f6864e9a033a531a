"""Attention for one-token spans in plain XLA, which reads the pool in place.

Such a span uses each key once, so copying its pages out would cost more than the arithmetic. Its
context is cut into strips of a few tokens instead, and a loop takes the strips of all spans, several
to a turn. Both products are a gather, a multiplication and a sum, which XLA fuses into one loop.

XLA fuses a gather only if its result is not broadcast. So the indices are broadcast instead.
"""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.batch import Batch
from ekiden.ops.bits import load

MASKED = -1e30  # finite, so that the difference of two masked scores is no NaN
_STRIP_TOKENS = 16  # LLVM unrolls a sum this short, and then vectorises the loop around it
# A turn wakes the other threads twice, and the last turn is partly padding.
_STRIPS_A_TURN_PER_SPAN = 12
_STRIPS_A_TURN_AT_LEAST = 48
_STRIPS_A_TURN_AT_MOST = 192

Softmax: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]
"""A softmax under way: the top score, the sum of weights, and the sum of weighted values."""


class Strips(NamedTuple):
    """The contexts of the one-token spans, W strips to a turn."""

    turns: jax.Array  # []
    spans: jax.Array  # [most turns, W]; past the last for padding, whose sums are then dropped
    places: jax.Array  # [most turns, W], of the first head's keys, in the pool seen as a list of strips
    lengths: jax.Array  # [most turns, W], the context left from the strip's start


def plan_strips(batch: Batch, kv_heads: int, page_size: int) -> Strips:
    spans, table_pages = batch.page_table.shape
    strip_tokens = math.gcd(page_size, _STRIP_TOKENS)
    per_page = page_size // strip_tokens
    width = min(max(_STRIPS_A_TURN_PER_SPAN * spans, _STRIPS_A_TURN_AT_LEAST), _STRIPS_A_TURN_AT_MOST)
    most_turns = -(-spans * table_pages * per_page // width)

    kv_lens = jnp.where(jnp.arange(spans) < batch.decodes, batch.kv_lens, 0)
    counts = -(-kv_lens // strip_tokens)
    ends = jnp.cumsum(counts)
    strips = jnp.arange(most_turns * width).reshape(most_turns, width)
    real = strips < ends[-1]
    owners = jnp.sum(strips[..., None] >= ends[None, None, :-1], axis=-1)
    ranks = strips - (ends - counts)[owners]
    pages = batch.page_table.at[owners, ranks // per_page].get(mode="clip")
    return Strips(
        turns=-(-ends[-1] // width),
        spans=jnp.where(real, owners, spans),
        places=jnp.where(real, pages * kv_heads * per_page + ranks % per_page, 0),
        lengths=kv_lens[owners] - ranks * strip_tokens,
    )


def attend_strips(queries: jax.Array, pool: jax.Array, dtype: str, strips: Strips) -> jax.Array:
    """Queries are [S, kv_heads, group, head_dim]; the pool is [2, pages, kv_heads, page_size, head_dim].

    The pool holds the bits of `dtype`.
    Scores are kept flat, as heads * strip tokens: LLVM leaves a short last axis scalar.
    """
    rows, kv_heads, group, head_dim = queries.shape
    page_size, heads, width = pool.shape[-2], kv_heads * group, strips.spans.shape[1]
    strip_tokens = math.gcd(page_size, _STRIP_TOKENS)
    scaled = queries.astype(jnp.float32).reshape(-1, head_dim) * head_dim**-0.5

    def turn(index: jax.Array, state: Softmax) -> Softmax:
        top, total, weighted = state
        spans, places, lengths = (pick(field, index) for field in strips[1:])
        head, token = jnp.arange(heads)[None], jnp.arange(strip_tokens)
        places = places[:, None] + head // group * (page_size // strip_tokens)
        table = pool.reshape(-1, strip_tokens, head_dim)
        keys, values = (load(pick(table, places + half), dtype) for half in (0, len(table) // 2))
        own = pick(scaled, jnp.broadcast_to((spans[:, None] * heads + head)[..., None], keys.shape[:-1]))
        scores = lax.optimization_barrier((own * keys).sum(-1)).reshape(width, -1)

        visible = (jnp.arange(heads * strip_tokens) % strip_tokens)[None] < lengths[:, None]
        tops = top.at[spans].max(jnp.where(visible, scores, MASKED), wrap_negative_indices=False)
        new_top = jnp.repeat(tops.reshape(rows, heads, -1).max(-1), strip_tokens, axis=1)
        weights = jnp.where(visible, jnp.exp(scores - pick(new_top, spans)), 0)
        values = jnp.where(token[None, None, :, None] < lengths[:, None, None, None], values, 0)
        sums = (weights.reshape(width, heads, -1, 1) * values).sum(-2)
        fade = jnp.exp(top - new_top)
        return (
            new_top,
            (total * fade).at[spans].add(weights, wrap_negative_indices=False),
            (weighted * fade[:, ::strip_tokens, None]).at[spans].add(sums, wrap_negative_indices=False),
        )

    flat = (rows, heads * strip_tokens)
    start = jnp.full(flat, MASKED), jnp.zeros(flat), jnp.zeros((rows, heads, head_dim))
    _, total, weighted = lax.fori_loop(0, strips.turns, turn, start)
    total = total.reshape(rows, heads, -1).sum(-1, keepdims=True)
    out: jax.Array = weighted / jnp.maximum(total, 1)  # the top score weighs 1, so only padding is below
    return out.reshape(queries.shape).astype(queries.dtype)


def pick(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]`, clamped. Wrapping negative indices would add code to every fusion of every layer."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)
