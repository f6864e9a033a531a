"""The product of activations and weights, in the form that XLA runs fastest for its size."""

import math
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_CPU_SLABS = 4

Leaf = TypeVar("Leaf")


class Scaled(NamedTuple, Generic[Leaf]):
    """An 8-bit matrix. Its rows form equal blocks, each with a scale for every column."""

    values: Leaf  # [..., in, out], float8_e4m3fn or int8
    scales: Leaf  # [..., blocks, out], float32


Matrix: TypeAlias = jax.Array | Scaled[jax.Array]


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. A mesh says so, even one of chips that are not here."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return bool((device.platform if device else jax.default_backend()) == "cpu")


def widen(matrix: Scaled[jax.Array], dtype: DTypeLike) -> jax.Array:
    values, scales = matrix
    blocks = values.reshape(*scales.shape[:-1], -1, scales.shape[-1]).astype(jnp.float32)
    return (blocks * scales[..., None, :]).astype(dtype).reshape(values.shape)


def matmul(x: jax.Array, kernel: Matrix, dtype: DTypeLike) -> jax.Array:
    """[rows, in] by [in, out]."""
    if isinstance(kernel, Scaled):
        kernel = widen(kernel, x.dtype)
    if len(x) > 1 or not on_cpu():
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
