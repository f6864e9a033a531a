"""Rotary position embedding, with the scalings that stretch it to longer contexts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ekiden.models.rope_spec import Rope


class Rotation(NamedTuple):
    cos: jax.Array  # [T, 1, 2, half of what is turned], float32
    sin: jax.Array  # negated for the first half of a head


def rotation_at(positions: jax.Array, rope: Rope, head_dim: int) -> Rotation:
    frequencies = _frequencies(rope, int(head_dim * rope.share)).astype(np.float32)
    angles = (
        positions.astype(jnp.float32)[:, None, None, None] * np.stack([-frequencies, frequencies])[None, None]
    )

    def waves() -> Rotation:
        return Rotation(jnp.cos(angles) * rope.attention_factor, jnp.sin(angles) * rope.attention_factor)

    # Always true. Without a branch, XLA on a CPU works the sines out again for every head of every layer.
    rotation: Rotation = lax.cond(positions[0] >= 0, waves, lambda: Rotation(angles, angles))
    return rotation


def rotate(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """Heads are [T, heads, head_dim]. Of the part that is turned, the first half pairs with the second."""
    part, rest = jnp.split(heads, [2 * rotation.cos.shape[-1]], axis=-1)
    halves = part.astype(jnp.float32).reshape(*heads.shape[:2], 2, -1)
    turned = (
        (halves * rotation.cos + jnp.flip(halves, 2) * rotation.sin).reshape(part.shape).astype(heads.dtype)
    )
    return jnp.concatenate([turned, rest], axis=-1) if rest.size else turned


def _frequencies(rope: Rope, head_dim: int) -> NDArray[np.float64]:
    """Radians a position. Every scaling slows some pairs by `factor`, and blends those between."""
    pairs = np.arange(head_dim // 2, dtype=np.float64)
    plain = rope.theta ** (-2 * pairs / head_dim)
    match rope.kind:
        case "default" | "linear":
            slowed = np.ones_like(plain)
        case "llama3":
            turns = rope.original_positions * plain / math.tau
            slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":
            first, last = (_pair_turning(turns, rope, head_dim) for turns in (rope.beta_fast, rope.beta_slow))
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            slowed = (pairs - first) / (last - first or 1e-3)
    slowed = slowed.clip(0, 1)
    return plain * (1 - slowed + slowed / rope.factor)


def _pair_turning(turns: float, rope: Rope, head_dim: int) -> float:
    """The pair that goes round `turns` times within the original context."""
    return head_dim / 2 * math.log(rope.original_positions / (turns * math.tau), rope.theta)
