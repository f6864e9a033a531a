"""The int32 arrays that go into a draw and come out of it, as the host and the device see them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ekiden.core.request import MAX_TOP_LOGPROBS, Logprobs, Sampling
from ekiden.ops.guesses import Guesses
from ekiden.ops.sampling import Draws
from ekiden.ops.steering import BIAS_ENTRIES, Steering
from ekiden.runner.packing import Ints, check_ids

_FLOATS = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"
_INTS = "slot", "top_k", "biases", "logprobs", "position", "constrained", "depth", "guess"
ROW = np.dtype([*((name, "f4") for name in _FLOATS), *((name, "i4") for name in _INTS), ("seed", "<u8")])
ROW_WORDS = ROW.itemsize // 4
_HUGE = 1e30  # this and its inverse fit a float32


def pack_row(slot: int, sampling: Sampling, vocab_size: int) -> tuple[Any, ...]:
    """A `ROW`, with the fields that change from step to step still to be set."""
    if not 0 <= (sampling.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
        raise ValueError(f"top_logprobs is not between 0 and {MAX_TOP_LOGPROBS}.")
    random = sampling.temperature > 0  # a greedy row must not make the others wait for its filters
    return (
        min(sampling.temperature, _HUGE),
        sampling.top_p if random else 1,
        min(sampling.min_p, 1),
        sampling.presence_penalty,
        sampling.frequency_penalty,
        min(max(sampling.repetition_penalty, 1 / _HUGE), _HUGE),
        slot,
        min(sampling.top_k, vocab_size) if random else 0,
        len(sampling.logit_bias),
        sampling.top_logprobs is not None,
        0,
        False,
        0,
        0,
        sampling.seed,
    )


def unpack_rows(words: jax.Array) -> tuple[jax.Array, Draws, Steering, Guesses]:
    """Each row's slot, and what it asks for. A row that draws nothing has a slot past the last."""
    floats = lax.bitcast_convert_type(words[:, : len(_FLOATS)], jnp.float32)
    fields = dict(zip(_FLOATS + _INTS, [*floats.T, *words[:, len(_FLOATS) : -2].T], strict=True))
    fields["seed"] = lax.bitcast_convert_type(words[:, -2:], jnp.uint32)
    return (
        fields["slot"],
        Draws(*(fields[name] for name in Draws._fields)),
        Steering(*(fields[name] for name in Steering._fields)),
        Guesses(fields["depth"], fields["guess"]),
    )


def pack_biases(sampling: Sampling, vocab_size: int) -> Ints:
    """A row of the biases that `steer` takes."""
    tokens, values = zip(*sampling.logit_bias, strict=True)
    if len(tokens) > BIAS_ENTRIES:
        raise ValueError(f"A logit bias has up to {BIAS_ENTRIES} tokens.")
    check_ids("logit bias's token", tokens, range(vocab_size))
    row = np.zeros((2, BIAS_ENTRIES), np.int32)
    row[0, : len(tokens)] = tokens
    row[1, : len(tokens)].view(np.float32)[:] = np.minimum(values, _HUGE)
    return row


def pack_logprobs(top_tokens: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.concatenate([top_tokens, lax.bitcast_convert_type(values, jnp.int32)], axis=1)


def unpack_logprobs(words: Ints, wanted: int) -> Logprobs:
    k = len(words) // 2
    chosen, *top = words[k:].view(np.float32)[: 1 + wanted].tolist()
    return Logprobs(chosen, words[: len(top)].tolist(), top)
