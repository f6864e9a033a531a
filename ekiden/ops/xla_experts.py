"""Experts in plain XLA, for any device: loops over those that were chosen, and over their rows.

`lax.ragged_dot` is no use here. On a CPU it multiplies every row by every expert.

XLA's products take no slices, so an expert's matrices are first copied out, and widened on the way.
For a few rows that would cost a CPU more than the arithmetic, so it reads them in place, a row at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.bits import load, reinterpret, stored_dtype
from ekiden.ops.experts import Choices, ExpertSizes, gated, sort_rows
from ekiden.ops.matmul import Matrix, Scaled
from ekiden.ops.platform import on_cpu
from ekiden.ops.xla_decode import pick

_FEW_ROWS = 3
_STRIP_INPUTS = 16  # LLVM unrolls a sum this short, and then vectorises the loop around it
_CPU_TILE_ROWS = (8, 64)  # the least and the most
_ACCELERATOR_TILE_ROWS = (128, 1024)

_Network: TypeAlias = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class XlaExperts:
    sizes: ExpertSizes

    def __call__(self, x: jax.Array, choices: Choices, gate_up: Matrix, down: Matrix) -> jax.Array:
        rows = sort_rows(choices, down)
        counts, few = jnp.diff(rows.edges), _FEW_ROWS if on_cpu() else 0

        def in_place(expert: jax.Array) -> _Network:
            def network(row: jax.Array) -> jax.Array:
                inner = gated(_read_in_place(row, gate_up, expert).astype(x.dtype))
                return _read_in_place(inner, down, expert)

            return network

        def copied_out(expert: jax.Array) -> _Network:
            first, second = (_widen(matrices, expert).astype(x.dtype) for matrices in (gate_up, down))
            return lambda tile: jnp.matmul(gated(tile @ first), second, preferred_element_type=jnp.float32)

        def visit(
            total: jax.Array, chosen: jax.Array, height: int, prepare: Callable[[jax.Array], _Network]
        ) -> jax.Array:
            """Add what the `chosen` experts give, `height` rows at a time."""
            [experts] = jnp.nonzero(chosen, size=chosen.size)

            def take_expert(index: jax.Array, total: jax.Array) -> jax.Array:
                expert = pick(experts, index)
                start, end, network = pick(rows.edges, expert), pick(rows.edges, expert + 1), prepare(expert)

                def take_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
                    return rows.add(total, x, start + tile * height + jnp.arange(height), end, network)

                added: jax.Array = lax.fori_loop(0, -(-(end - start) // height), take_tile, total)
                return added

            added: jax.Array = lax.fori_loop(0, chosen.sum(), take_expert, total)
            return added

        total = jnp.zeros(x.shape)
        if few:
            total = visit(total, (counts > 0) & (counts <= few), 1, in_place)
        if len(x) > few:
            total = visit(total, counts > few, self._tile_rows(len(x)), copied_out)
        return total.astype(x.dtype)

    def _tile_rows(self, tokens: int) -> int:
        """About half of an expert's rows, since its last tile is partly padding."""
        least, most = _CPU_TILE_ROWS if on_cpu() else _ACCELERATOR_TILE_ROWS
        return min(tokens, most, least * math.ceil(self.sizes.rows_an_expert(tokens) / 2 / least))


def _load(matrices: jax.Array, expert: jax.Array) -> jax.Array:
    return load(pick(reinterpret(matrices, stored_dtype(matrices.dtype)), expert), matrices.dtype)


def _widen(matrices: Matrix, expert: jax.Array) -> jax.Array:
    """One expert's, in float32."""
    if not isinstance(matrices, Scaled):
        return _load(matrices, expert)
    values, scales = _load(matrices.values, expert), pick(matrices.scales, expert)
    return (values.reshape(len(scales), -1, values.shape[1]) * scales[:, None]).reshape(values.shape)


def _read_in_place(row: jax.Array, matrices: Matrix, expert: jax.Array) -> jax.Array:
    """[1, in] by one expert's matrix. Slicing, widening and summing over a strip fuse into one loop."""
    values, scales = matrices if isinstance(matrices, Scaled) else (matrices, None)
    blocks = 1 if scales is None else scales.shape[1]
    strip = math.gcd(row.size // blocks, _STRIP_INPUTS)
    strips = _load(values, expert).reshape(row.size // strip, strip, -1)
    sums = lax.optimization_barrier((row.astype(jnp.float32).reshape(-1, strip, 1) * strips).sum(1))
    if scales is not None:
        sums *= jnp.repeat(pick(scales, expert), len(sums) // blocks, axis=0)
    return jnp.ones((1, len(sums))) @ sums  # XLA's own sum would run down the columns, a number at a time
