"""Sampling without a sort: temperature, min-p and top-k, then top-p over what those have kept.

A draw is a race among groups of tokens, and then one within the winner: the largest log-weight plus Gumbel
noise wins. So it takes a few hundred random numbers, not one for each token. They come from the row's seed
and position alone, and rounding in the logits changes the draw only when the best two in a race nearly tie.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ekiden.core.step import NONE_ALLOWED, NOT_FINITE
from ekiden.ops.platform import on_cpu

_GROUP = 128


class Draws(NamedTuple):
    """What each of S rows asks for."""

    temperature: jax.Array  # [S]; 0 is greedy
    top_p: jax.Array  # [S]
    top_k: jax.Array  # [S]; 0 keeps every token
    min_p: jax.Array  # [S], as a share of the likeliest token's probability
    seed: jax.Array  # [S, 2] uint32
    position: jax.Array  # [S], of the token to be drawn


def sample(logits: jax.Array, draws: Draws, steered: jax.Array | None = None) -> jax.Array:
    """A token for each row of the model's [S, vocab] float32 logits, or of `steered` in their place.

    It is NOT_FINITE if the model's are not, and NONE_ALLOWED if the steered ones are all minus infinity.
    """
    groups = in_groups(logits if steered is None else steered)
    maxima = groups.max(axis=2)
    top, group = maxima.max(axis=1), maxima.argmax(axis=1)
    offset = jnp.take_along_axis(groups, group[:, None, None], axis=1, mode="clip")[:, 0].argmax(axis=1)
    best, random = group * _GROUP + offset, draws.temperature > 0

    def all_at_once() -> jax.Array:
        return jnp.where(random, jax.vmap(_draw)(groups, top, draws), best)

    def draw_row(row: jax.Array) -> jax.Array:
        return _draw(*jax.tree.map(lambda array: array[row], (groups, top, draws)))

    def row_by_row() -> Any:
        """A row's temporaries stay in a CPU's cache, and greedy rows and padding cost nothing."""
        return lax.map(
            lambda row: lax.cond(random[row], draw_row, best.__getitem__, row), jnp.arange(len(best))
        )

    tokens = lax.cond(random.any(), row_by_row if on_cpu() else all_at_once, lambda: best)
    tokens = jnp.where(top > -jnp.inf, tokens, NONE_ALLOWED)
    return jnp.where(jnp.isfinite(logits.sum(axis=1)), tokens, NOT_FINITE)


def in_groups(logits: jax.Array) -> jax.Array:
    """[S, groups, tokens in a group], filled up with minus infinity."""
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _GROUP)), constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, _GROUP)


class _Attempt(NamedTuple):
    number: ArrayLike
    token: ArrayLike
    logit: ArrayLike
    ahead: jax.Array  # for each group, the weight of its tokens that are likelier than that one


def _draw(logits: jax.Array, top: jax.Array, draws: Draws) -> jax.Array:
    """For one row, in groups. A token is in the nucleus if those likelier than it weigh less than `top_p`.

    If the one drawn is not, neither is any less likely token, so the next attempt is among the likelier
    ones. Each drops half of the remaining weight on average.
    """
    weights = jnp.exp((logits - top) / draws.temperature)
    weights = jnp.where((logits < _top_k_bound(logits, draws.top_k)) | (weights < draws.min_p), 0, weights)
    totals = weights.sum(axis=1)
    allowed = draws.top_p * totals.sum()
    key = jax.random.fold_in(jax.random.wrap_key_data(draws.seed, impl="threefry2x32"), draws.position)

    def attempt(last: _Attempt) -> _Attempt:
        noise = jax.random.gumbel(jax.random.fold_in(key, last.number), (_GROUP + len(totals),))
        group = (jnp.log(last.ahead) + noise[_GROUP:]).argmax()
        offset = (jnp.log(jnp.where(logits[group] > last.logit, weights[group], 0)) + noise[:_GROUP]).argmax()
        logit = logits[group, offset]
        ahead = lax.cond(
            draws.top_p < 1,
            lambda: jnp.where(logits > logit, weights, 0).sum(axis=1),
            lambda: jnp.zeros_like(totals),
        )
        return _Attempt(last.number + 1, group * _GROUP + offset, logit, ahead)

    def is_outside(last: _Attempt) -> jax.Array:
        ahead = last.ahead.sum()
        return ((ahead > 0) & (ahead >= allowed)) | (last.number == 0)

    return jnp.asarray(lax.while_loop(is_outside, attempt, _Attempt(0, 0, -jnp.inf, totals)).token)


def _top_k_bound(logits: jax.Array, k: jax.Array) -> jax.Array:
    """Found a bit at a time, in a code whose order as integers is that of the floats, until k reach it.

    Where k is 0, or more than there are logits, it is NaN, than which nothing is less.
    """
    sign = jnp.uint32(1 << 31)

    def decode(code: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(jnp.where(code >= sign, code ^ sign, ~code), jnp.float32)

    def try_bit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        code, bit = state
        count = (logits >= decode(code | bit)).sum(dtype=jnp.float32)
        return jnp.where(count >= k, code | bit, code), jnp.where(count == k, 0, bit >> 1)

    start = jnp.uint32(0), jnp.where(k > 0, sign, 0)
    return decode(lax.while_loop(lambda state: state[1] > 0, try_bit, start)[0])
