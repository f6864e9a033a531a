"""Experts on tokamax's grouped product, for TPU v5 and later. Lowered for TPU, not run on one."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from qwix import QArray
from tokamax.ops.tpu import V2RaggedDot, V2RaggedDotConfig

from ekiden.ops.experts import Choices, ExpertSizes, gated, sort_rows
from ekiden.ops.matmul import Matrix, Scaled

_LANES = 128
_HEADROOM = 1.25  # over this device's even share of the rows


@dataclass(frozen=True)
class TpuExperts:
    sizes: ExpertSizes

    def __call__(self, x: jax.Array, choices: Choices, gate_up: Matrix, down: Matrix) -> jax.Array:
        """Rows go in slabs, and one is usually enough. Other devices' rows are never gathered."""
        rows = sort_rows(choices, down)
        expected = self.sizes.rows_an_expert(len(x)) * self.sizes.local
        height = _LANES * math.ceil(min(rows.tokens.size, expected * _HEADROOM) / _LANES)

        def take_slab(slab: jax.Array, total: jax.Array) -> jax.Array:
            counts = jnp.diff(jnp.clip(rows.edges - slab * height, 0, height))

            def network(inputs: jax.Array) -> jax.Array:
                if self.sizes.width % _LANES:
                    return _grouped(gated(_grouped(inputs, gate_up, counts)), down, counts)
                return _grouped(_grouped(inputs, gate_up, counts, "silu"), down, counts)

            places = slab * height + jnp.arange(height)
            return rows.add(total, x, places, places < rows.edges[-1], network)

        total: jax.Array = lax.fori_loop(0, -(-rows.edges[-1] // height), take_slab, jnp.zeros(x.shape))
        return total.astype(x.dtype)


def _grouped(inputs: jax.Array, matrices: Matrix, counts: jax.Array, gate: str | None = None) -> jax.Array:
    """The kernel widens 8-bit matrices on the chip. It leaves the rows past the last group unwritten."""
    kernel = V2RaggedDot(config=V2RaggedDotConfig(), bypass_device_check=True)
    out: jax.Array = kernel(
        inputs,
        QArray(*matrices) if isinstance(matrices, Scaled) else matrices,
        group_sizes=counts,
        preferred_element_type=inputs.dtype,
        fuse_gateup_activation=gate,
    )
    return out
