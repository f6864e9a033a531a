"""Sampling without a sort: temperature, min-p and top-k, then top-p over what those have kept.

A draw is the largest of the logits plus Gumbel noise. The noise comes from the row's seed and
position alone, and rounding in the logits changes the draw only when the best two nearly tie.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

NO_TOKEN = -1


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

    It is NO_TOKEN if the model's are not finite, or if the steered ones are all minus infinity.
    """
    possible = jnp.isfinite(logits.sum(axis=-1))
    if steered is not None:
        logits, possible = steered, possible & (steered.max(axis=-1) > -jnp.inf)
    random = draws.temperature > 0
    best = _argmax(logits)
    tokens = lax.cond(random.any(), lambda: jnp.where(random, _draw(logits, draws), best), lambda: best)
    return jnp.where(possible, tokens, NO_TOKEN)


def _argmax(rows: jax.Array) -> jax.Array:
    """As two reductions of floats, which XLA vectorises on a CPU and `jnp.argmax` it does not."""
    size = rows.shape[-1]
    columns = jnp.where(
        rows == rows.max(axis=-1, keepdims=True), jnp.arange(size, dtype=jnp.float32)[None], size - 1
    )
    return columns.min(axis=-1).astype(jnp.int32)


def _draw(logits: jax.Array, draws: Draws) -> jax.Array:
    scores = (logits - logits.max(axis=-1, keepdims=True)) / draws.temperature[:, None]
    dropped = (logits < _kth_largest(logits, draws.top_k)[:, None]) | (scores < jnp.log(draws.min_p)[:, None])
    scores = jnp.where(dropped, -jnp.inf, scores)

    def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[-1:])

    noisy = scores + jax.vmap(noise)(draws.seed, draws.position)
    return _best_in_nucleus(logits, jnp.exp(scores), noisy, draws.top_p)


def _kth_largest(logits: jax.Array, k: jax.Array) -> jax.Array:
    """Found a bit at a time, in a code whose order as integers is the order of the floats.

    Where fewer than k logits are finite it is NaN, than which nothing is less.
    """
    sign = jnp.uint32(1 << 31)

    def decode(code: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(jnp.where(code >= sign, code ^ sign, ~code), jnp.float32)

    def try_bit(index: jax.Array, code: jax.Array) -> jax.Array:
        higher = code | (sign >> index.astype(jnp.uint32))
        return jnp.where((logits >= decode(higher)[:, None]).sum(axis=-1) >= k, higher, code)

    code = lax.fori_loop(0, jnp.where(k.any(), 32, 0), try_bit, jnp.zeros_like(k, jnp.uint32))
    return jnp.where((k > 0) & (k < logits.shape[-1]), decode(code), -jnp.inf)


def _best_in_nucleus(logits: jax.Array, weights: jax.Array, noisy: jax.Array, top_p: jax.Array) -> jax.Array:
    """A token is in the nucleus if those likelier than it weigh less than `top_p`.

    If the winner is not, neither is any less likely token, so the race is rerun among the likelier
    ones. Each rerun drops half of the remaining weight on average.
    """
    allowed = top_p * weights.sum(axis=-1)

    def rerun(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tokens, unsure = state
        likelier = logits > jnp.take_along_axis(logits, tokens[:, None], axis=-1)
        ahead = jnp.where(likelier, weights, 0).sum(axis=-1)
        outside = unsure & (ahead > 0) & (ahead >= allowed)
        return jnp.where(outside, _argmax(jnp.where(likelier, noisy, -jnp.inf)), tokens), outside

    return lax.while_loop(lambda state: state[1].any(), rerun, (_argmax(noisy), top_p < 1))[0]
