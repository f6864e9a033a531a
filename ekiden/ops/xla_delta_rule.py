"""The gated delta rule in plain XLA, for any device. Its loops visit real spans only."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.core.layout import StateLayout
from ekiden.ops.batch import Batch
from ekiden.ops.bits import load, reinterpret, store, stored_dtype, to_bits
from ekiden.ops.cuts import Progress, advance_in_parts
from ekiden.ops.delta_math import Tokens, take_chunk, take_token
from ekiden.ops.delta_rule import DeltaInputs, DeltaWeights, State
from ekiden.ops.platform import on_cpu
from ekiden.ops.xla_convolution import convolve
from ekiden.ops.xla_decode import pick

_CHUNK_TOKENS = 32
_STREAMS_A_TURN = 32  # on an accelerator; a CPU takes one, whose matrices then stay in its cache
_NORM_EPS = 1e-6


_Done: TypeAlias = tuple[jax.Array, jax.Array]
"""The output so far, and matrices."""


class _Mixed(NamedTuple):
    """All rows, after the convolution. A turn takes its own apart while they are in the cache."""

    qkv: jax.Array
    beta: jax.Array
    log_decay: jax.Array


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
        return State(*map(reinterpret, frame, (like.dtype for like in self.state_shapes(0))))

    def advance(
        self, inputs: DeltaInputs, weights: DeltaWeights[jax.Array], state: State[jax.Array], batch: Batch
    ) -> tuple[jax.Array, State[jax.Array]]:
        b, a = inputs.b.astype(jnp.float32), inputs.a.astype(jnp.float32)
        log_decay = -jnp.exp(weights.a_log)[None] * jax.nn.softplus(a + weights.dt_bias[None])

        def advance_part(part: Batch, progress: Progress) -> Progress:
            out, (taps, matrices) = progress
            convolved, taps = convolve(inputs.qkv, weights.convolution, taps, self.layout.taps_dtype, part)
            mixed = _Mixed(jax.nn.silu(convolved), jax.nn.sigmoid(b), log_decay)
            done = self._advance_streams(mixed, part, (out, matrices))
            if not part.decodes_only:
                done = lax.fori_loop(
                    part.decodes, part.spans, partial(self._advance_prompt, mixed, part), done
                )
            return done[0], State(taps, done[1])

        out = jnp.zeros((len(inputs.qkv), self.layout.value_heads, self.layout.value_dim))
        out, state = advance_in_parts(advance_part, batch, (out, state))
        return out.astype(inputs.qkv.dtype), state

    def _tokens(self, mixed: _Mixed, rows: jax.Array) -> Tokens:
        layout, (qkv, beta, log_decay) = (
            self.layout,
            lax.optimization_barrier([pick(part, rows) for part in mixed]),
        )
        edge = 2 * layout.key_heads * layout.key_dim
        pairs = qkv[:, :edge].reshape(len(rows), 2, layout.key_heads, layout.key_dim)
        pairs *= lax.optimization_barrier(lax.rsqrt((pairs * pairs).sum(-1, keepdims=True) + _NORM_EPS))
        values = qkv[:, edge:].reshape(len(rows), layout.value_heads, layout.value_dim)
        return Tokens(pairs[:, 0] * layout.key_dim**-0.5, pairs[:, 1], values, beta, log_decay)

    def _advance_streams(self, mixed: _Mixed, batch: Batch, done: _Done) -> _Done:
        """The leading one-token spans, whose numbers are also those of their rows."""
        width = 1 if on_cpu() else min(batch.slots.size, _STREAMS_A_TURN)
        # A turn of one is never padding, and on a CPU a write that might be dropped is many times slower.
        mode = "promise_in_bounds" if width == 1 else "drop"

        def advance_one(row: jax.Array, matrices: jax.Array) -> _Done:
            old = self._recall(matrices, pick(batch.slots, row), pick(batch.kv_lens, row) > 1)
            return take_token(self._tokens(mixed, row[None]), old)

        def turn(index: jax.Array, done: _Done) -> _Done:
            out, matrices = done
            rows = index * width + jnp.arange(width)
            own, new = jax.vmap(advance_one, (0, None))(rows, matrices)
            slots = jnp.where(rows < batch.decodes, pick(batch.slots, rows), len(matrices))
            matrices = matrices.at[slots].set(store(new, self.layout.dtype), mode=mode)
            return out.at[rows].set(own, mode=mode), matrices

        out, matrices = lax.fori_loop(0, -(-batch.decodes // width), turn, done)
        return out, matrices

    def _advance_prompt(self, mixed: _Mixed, batch: Batch, span: jax.Array, done: _Done) -> _Done:
        """One span, a chunk at a time. Its matrices are rounded for the slot only once, at the end."""
        out, matrices = done
        start, end = pick(batch.cu_q_lens, span), pick(batch.cu_q_lens, span + 1)
        slot, height = pick(batch.slots, span), min(len(out), _CHUNK_TOKENS)

        def turn(chunk: jax.Array, done: _Done) -> _Done:
            out, own = done
            row = start + chunk * height
            first = jnp.minimum(row, len(out) - height)  # the last chunk moves up to fit
            rows = first + jnp.arange(height)
            real = (rows >= row) & (rows < end)
            new, own = take_chunk(self._tokens(mixed, rows).only(real), own)
            new = jnp.where(real[:, None, None], new, lax.dynamic_slice_in_dim(out, first, height))
            return lax.dynamic_update_slice_in_dim(out, lax.optimization_barrier(new), first, 0), own

        own = self._recall(matrices, slot, pick(batch.kv_lens, span) > end - start)
        out, own = lax.fori_loop(0, -(-(end - start) // height), turn, (out, own))
        return out, lax.dynamic_update_index_in_dim(matrices, store(own, self.layout.dtype), slot, 0)

    def _recall(self, matrices: jax.Array, slot: jax.Array, resumes: jax.Array) -> jax.Array:
        held = load(pick(matrices, slot), self.layout.dtype)
        recalled: jax.Array = lax.optimization_barrier(jnp.where(resumes, held, 0))
        return recalled
