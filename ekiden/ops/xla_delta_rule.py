"""The gated delta rule in plain XLA, for any device. Its loops visit real spans only."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.core.layout import StateLayout
from ekiden.ops.batch import Batch
from ekiden.ops.bits import load, reinterpret, store, stored_dtype, to_bits
from ekiden.ops.delta_math import Tokens, take_chunk, take_token
from ekiden.ops.delta_rule import DeltaInputs, DeltaWeights, State
from ekiden.ops.matmul import on_cpu
from ekiden.ops.xla_decode import pick

_CHUNK_TOKENS = 32
_STREAMS_A_TURN = 32  # on an accelerator; a CPU takes one, whose matrices then stay in its cache
_NORM_EPS = 1e-6

_Progress: TypeAlias = tuple[jax.Array, State[jax.Array]]
"""The output so far, and the slots."""


class _Call(NamedTuple):
    inputs: DeltaInputs
    weights: DeltaWeights[jax.Array]
    batch: Batch


@dataclass(frozen=True, slots=True)
class XlaDeltaRule:
    layout: StateLayout

    def state_shapes(self, slots: int) -> State[jax.ShapeDtypeStruct]:
        layout = self.layout
        matrices = (slots, layout.value_heads, layout.key_dim, layout.value_dim)
        return State(
            jax.ShapeDtypeStruct((slots, layout.taps, layout.channels), stored_dtype(layout.taps_dtype)),
            jax.ShapeDtypeStruct(matrices, stored_dtype(layout.dtype)),
        )

    def to_frame(self, state: State[jax.Array]) -> State[jax.Array]:
        return State(*map(to_bits, state))

    def from_frame(self, frame: State[jax.Array]) -> State[jax.Array]:
        return State(*map(reinterpret, frame, map(stored_dtype, self._dtypes)))

    def advance(
        self, inputs: DeltaInputs, weights: DeltaWeights[jax.Array], state: State[jax.Array], batch: Batch
    ) -> tuple[jax.Array, State[jax.Array]]:
        call = _Call(inputs, jax.tree.map(lambda weight: weight.astype(jnp.float32), weights), batch)
        out = jnp.zeros((len(inputs.qkv), self.layout.value_heads, self.layout.value_dim))
        out, state = self._advance_streams(call, (out, state))
        if not batch.decodes_only:
            out, state = lax.fori_loop(
                batch.decodes, batch.spans, lambda *turn: self._advance_prompt(call, *turn), (out, state)
            )
        return out.astype(inputs.qkv.dtype), state

    def _advance_streams(self, call: _Call, progress: _Progress) -> _Progress:
        """The leading one-token spans, whose numbers are also those of their rows."""
        batch = call.batch
        width = 1 if on_cpu() else min(batch.slots.size, _STREAMS_A_TURN)

        def advance_one(row: jax.Array, state: State[jax.Array]) -> _Progress:
            taps, matrices = self._recall(state, pick(batch.slots, row), pick(batch.kv_lens, row) > 1)
            window, tokens = self._convolve(call, row[None], taps)
            out, matrices = take_token(tokens, matrices)
            return out, State(*map(store, (window[1:], matrices), self._dtypes))

        def turn(index: jax.Array, progress: _Progress) -> _Progress:
            out, state = progress
            rows = index * width + jnp.arange(width)
            own, new = jax.vmap(advance_one, (0, None))(rows, state)
            slots = jnp.where(rows < batch.decodes, pick(batch.slots, rows), len(state.taps))
            state = jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), state, new)
            return out.at[rows].set(own, mode="drop"), state

        done: _Progress = lax.fori_loop(0, -(-batch.decodes // width), turn, progress)
        return done

    def _advance_prompt(self, call: _Call, span: jax.Array, progress: _Progress) -> _Progress:
        """One span, a chunk at a time. Its state is rounded for the slot only once, at the end."""
        (out, state), batch = progress, call.batch
        first, end, slot = (
            pick(batch.cu_q_lens, span),
            pick(batch.cu_q_lens, span + 1),
            pick(batch.slots, span),
        )

        def turn(chunk: jax.Array, carried: _Progress) -> _Progress:
            out, (taps, matrices) = carried
            rows = first + chunk * _CHUNK_TOKENS + jnp.arange(_CHUNK_TOKENS)
            window, tokens = self._convolve(call, rows, taps)
            own, matrices = take_chunk(tokens.only(rows < end), matrices)
            taps = lax.dynamic_slice_in_dim(window, jnp.minimum(end - rows[0], _CHUNK_TOKENS), len(taps))
            # Rows past the span's end belong to later spans, which will write over them.
            return out.at[rows].set(own, mode="drop"), State(taps, matrices)

        start = self._recall(state, slot, pick(batch.kv_lens, span) > end - first)
        out, new = lax.fori_loop(0, -(-(end - first) // _CHUNK_TOKENS), turn, (out, start))
        stored = State(*map(store, new, self._dtypes))
        return out, jax.tree.map(
            lambda old, new: lax.dynamic_update_index_in_dim(old, new, slot, 0), state, stored
        )

    def _recall(self, state: State[jax.Array], slot: jax.Array, resumes: jax.Array) -> State[jax.Array]:
        held = (load(pick(array, slot), dtype) for array, dtype in zip(state, self._dtypes, strict=True))
        return State(*(jnp.where(resumes, array, 0) for array in held))

    def _convolve(self, call: _Call, rows: jax.Array, taps: jax.Array) -> tuple[jax.Array, Tokens]:
        """Some consecutive rows' inputs after those of `taps`, and what the rule takes of the rows."""
        layout, weights, count = self.layout, call.weights, len(rows)
        qkv, b, a = (pick(array, rows).astype(jnp.float32) for array in call.inputs)
        window = jnp.concatenate([taps, qkv])
        terms = (window[age : age + count] * row[None] for age, row in enumerate(weights.convolution))
        mixed = jax.nn.silu(sum(terms, jnp.float32(0)))
        edge = 2 * layout.key_heads * layout.key_dim
        pairs = mixed[:, :edge].reshape(count, 2, layout.key_heads, layout.key_dim)
        pairs *= lax.rsqrt((pairs * pairs).sum(-1, keepdims=True) + _NORM_EPS)
        return window, Tokens(
            queries=pairs[:, 0] * layout.key_dim**-0.5,
            keys=pairs[:, 1],
            values=mixed[:, edge:].reshape(count, layout.value_heads, layout.value_dim),
            beta=jax.nn.sigmoid(b),
            log_decay=-jnp.exp(weights.a_log)[None] * jax.nn.softplus(a + weights.dt_bias[None]),
        )

    @property
    def _dtypes(self) -> State[str]:
        return State(self.layout.taps_dtype, self.layout.dtype)
