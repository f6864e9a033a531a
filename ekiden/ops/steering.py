"""What a request does to the logits before a draw: bias, then penalties, then its grammar's mask."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ekiden.core.request import MAX_BIASED_TOKENS, MAX_STOP_TOKENS

_BIAS_CHUNK = 64
BIAS_ENTRIES = -(-(MAX_BIASED_TOKENS + MAX_STOP_TOKENS) // _BIAS_CHUNK) * _BIAS_CHUNK
_MAX_COUNT = np.iinfo(np.uint16).max
# A ban is kept finite, so that a mask which leaves only banned tokens overrules it.
_MAX_LOGIT = 1e38


class Steering(NamedTuple):
    """What each of S rows asks for. A row that asks for nothing keeps its logits, bit for bit."""

    presence_penalty: jax.Array
    frequency_penalty: jax.Array
    repetition_penalty: jax.Array
    biases: jax.Array  # how many entries are in use
    constrained: jax.Array
    logprobs: jax.Array


def steer(
    logits: jax.Array, steering: Steering, counts: jax.Array, biases: jax.Array, masks: jax.Array
) -> jax.Array:
    """Each array has S rows.

    counts: [vocab] uint16, 0 for a token not yet seen, or else 1 + how often it was generated
    biases: [2, BIAS_ENTRIES] int32, tokens and then the bits of what is added to them
    masks:  [vocab / 32] int32
    """
    logits = _penalise(_add_biases(logits, biases, steering.biases), counts, steering)

    def masked() -> jax.Array:
        bits = (masks[:, :, None] >> jnp.arange(32)[None, None]) & 1
        forbidden = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 0
        return jnp.where(forbidden & (steering.constrained[:, None] > 0), -jnp.inf, logits)

    steered: jax.Array = lax.cond(steering.constrained.any(), masked, lambda: logits)
    return steered


def count_history(tokens: NDArray[np.int32], prompt_length: int, vocab_size: int) -> NDArray[np.uint16]:
    """A slot's row of `counts`."""
    counts = np.bincount(tokens[prompt_length:], minlength=vocab_size)
    counts[tokens] += 1  # once, however often a token is listed
    return np.minimum(counts, _MAX_COUNT).astype(np.uint16)


def count_drawn(counts: jax.Array, slots: jax.Array, tokens: jax.Array) -> jax.Array:
    """Slots past the last are passed over."""
    at = counts.at[slots, tokens]
    return at.set(at.get(mode="clip").clip(1, _MAX_COUNT - 1) + 1, mode="drop")


def _add_biases(logits: jax.Array, biases: jax.Array, entries: jax.Array) -> jax.Array:
    """In chunks, since a scatter is slow and most requests have few entries or none."""
    rows = jnp.arange(len(logits))[:, None]

    def add_chunk(chunk: jax.Array, logits: jax.Array) -> jax.Array:
        first = chunk * _BIAS_CHUNK
        tokens, bits = lax.dynamic_slice_in_dim(biases, first, _BIAS_CHUNK, 2).swapaxes(0, 1)
        used = first + jnp.arange(_BIAS_CHUNK)[None] < entries[:, None]
        return logits.at[rows, tokens].add(jnp.where(used, lax.bitcast_convert_type(bits, jnp.float32), 0))

    biased: jax.Array = lax.fori_loop(0, -(-entries.max() // _BIAS_CHUNK), add_chunk, logits)
    return biased


def _penalise(logits: jax.Array, counts: jax.Array, steering: Steering) -> jax.Array:
    repetition = jnp.where(counts > 0, steering.repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    generated = jnp.maximum(counts.astype(jnp.float32) - 1, 0)
    logits -= steering.frequency_penalty[:, None] * generated
    logits -= jnp.where(generated > 0, steering.presence_penalty[:, None], 0)
    return logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
