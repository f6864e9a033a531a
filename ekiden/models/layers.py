"""The layers that model families share. They run under `shard_map`, on one device's weights."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ekiden.models.rope import Rotation, rotate
from ekiden.models.sharding import (
    MESH_AXIS,
    RANK_AXIS,
    deal_to_ranks,
    join_ranks,
    join_shares,
    sum_shares,
    sum_to_ranks,
)
from ekiden.models.split import Split
from ekiden.models.weights import AttentionBlock, FeedForward, Linear, RecurrentBlock
from ekiden.ops.delta_rule import DeltaInputs
from ekiden.ops.experts import gated
from ekiden.ops.matmul import FEW_ROWS, matmul, narrow_matmul

_FEW_SPANS = 2


def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """An id outside the vocabulary gives zeros."""
    rows = join_ranks(tokens) - lax.axis_index((MESH_AXIS, RANK_AXIS)) * len(table)
    found = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return sum_shares(sum_to_ranks(found))


def unembed(head: Linear[jax.Array], x: jax.Array, vocab_size: int) -> jax.Array:
    logits = multiply(head, join_ranks(x), jnp.float32)
    return join_shares(deal_to_ranks(logits), axis=1)[:, :vocab_size]


def unembed_prompts(head: Linear[jax.Array], x: jax.Array, spans: jax.Array, vocab_size: int) -> jax.Array:
    """Such a step has many rows of logits, and mostly needs the first one or two."""
    if head.narrow is None or len(x) <= _FEW_SPANS:
        return unembed(head, x, vocab_size)
    logits: jax.Array = lax.cond(
        spans <= _FEW_SPANS,
        lambda: jnp.pad(unembed(head, x[:_FEW_SPANS], vocab_size), [(0, len(x) - _FEW_SPANS), (0, 0)]),
        lambda: unembed(head, x, vocab_size),
    )
    return logits


def likeliest(head: Linear[jax.Array], x: jax.Array, vocab_size: int) -> jax.Array:
    """The best token for all ranks' rows. Devices compare only their own best, so no logits travel."""
    logits = multiply(head, join_ranks(x), jnp.float32)
    first = lax.axis_index((MESH_AXIS, RANK_AXIS)) * logits.shape[1]
    logits = jnp.where(first + jnp.arange(logits.shape[1])[None] < vocab_size, logits, -jnp.inf)
    best = jnp.stack([logits.max(1), (first + logits.argmax(1)).astype(jnp.float32)])  # ids are below 2**24
    scores, tokens = join_shares(join_shares(best[:, None], 1, RANK_AXIS), 1)
    return jnp.take_along_axis(tokens, scores.argmax(0)[None], 0)[0].astype(jnp.int32)


def rms_norm(scale: jax.Array, x: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (unit.astype(scale.dtype) * lax.broadcast_to_rank(scale, x.ndim)).astype(x.dtype)


def project_heads(
    block: AttentionBlock[jax.Array], x: jax.Array, rotation: Rotation, split: Split
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """Queries, keys, values, and the gates of the output if there are any. Each is [T, heads, head_dim]."""
    eps, kv_heads = split.spec.norm_eps, split.local_kv_heads
    heads = spread(block.qkv, rms_norm(block.norm, x, eps)).reshape(len(x), -1, split.spec.head_dim)
    queries, keys, values = (
        heads[:, : -2 * kv_heads],
        heads[:, -2 * kv_heads : -kv_heads],
        heads[:, -kv_heads:],
    )
    gates = None
    if split.spec.gated_attention:
        queries, gates = (lax.slice_in_dim(queries, first, None, 2, axis=1) for first in (0, 1))
    if block.qk_norms is not None:
        queries, keys = rms_norm(block.qk_norms[0], queries, eps), rms_norm(block.qk_norms[1], keys, eps)
    return rotate(queries, rotation), rotate(keys, rotation), values, gates


def project_recurrent(
    block: RecurrentBlock[jax.Array], x: jax.Array, eps: float
) -> tuple[DeltaInputs, jax.Array]:
    """What the delta rule takes, and the gates of its output, [T, value_heads, value_dim]."""
    x = rms_norm(block.norm, x, eps)
    qkv, gates = jnp.split(spread(block.qkvz, x), [block.rule.convolution.shape[1]], axis=-1)
    b, a = jnp.split(spread(block.ba, x), 2, axis=-1)
    return DeltaInputs(qkv, b, a), gates.reshape(*b.shape, -1)


def gated_norm(scale: jax.Array, heads: jax.Array, gates: jax.Array, eps: float) -> jax.Array:
    normed = rms_norm(scale, heads.astype(jnp.float32), eps)
    return (normed * jax.nn.silu(gates.astype(jnp.float32))).astype(heads.dtype)


def feed_forward(block: FeedForward[jax.Array], x: jax.Array) -> jax.Array:
    return collect(block.down, gated(spread(block.gate_up, x)))


def spread(linear: Linear[jax.Array], x: jax.Array) -> jax.Array:
    """From a whole input to this device's share of the output."""
    return _add_bias(linear, multiply(linear, x, x.dtype))


def collect(linear: Linear[jax.Array], x: jax.Array) -> jax.Array:
    """From this device's share of the input to the whole output."""
    return _add_bias(linear, sum_shares(multiply(linear, x, x.dtype)))


def multiply(linear: Linear[jax.Array], x: jax.Array, dtype: DTypeLike) -> jax.Array:
    if linear.narrow is not None and len(x) <= FEW_ROWS:
        return narrow_matmul(x, linear.narrow).astype(dtype)
    return matmul(x, linear.kernel, dtype)


def _add_bias(linear: Linear[jax.Array], y: jax.Array) -> jax.Array:
    return y if linear.bias is None else y + linear.bias[None]
