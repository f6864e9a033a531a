"""Arrays of different types as one array of unsigned integers, so that they travel together."""

from functools import reduce
from operator import or_

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def regroup(bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Each row's bits in unsigned integers of another width. Regrouping them back restores the row.

    The parts of a wide word lie far apart, not side by side: a TPU pads a short last axis to 128.
    """
    old, new = 8 * bits.dtype.itemsize, 8 * jnp.dtype(dtype).itemsize
    if old >= new:
        return jnp.concatenate([(bits >> shift).astype(dtype) for shift in range(0, old, new)], axis=-1)
    parts = jnp.split(bits, new // old, axis=-1)
    return reduce(or_, (part.astype(dtype) << old * index for index, part in enumerate(parts)))
