"""Log-probabilities of the token drawn and of the likeliest ones."""

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.sampling import in_groups


def logprobs(logits: jax.Array, tokens: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The k likeliest tokens of each row, [S, k], and [S, 1 + k] values: of `tokens`, then of those."""
    top_tokens = _likeliest(logits, k)
    named = jnp.take_along_axis(logits, jnp.column_stack([tokens, top_tokens]), axis=1, mode="clip")
    shift = named[:, 1:2]
    return top_tokens, named - shift - jnp.log(jnp.exp(logits - shift).sum(axis=1, keepdims=True))


def _likeliest(logits: jax.Array, k: int) -> jax.Array:
    """They lie in the k groups with the largest maxima, so the vocabulary need not be sorted."""
    groups = in_groups(logits)
    rows, count, size = groups.shape
    best = lax.top_k(groups.max(axis=2), min(k, count))[1]
    candidates = jnp.take_along_axis(groups, best[:, :, None], axis=1, mode="clip")
    group, offset = jnp.divmod(lax.top_k(candidates.reshape(rows, -1), k)[1], size)
    return jnp.take_along_axis(best, group, axis=1, mode="clip") * size + offset
