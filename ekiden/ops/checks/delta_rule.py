"""A trial of the delta rule. Some heads forget at once and some hardly at all; fresh slots hold NaN."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ekiden.core.layout import StateLayout
from ekiden.ops.batch import Batch
from ekiden.ops.checks.trial import Jit, Outcome, Spans, bits_of, make_batch, rows_of, silu
from ekiden.ops.delta_rule import DeltaInputs, DeltaRule, DeltaWeights, State

_IDLE_SLOTS = 2
_CUT_FROM_TOKENS = 60


@dataclass(frozen=True, slots=True)
class DeltaTrial:
    layout: StateLayout
    batch: Batch
    inputs: tuple[NDArray[Any], ...]
    weights: DeltaWeights[NDArray[Any]]
    state: State[NDArray[Any]]  # in a frame's shapes, as numbers

    def run(self, form: DeltaRule, jit: Jit = jax.jit) -> Outcome:
        state = jit(form.from_frame)(State(*map(bits_of, self.state)))
        out, state = jit(form.advance)(DeltaInputs._make(self.inputs), self.weights, state, self.batch)
        frame = jit(form.to_frame)(state)
        numbers = (np.asarray(new).view(old.dtype) for new, old in zip(frame, self.state, strict=True))
        return self._outcome(np.asarray(out), State(*numbers))

    def plain(self) -> Outcome:
        layout, batch = self.layout, self.batch
        qkv, b, a = (array[: batch.cu_q_lens[-1]].astype(float) for array in self.inputs)
        convolution, a_log, dt_bias = (weight.astype(float) for weight in self.weights)
        beta, decay = 1 / (1 + np.exp(-b)), np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias))
        out = np.zeros((len(qkv), layout.value_heads, layout.value_dim))
        state, edge = State(*(array.copy() for array in self.state)), 2 * layout.key_heads * layout.key_dim
        for span, rows in enumerate(rows_of(batch)):
            slot, spare = batch.slots[span], batch.spare_slots[span]
            resumes = batch.positions[rows.start] > 0
            taps, matrices = (np.where(resumes, array[slot].astype(float), 0) for array in state)
            for row in range(rows.start, rows.stop):
                window = np.vstack([taps, qkv[row]])
                taps, mixed = window[1:], silu((window * convolution).sum(0))
                pairs = mixed[:edge].reshape(2, layout.key_heads, 1, -1)
                pairs = pairs / np.sqrt((pairs**2).sum(-1, keepdims=True) + 1e-6)
                query, key = np.repeat(pairs, layout.value_heads // layout.key_heads, axis=1)
                matrices *= decay[row, :, None, None]
                error = mixed[edge:].reshape(layout.value_heads, 1, -1) - key @ matrices
                matrices += key.swapaxes(1, 2) * (beta[row, :, None, None] * error)
                out[row] = (query @ matrices)[:, 0] / np.sqrt(layout.key_dim)
                if row + 1 == rows.start + batch.cuts[span]:
                    state.taps[spare], state.matrices[spare] = taps, matrices
            state.taps[slot], state.matrices[slot] = taps, matrices
        return self._outcome(out, state)

    def _outcome(self, out: NDArray[Any], state: State[NDArray[Any]]) -> Outcome:
        used = [*self.batch.slots[: self.batch.spans], *self.batch.spare_slots[self.batch.cuts > 0]]
        matrices = state.matrices[used].reshape(len(used), self.layout.value_heads, -1)
        return Outcome(
            {"output": out[: self.batch.cu_q_lens[-1]], "state": matrices},
            {"taps": bits_of(state.taps), "idle slots": bits_of(np.delete(state.matrices, used, axis=0))},
        )


def delta_trial(layout: StateLayout, dtype: str, spans: Spans, padding: int) -> DeltaTrial:
    """`dtype` is that of the activations. The longest spans are cut."""
    cut = [span for span, (_, length) in enumerate(spans) if length > _CUT_FROM_TOKENS]
    random, count = np.random.default_rng(0), len(spans) + len(cut) + _IDLE_SLOTS
    slots, spares, _ = (
        part.tolist() for part in np.split(random.permutation(count), [len(spans), -_IDLE_SLOTS])
    )
    batch = make_batch(spans, padding, np.zeros((len(spans) + padding, 1)), slots + [count] * padding)
    batch.cuts[cut], batch.spare_slots[cut] = [random.integers(1, spans[span][1]) for span in cut], spares

    def normal(dtype: str, *shape: int) -> NDArray[Any]:
        return random.standard_normal(shape, np.float32).astype(dtype)

    widths = layout.channels, layout.value_heads, layout.value_heads
    inputs = tuple(normal(dtype, batch.positions.size, width) for width in widths)
    weights = DeltaWeights(
        convolution=normal(dtype, layout.taps + 1, layout.channels),
        a_log=np.linspace(-6, 3, layout.value_heads, dtype=np.float32),
        dt_bias=normal("float32", layout.value_heads),
    )
    state = State(
        normal(layout.taps_dtype, count, layout.taps, layout.channels),
        normal(layout.dtype, count, layout.value_heads, layout.key_dim, layout.value_dim),
    )
    for array in state:
        array[[slot for slot, (start, _) in zip(slots, spans, strict=True) if start == 0]] = np.nan
    for array in inputs:
        array[batch.cu_q_lens[-1] :] = np.nan
    return DeltaTrial(layout, batch, inputs, weights, state)
