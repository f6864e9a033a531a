"""A layer of experts, as sorted, grouped products: each token passes through its chosen experts only."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ekiden.ops.matmul import Matrix


@dataclass(frozen=True, slots=True)
class ExpertSizes:
    total: int  # in a layer, on all devices
    local: int  # on this device
    per_token: int
    hidden: int
    width: int  # of this device's share of an expert
    dtype: str  # of the matrices: the activations', float8_e4m3fn or int8
    block_rows: int | None = None  # of an 8-bit matrix that share a scale; None for all of them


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


def sort_choices(choices: Choices, experts: int) -> tuple[jax.Array, jax.Array]:
    """The places in the flattened choices, by expert with other devices' last, and each expert's count."""
    flat = choices.experts.reshape(-1)
    groups = jnp.where((flat >= 0) & (flat < experts), flat, experts)
    return jnp.argsort(groups), jnp.zeros(experts, jnp.int32).at[groups].add(1, mode="drop")


def gated(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return jax.nn.silu(gate) * up
