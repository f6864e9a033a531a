"""Numbers as plain bits, for what must be moved exactly and in place.

XLA's CPU backend moves bfloat16 and fp8 by widening them first, sometimes a whole array to reach one
row, and a NaN does not come back with its bits. It moves unsigned integers as they are.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ekiden.core.layout import unsigned
from ekiden.ops.platform import on_cpu


def stored_dtype(dtype: DTypeLike) -> str:
    """What an XLA form keeps numbers of `dtype` in, where it updates them in place."""
    item_bytes = jnp.dtype(dtype).itemsize
    return "float32" if item_bytes == 4 else unsigned(item_bytes)


def to_bits(array: jax.Array) -> jax.Array:
    return reinterpret(array, unsigned(array.dtype.itemsize))


def reinterpret(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The same bits as another type of the same width."""
    return lax.bitcast_convert_type(array, dtype)


def store(numbers: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounded to `dtype`, and ready for an array of `stored_dtype(dtype)`."""
    return reinterpret(numbers.astype(dtype), stored_dtype(dtype))


def load(stored: jax.Array, dtype: DTypeLike) -> jax.Array:
    """In float32. The inverse of `store`."""
    if jnp.dtype(dtype) != jnp.float8_e4m3fn or not on_cpu():
        return reinterpret(stored, dtype).astype(jnp.float32)
    # A CPU widens float16 in one instruction. In float16's places, these bits are the number over 256.
    placed = (reinterpret(stored, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    small = reinterpret(placed, jnp.float16).astype(jnp.float32)
    return jnp.where(jnp.abs(small) > 448 / 256, jnp.nan, small * 256)
