"""The gated delta rule for one sequence, in float32: a token at a time, and a chunk at a time."""

from functools import partial
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

_LEAST_LOG_DECAY = -30.0  # leaves nothing that float32 can see, and keeps a chunk's sums small and exact

_product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
_Arrays = TypeVar("_Arrays")


def _whole(arrays: _Arrays) -> _Arrays:
    """Computed before their use. Fused into their users, a CPU would compute them a number at a time."""
    return cast(_Arrays, lax.optimization_barrier(arrays))


class Tokens(NamedTuple):
    queries: jax.Array  # [C, key_heads, key_dim]
    keys: jax.Array  # [C, key_heads, key_dim]
    values: jax.Array  # [C, value_heads, value_dim]
    beta: jax.Array  # [C, value_heads]
    log_decay: jax.Array  # [C, value_heads]

    def only(self, real: jax.Array) -> "Tokens":
        """With zeros for the other tokens, which then leave the matrices as they are."""
        return Tokens._make(jnp.where(real.reshape(-1, *[1] * (part.ndim - 1)), part, 0) for part in self)

    def by_head(self) -> "Tokens":
        """Each field as [value_heads, C, ...]."""
        heads = self.values.shape[1]
        return _whole(
            Tokens._make(jnp.repeat(part.swapaxes(0, 1), heads // part.shape[1], 0) for part in self)
        )


def take_token(token: Tokens, matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output, [value_heads, value_dim], and the new matrices. Both come from one read of the old."""
    queries, keys, values, beta, log_decay = token.by_head()
    decay = _whole(jnp.exp(log_decay)[..., None])
    by_query, by_key = jnp.split(_product(jnp.concatenate([queries, keys], 1), matrices) * decay, 2, axis=1)
    written = _whole(beta[..., None] * (values - by_key))
    out = by_query + (queries * keys).sum(-1, keepdims=True) * written
    return out[:, 0], matrices * decay + keys.mT * written


def take_chunk(chunk: Tokens, matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output, [C, value_heads, value_dim], and the new matrices.

    What a token writes depends on what the earlier ones wrote, which makes a triangular system.
    Decays only ever run forwards in time, so none is above 1 and nothing overflows.
    """
    queries, keys, values, beta, log_decay = chunk.by_head()
    beta, causal = beta[..., None], jnp.tri(queries.shape[1], dtype=bool)[None]
    since_start = jnp.cumsum(jnp.maximum(log_decay, _LEAST_LOG_DECAY), axis=1)[..., None]
    between = jnp.exp(jnp.where(causal, since_start - since_start.mT, -jnp.inf))
    decay, columns = _whole((jnp.exp(since_start), keys.mT))

    both = jnp.concatenate([queries, keys], 1)
    by_query, by_key = jnp.split(_product(both, matrices), 2, axis=1)
    scores, overlaps = jnp.split(_product(both, columns), 2, axis=1)
    written = _product(_invert(beta * overlaps * between), beta * (values - by_key * decay))
    out = by_query * decay + _product(scores * between, written)
    return out.swapaxes(0, 1), matrices * decay[:, -1:] + _product(columns * between[:, -1:], written)


def _invert(lower: jax.Array) -> jax.Array:
    """The inverse of the identity plus what lies below the diagonal of each matrix.

    Diagonal blocks double in size: [[A, 0], [B, D]] has the inverse [[A', 0], [-D' B A', D']].
    The shorter power series would cancel catastrophically where keys repeat.
    """
    size = lower.shape[-1]
    rows, columns = jnp.arange(size)[None, :, None], jnp.arange(size)[None, None, :]

    def corners(block: int) -> jax.Array:
        return jnp.where((rows // block % 2 == 1) & (columns // block == rows // block - 1), lower, 0)

    inverse = (rows == columns) - corners(1)
    for power in range(1, (size - 1).bit_length()):
        inverse -= _product(_product(inverse, corners(1 << power)), inverse)
    return inverse
