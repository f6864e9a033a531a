"""Experts in plain XLA, for any device: loops over those that were chosen, and over their rows.

`lax.ragged_dot` is no use here. On a CPU it multiplies every row by every expert.

XLA's products take no slices, so an expert's matrices are first copied out, and widened on the way.
For a few rows that would cost a CPU more than the arithmetic, so it reads them in place, a row at a time.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.bits import load, reinterpret, stored_dtype
from ekiden.ops.experts import Choices, ExpertSizes, Rows, gated, sort_rows
from ekiden.ops.matmul import Matrix, Scaled
from ekiden.ops.platform import on_cpu
from ekiden.ops.xla_decode import pick

_FEW_ROWS = 3
_STRIP_INPUTS = 16  # LLVM unrolls a sum this short, and then vectorises the loop around it
_EXPERTS_A_TURN = 2  # one alone is too small to share among cores, and more would leave a CPU's cache
_CPU_TILE_ROWS = (8, 64)  # the least and the most
_ACCELERATOR_TILE_ROWS = (128, 1024)

_Matrices: TypeAlias = tuple[Matrix, Matrix]


@dataclass(frozen=True)
class XlaExperts:
    sizes: ExpertSizes

    def __call__(self, x: jax.Array, choices: Choices, gate_up: Matrix, down: Matrix) -> jax.Array:
        rows, total = sort_rows(choices, down), jnp.zeros(x.shape)
        few = _FEW_ROWS if on_cpu() else 0
        if few:
            total = _add_lone_rows(total, x, rows, (gate_up, down))
        if len(x) > few:
            total = self._add_tiles(total, x, rows, (gate_up, down), few)
        return total.astype(x.dtype)

    def _add_tiles(
        self, total: jax.Array, x: jax.Array, rows: Rows, matrices: _Matrices, few: int
    ) -> jax.Array:
        """For the experts with more than `few` rows. Those of one turn have about as many."""
        least, most = _CPU_TILE_ROWS if on_cpu() else _ACCELERATOR_TILE_ROWS
        # An expert's last tile is partly padding, so a tile is less than the usual expert's rows.
        height = min(len(x), most, least * math.ceil(0.6 * self.sizes.rows_an_expert(len(x)) / least))
        counts = jnp.diff(rows.edges)
        order, crowded = jnp.argsort(-counts), jnp.sum(counts > few)

        def take_experts(turn: jax.Array, total: jax.Array) -> jax.Array:
            ranks = turn * _EXPERTS_A_TURN + jnp.arange(_EXPERTS_A_TURN)
            experts = pick(order, ranks)
            starts, lengths = pick(rows.edges, experts), jnp.where(ranks < crowded, pick(counts, experts), 0)
            gate_up, down = (_widen(every, experts).astype(x.dtype) for every in matrices)

            def network(tiles: jax.Array) -> jax.Array:
                return jnp.matmul(gated(tiles @ gate_up), down, preferred_element_type=jnp.float32)

            def take_tiles(tile: jax.Array, total: jax.Array) -> jax.Array:
                offsets = tile * height + jnp.arange(height)[None]
                return rows.add(total, x, starts[:, None] + offsets, offsets < lengths[:, None], network)

            added: jax.Array = lax.fori_loop(0, -(-lengths.max() // height), take_tiles, total)
            return added

        added: jax.Array = lax.fori_loop(0, -(-crowded // _EXPERTS_A_TURN), take_experts, total)
        return added


def _add_lone_rows(total: jax.Array, x: jax.Array, rows: Rows, matrices: _Matrices) -> jax.Array:
    lone = (rows.experts < len(rows.edges) - 1) & (pick(jnp.diff(rows.edges), rows.experts) <= _FEW_ROWS)
    [places], (gate_up, down) = jnp.nonzero(lone, size=lone.size), matrices

    def take_row(turn: jax.Array, total: jax.Array) -> jax.Array:
        place = pick(places, turn)
        expert = pick(rows.experts, place)

        def network(row: jax.Array) -> jax.Array:
            return _read_in_place(gated(_read_in_place(row, gate_up, expert).astype(x.dtype)), down, expert)

        return rows.add(total, x, place[None], jnp.array([True]), network)

    added: jax.Array = lax.fori_loop(0, lone.sum(), take_row, total)
    return added


def _load(matrices: jax.Array, experts: jax.Array) -> jax.Array:
    # Without the barrier, XLA would move the change of type out of the loop, and so copy every expert.
    matrices, experts = lax.optimization_barrier((matrices, experts))
    return load(pick(reinterpret(matrices, stored_dtype(matrices.dtype)), experts), matrices.dtype)


def _widen(matrices: Matrix, experts: jax.Array) -> jax.Array:
    """Some experts', in float32."""
    if not isinstance(matrices, Scaled):
        return _load(matrices, experts)
    values, scales = _load(matrices.values, experts), pick(matrices.scales, experts)
    return (values.reshape(*scales.shape[:2], -1, scales.shape[2]) * scales[:, :, None]).reshape(values.shape)


def _read_in_place(row: jax.Array, matrices: Matrix, expert: jax.Array) -> jax.Array:
    """[1, in] by one expert's matrix. Slicing, widening and summing over a strip fuse into one loop."""
    values, scales = matrices if isinstance(matrices, Scaled) else (matrices, None)
    blocks = 1 if scales is None else scales.shape[1]
    strip = math.gcd(row.size // blocks, _STRIP_INPUTS)
    strips = _load(values, expert).reshape(row.size // strip, strip, -1)
    factors = lax.optimization_barrier(row.astype(jnp.float32)).reshape(-1, strip, 1)
    sums: jax.Array = lax.optimization_barrier((factors * strips).sum(1))
    if scales is not None:
        sums *= jnp.repeat(pick(scales, expert), len(sums) // blocks, axis=0)
    return jnp.ones((1, len(sums))) @ sums  # XLA's own sum would run down the columns, a number at a time
