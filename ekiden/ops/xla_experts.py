"""Experts in plain XLA, for any device: a loop over those that were chosen, a tile of rows at a time.

`lax.ragged_dot` is no use here. On a CPU it multiplies every row by every expert.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.experts import Choices, ExpertSizes, gated, sort_choices
from ekiden.ops.matmul import Matrix, matmul
from ekiden.ops.xla_decode import pick


@dataclass(frozen=True, slots=True)
class XlaExperts:
    sizes: ExpertSizes

    def __call__(self, x: jax.Array, choices: Choices, gate_up: Matrix, down: Matrix) -> jax.Array:
        sizes = self.sizes
        order, counts = sort_choices(choices, sizes.local)
        height = min(len(x), 128, 2 * -(-len(x) * sizes.per_token // sizes.total))
        tiles, row_ends = -(-counts // height), jnp.cumsum(counts)
        tile_ends = jnp.cumsum(tiles)

        def turn(tile: jax.Array, total: jax.Array) -> jax.Array:
            expert = jnp.sum(tile >= tile_ends)
            first = pick(row_ends - counts, expert) + (tile - pick(tile_ends - tiles, expert)) * height
            rows = first + jnp.arange(height)
            places = pick(order, rows)
            tokens = jnp.where(rows < pick(row_ends, expert), places // sizes.per_token, len(x))
            first_matrix, second_matrix = jax.tree.map(lambda every: pick(every, expert), (gate_up, down))
            out = matmul(gated(matmul(pick(x, tokens), first_matrix, x.dtype)), second_matrix, jnp.float32)
            return total.at[tokens].add(out * pick(choices.weights.reshape(-1, 1), places), mode="drop")

        total: jax.Array = lax.fori_loop(0, tile_ends[-1], turn, jnp.zeros(x.shape))
        return total.astype(x.dtype)
