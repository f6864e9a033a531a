"""Gated DeltaNet's mixing of tokens: a short causal convolution, then the gated delta rule.

Each value head has a matrix S, and takes its tokens in order:

    S = exp(g) S        S += k (beta (v - k S))        out = q S

q, k and v are the SiLU of the convolution. q and k are scaled to length 1, and q then by key_dim ** -0.5.
beta is sigmoid(b), and g is -exp(a_log) softplus(a + dt_bias). Neighbouring value heads share a key head.
"""

from typing import Generic, NamedTuple, Protocol, TypeVar

import jax

from ekiden.core.layout import StateLayout
from ekiden.ops.batch import Batch

Leaf = TypeVar("Leaf")


class DeltaInputs(NamedTuple):
    qkv: jax.Array  # [T, channels]: all heads' queries, then their keys, then their values
    b: jax.Array  # [T, value_heads]
    a: jax.Array  # [T, value_heads]


class DeltaWeights(NamedTuple, Generic[Leaf]):
    convolution: Leaf  # [taps + 1, channels], the oldest input's row first
    a_log: Leaf  # [value_heads]
    dt_bias: Leaf  # [value_heads]


class State(NamedTuple, Generic[Leaf]):
    """One layer's. The first axis counts slots, and the shapes given here are those of a frame."""

    taps: Leaf  # [slots, taps, channels], the convolution's last inputs, oldest first
    matrices: Leaf  # [slots, value_heads, key_dim, value_dim]


class DeltaRule(Protocol):
    """One device's share of one layer. Its methods run under `shard_map` and see local heads only."""

    @property
    def layout(self) -> StateLayout: ...

    def state_shapes(self, slots: int) -> State[jax.ShapeDtypeStruct]:
        """All but the first axis, and the types, are the form's own affair."""

    def advance(
        self, inputs: DeltaInputs, weights: DeltaWeights[jax.Array], state: State[jax.Array], batch: Batch
    ) -> tuple[jax.Array, State[jax.Array]]:
        """The output, [T, value_heads, value_dim] in the inputs' type, and the state after the spans.

        A span at position 0 starts from zeros, whatever its slot holds. Other slots keep their bits.
        Spans with cuts also fill their spare slots. The arithmetic is float32.
        The output of a padding token may be anything.
        """

    def to_frame(self, state: State[jax.Array]) -> State[jax.Array]:
        """Some slots' state, as unsigned integers with the bits of the layout's types."""

    def from_frame(self, frame: State[jax.Array]) -> State[jax.Array]:
        """The inverse of `to_frame`."""
