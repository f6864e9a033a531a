"""The product of activations and weights, in the form that XLA runs fastest for its size."""

import math
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ekiden.ops.bits import load
from ekiden.ops.platform import on_cpu

_CPU_SLABS = 4
FEW_ROWS = 8  # up to here, a CPU does better to widen a weight again for each row than to read it wide
_FEW_SCALED_ROWS = 32  # likewise, than to widen it once and write that out

Leaf = TypeVar("Leaf")


class Scaled(NamedTuple, Generic[Leaf]):
    """An 8-bit matrix. Its inputs form equal blocks, each with a scale for every output."""

    values: Leaf  # [..., in, out], float8_e4m3fn or int8
    scales: Leaf  # [..., blocks, out], float32


class ScaledRows(NamedTuple, Generic[Leaf]):
    """The same, transposed. Dense layers want this, since a CPU then sums each output in registers."""

    values: Leaf  # [out, in]
    scales: Leaf  # [out, blocks]


Matrix: TypeAlias = jax.Array | Scaled[jax.Array]


def matmul(x: jax.Array, kernel: jax.Array | ScaledRows[jax.Array], dtype: DTypeLike) -> jax.Array:
    """[rows, in] by [in, out]."""
    if isinstance(kernel, ScaledRows):
        return _scaled_matmul(x, kernel).astype(dtype)
    if not on_cpu():
        return jnp.matmul(x, kernel, preferred_element_type=dtype)
    if len(x) > 1 or kernel.dtype != jnp.float32:
        # A CPU has a bfloat16 kernel only for several rows and float32 sums. Else it widens the whole matrix.
        rows = jnp.pad(x, [(0, int(len(x) == 1)), (0, 0)])
        sums = lax.optimization_barrier(jnp.matmul(rows, kernel, preferred_element_type=jnp.float32))
        return jnp.asarray(sums[: len(x)], dtype)
    # One row is bound by memory, and XLA runs it on one core. A batch of slabs runs on several.
    slabs = math.gcd(len(kernel), _CPU_SLABS)
    stacked = kernel.reshape(slabs, -1, kernel.shape[1])
    return (
        jnp.matmul(x.reshape(slabs, 1, -1), stacked, preferred_element_type=jnp.float32).sum(0).astype(dtype)
    )


def narrow_matmul(x: jax.Array, narrow: jax.Array) -> jax.Array:
    """Few rows by [out, in] bfloat16, on a CPU. Each weight is widened in a register, on its way in."""
    return _sum_products(x[:, None], narrow.astype(jnp.float32)[:, None])[..., 0].T


def _sum_products(x: jax.Array, blocks: jax.Array) -> jax.Array:
    """[rows, blocks, in] and [out, blocks, in] give [out, rows, blocks], so the weights are read once."""
    # Without the barriers, XLA redoes the work before for each output, or puts the rows outermost.
    x = lax.optimization_barrier(x.astype(jnp.float32))
    sums: jax.Array = lax.optimization_barrier((blocks[:, None] * x[None]).sum(-1))
    return sums


def _scaled_matmul(x: jax.Array, kernel: ScaledRows[jax.Array]) -> jax.Array:
    values, scales = kernel
    blocks = load(values, values.dtype).reshape(*scales.shape, -1)
    if on_cpu() and len(x) <= _FEW_SCALED_ROWS:
        sums = _sum_products(x.reshape(len(x), *blocks.shape[1:]), blocks)
        return (sums * scales[:, None]).sum(-1).T
    if on_cpu():  # or XLA widens every layer's weights at the start of the step, and holds them all
        x, scales = lax.optimization_barrier((x, scales))
    wide = (blocks * scales[..., None]).astype(x.dtype).reshape(values.shape)
    if on_cpu():  # Eigen is several times slower if it has to transpose the weights itself
        return jnp.matmul(wide, lax.optimization_barrier(x.T), preferred_element_type=jnp.float32).T
    return jnp.matmul(x, wide.T, preferred_element_type=jnp.float32)
