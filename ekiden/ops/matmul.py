"""The product of activations and weights, in the form that XLA runs fastest for its size."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_CPU_SLABS = 4
_CPU_FEW_ROWS = 16


def matmul(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    """[rows, in] by [in, out], under `shard_map`."""
    if len(x) > _CPU_FEW_ROWS or jax.sharding.get_abstract_mesh().abstract_device.platform != "cpu":
        return jnp.matmul(x, kernel, preferred_element_type=dtype)
    if len(x) > 1:
        # XLA gives a product whose left side is transposed to Eigen, which beats YNNPACK on few rows.
        columns = lax.optimization_barrier(x.T)
        return lax.dot_general(columns, kernel, (((0,), (0,)), ((), ())), preferred_element_type=dtype)
    # One row is bound by memory, and XLA runs it on one core. A batch of slabs runs on several.
    slabs = math.gcd(len(kernel), _CPU_SLABS)
    stacked = kernel.reshape(slabs, -1, kernel.shape[1])
    return (
        jnp.matmul(x.reshape(slabs, 1, -1), stacked, preferred_element_type=jnp.float32).sum(0).astype(dtype)
    )
