"""The product of activations and weights, in the form that XLA runs fastest for its size."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_CPU_SLABS = 4


def matmul(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    """[rows, in] by [in, out], under `shard_map`."""
    if len(x) > 1 or jax.sharding.get_abstract_mesh().abstract_device.platform != "cpu":
        return jnp.matmul(x, kernel, preferred_element_type=dtype)
    # One row is bound by memory, and XLA runs it on one core. A batch of slabs runs on several.
    slabs = math.gcd(len(kernel), _CPU_SLABS)
    stacked = kernel.reshape(slabs, -1, kernel.shape[1])
    return (
        jnp.matmul(x.reshape(slabs, 1, -1), stacked, preferred_element_type=jnp.float32).sum(0).astype(dtype)
    )


def narrow_matmul(x: jax.Array, narrow: jax.Array) -> jax.Array:
    """A float32 row by [out, in] bfloat16, on a CPU. Each weight is widened in a register, on its way in."""
    return (x * narrow.astype(x.dtype)).sum(-1)[None]
