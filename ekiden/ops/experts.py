"""A layer of experts, as sorted, grouped products: each token passes through its chosen experts only."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ekiden.ops.matmul import Matrix
from ekiden.ops.xla_decode import pick


@dataclass(frozen=True, slots=True)
class ExpertSizes:
    total: int  # in a layer, on all devices
    local: int  # on this device
    per_token: int
    hidden: int
    width: int  # of this device's share of an expert
    dtype: str  # of the matrices: the activations', bfloat16, float8_e4m3fn or int8
    block_rows: int | None = None  # of an 8-bit matrix that share a scale; None for all of them

    def rows_an_expert(self, tokens: int) -> float:
        """On average."""
        return tokens * self.per_token / self.total


class Choices(NamedTuple):
    """[T, per_token] each."""

    experts: jax.Array  # counted from this device's first; one that it does not have costs nothing
    weights: jax.Array


class Experts(Protocol):
    """One device's share of one layer, under `shard_map`."""

    @property
    def sizes(self) -> ExpertSizes: ...

    def __call__(self, x: jax.Array, choices: Choices, gate_up: Matrix, down: Matrix) -> jax.Array:
        """For each row of x, the weighted sum of down(silu(gate) * up) over its experts on this device.

        x and the result are [T, hidden], in one type. `gate_up` is [local, hidden, 2 * width], gates first,
        and `down` [local, width, hidden]. A row with no expert here gives zeros, whatever it holds.
        """


class Rows(NamedTuple):
    """A row for each choice, sorted by expert. Those for other devices come last."""

    experts: jax.Array  # [T * per_token]
    tokens: jax.Array  # [T * per_token]
    weights: jax.Array  # [T * per_token]
    edges: jax.Array  # [local + 1], where each expert's rows start, and where the last one's end

    def add(
        self,
        total: jax.Array,
        x: jax.Array,
        places: jax.Array,
        real: jax.Array,
        apply: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        """Pass the rows at `places` through `apply`, and add the real ones to their tokens' totals."""
        tokens = pick(self.tokens, places)
        out = apply(pick(x, tokens)) * pick(self.weights, places)[..., None]
        targets = jnp.where(real, tokens, len(total))
        return total.at[targets].add(out, mode="drop", wrap_negative_indices=False)


def sort_rows(choices: Choices, down: Matrix) -> Rows:
    experts, flat = len(jax.tree.leaves(down)[0]), choices.experts.reshape(-1)
    groups = jnp.where((flat >= 0) & (flat < experts), flat, experts)
    counts = jnp.zeros(experts, jnp.int32).at[groups].add(1, mode="drop")
    order = jnp.argsort(groups)
    return Rows(
        experts=pick(groups, order),
        tokens=order // choices.experts.shape[1],
        weights=pick(choices.weights.reshape(-1), order).astype(jnp.float32),
        edges=jnp.cumulative_sum(counts, include_initial=True),
    )


def gated(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
    return (jax.nn.silu(gate) * up).astype(gate_up.dtype)
