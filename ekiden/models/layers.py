"""The layers that model families share. They run under `shard_map`, on one device's weights."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ekiden.models.rope import Rotation, rotate
from ekiden.models.sharding import MESH_AXIS, join_shares, sum_shares
from ekiden.models.split import Split
from ekiden.models.weights import AttentionBlock, FeedForwardBlock, Linear
from ekiden.ops.matmul import matmul, narrow_matmul


def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """An id outside the vocabulary gives zeros."""
    rows = tokens - lax.axis_index(MESH_AXIS) * len(table)
    return sum_shares(table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False))


def unembed(head: Linear[jax.Array], x: jax.Array, vocab_size: int) -> jax.Array:
    logits = _multiply(head, x, jnp.float32)
    return join_shares(logits, axis=1)[:, :vocab_size]


def rms_norm(scale: jax.Array, x: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return unit.astype(x.dtype) * lax.broadcast_to_rank(scale, x.ndim)


def project_heads(
    block: AttentionBlock[jax.Array], x: jax.Array, rotation: Rotation, split: Split
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries, keys and values, each [T, local heads, head_dim]."""
    eps, kv_heads = split.spec.norm_eps, split.local_kv_heads
    heads = _spread(block.qkv, rms_norm(block.norm, x, eps)).reshape(len(x), -1, split.spec.head_dim)
    queries, keys, values = (
        heads[:, : -2 * kv_heads],
        heads[:, -2 * kv_heads : -kv_heads],
        heads[:, -kv_heads:],
    )
    if block.qk_norms is not None:
        queries, keys = rms_norm(block.qk_norms[0], queries, eps), rms_norm(block.qk_norms[1], keys, eps)
    return rotate(queries, rotation), rotate(keys, rotation), values


def merge_heads(block: AttentionBlock[jax.Array], heads: jax.Array) -> jax.Array:
    return _collect(block.out, heads.reshape(len(heads), -1))


def feed_forward(block: FeedForwardBlock[jax.Array], x: jax.Array, eps: float) -> jax.Array:
    gate, up = jnp.split(_spread(block.gate_up, rms_norm(block.norm, x, eps)), 2, axis=-1)
    return _collect(block.down, jax.nn.silu(gate) * up)


def _spread(linear: Linear[jax.Array], x: jax.Array) -> jax.Array:
    """From a whole input to this device's share of the output."""
    return _add_bias(linear, _multiply(linear, x, x.dtype))


def _collect(linear: Linear[jax.Array], x: jax.Array) -> jax.Array:
    """From this device's share of the input to the whole output."""
    return _add_bias(linear, sum_shares(_multiply(linear, x, x.dtype)))


def _multiply(linear: Linear[jax.Array], x: jax.Array, dtype: DTypeLike) -> jax.Array:
    if linear.narrow is not None and len(x) == 1:
        return narrow_matmul(x, linear.narrow)
    return matmul(x, linear.kernel, dtype)


def _add_bias(linear: Linear[jax.Array], y: jax.Array) -> jax.Array:
    return y if linear.bias is None else y + linear.bias[None]
