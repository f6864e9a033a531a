"""The short causal convolution before the delta rule, over a ragged batch, in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax

from ekiden.ops.batch import Batch
from ekiden.ops.bits import load, store
from ekiden.ops.xla_decode import pick


def convolve(
    x: jax.Array, kernel: jax.Array, taps: jax.Array, dtype: str, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The output in float32, and `taps` after the spans.

    x is [T, channels] and `kernel` [reach + 1, channels].
    `taps` is [slots, reach, channels], and holds the bits of `dtype`.
    """
    _, reach, channels = taps.shape
    starts, lengths = batch.cu_q_lens[:-1], jnp.diff(batch.cu_q_lens)
    earlier = jnp.where((batch.kv_lens > lengths)[:, None, None], load(pick(taps, batch.slots), dtype), 0)
    earlier = lax.optimization_barrier(earlier.reshape(-1, channels))

    def inputs_at(spans: jax.Array, offsets: jax.Array) -> jax.Array:
        """Offsets count from a span's start, and negative ones reach into its taps."""
        places = pick(starts, spans) + offsets, (spans + 1) * reach + jnp.minimum(offsets, -1), offsets >= 0
        rows, tap_rows, new = lax.optimization_barrier(places)
        return jnp.where(new[:, None], pick(x, rows).astype(jnp.float32), pick(earlier, tap_rows))

    owners = batch.owners()
    offsets = jnp.arange(len(x)) - pick(starts, owners)
    terms = [inputs_at(owners, offsets - age) * row[None] for age, row in enumerate(kernel[::-1])]

    spans, ranks = jnp.divmod(jnp.arange(len(earlier)), reach)
    last = store(inputs_at(spans, pick(lengths, spans) - reach + ranks), dtype).reshape(-1, reach, channels)
    taps = taps.at[batch.slots].set(lax.optimization_barrier(last), mode="drop", wrap_negative_indices=False)
    return sum(terms[1:], terms[0]), taps
