"""Which draws count, in a span with guesses: those up to the first that is not the next guess."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Guesses(NamedTuple):
    """For each row."""

    depth: jax.Array  # how many guesses come before it in its span
    token: jax.Array  # the last of them


def last_kept(drawn: jax.Array, guesses: Guesses) -> jax.Array:
    """Whether each row is its span's last draw that counts. A span's rows are side by side."""
    wrong = (guesses.depth > 0) & (guesses.token != jnp.roll(drawn, 1))
    so_far = jnp.cumsum(wrong)
    kept = so_far == so_far[jnp.arange(len(drawn)) - guesses.depth]
    return kept & ~jnp.roll(kept & (guesses.depth > 0), -1)


def follows_on(guesses: Guesses, last_token: jax.Array, kept: jax.Array) -> jax.Array:
    """Whether each row's draw counts, where its span's earlier rows have already been drawn and judged."""
    return (guesses.depth == 0) | ((kept == guesses.depth) & (last_token == guesses.token))
