"""Before a worker is ready, its attention kernel must agree with the XLA form on its own chip."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.ops.attention import Attention
from ekiden.ops.batch import Batch
from ekiden.ops.xla_attention import XlaAttention

# Of the size of a head's output. A softmax in bfloat16 stays well inside; a wrong page is near 1.
_TOLERANCE = 0.1
_WAY_OUT = "Set `kernels: xla` to serve without it."


@dataclass(frozen=True, slots=True)
class Trial:
    """One step of one layer, on random numbers. All that no span has written is NaN."""

    batch: Batch
    queries: NDArray[Any]
    keys: NDArray[Any]
    values: NDArray[Any]
    pages: NDArray[Any]  # the whole pool, as a frame

    def run(self, attention: Attention[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The real tokens' output, and the pool afterwards as a frame."""

        @jax.jit
        def step(batch: Batch, pages: jax.Array, *heads: jax.Array) -> tuple[jax.Array, jax.Array]:
            queries, keys, values = heads
            plan = attention.prepare(batch)
            out, pool = attention.attend(queries, keys, values, attention.from_frame(pages), plan)
            return out, jax.lax.bitcast_convert_type(attention.to_frame(pool), pages.dtype)

        out, pages = step(self.batch, self.pages, self.queries, self.keys, self.values)
        return np.asarray(out, np.float32)[: self.batch.cu_q_lens[-1]], np.asarray(pages, np.float32)


def make_trial(layout: CacheLayout, heads: int, spans: Sequence[tuple[int, int]], padding: int) -> Trial:
    """`spans` are (cached tokens, new tokens). `padding` tokens and spans follow them."""
    random = np.random.default_rng(0)
    starts, lengths = np.array([*spans, *[(0, 0)] * padding]).T
    used = [layout.pages_for(end) for end in starts + lengths]
    free = random.permutation(sum(used) + 2).tolist()
    pages = np.full((len(free), layout.kv_heads, 2, layout.page_size, layout.head_dim), np.nan, layout.dtype)
    table = np.zeros((len(starts), max(used)), int)
    for row, start, count in zip(table, starts, used, strict=True):
        row[:count] = [free.pop() for _ in range(count)]
        columns, offsets = np.divmod(np.arange(start), layout.page_size)
        pages[row[columns], :, :, offsets] = random.normal(size=(start, layout.kv_heads, 2, layout.head_dim))

    positions = [at for start, length in spans for at in range(start, start + length)] + [0] * padding
    decodes = next((index for index, (_, length) in enumerate(spans) if length > 1), len(spans))
    fields = positions, starts + lengths, np.cumsum([0, *lengths]), table, decodes, len(spans)
    queries, keys, values = (
        random.normal(size=(len(positions), count, layout.head_dim)).astype(layout.dtype)
        for count in (heads, layout.kv_heads, layout.kv_heads)
    )
    return Trial(Batch(*(np.asarray(field, np.int32) for field in fields)), queries, keys, values, pages)


def check_kernel(attention: Attention[Any], heads: int, device: jax.Device) -> None:
    """`heads` counts one device's query heads."""
    if isinstance(attention, XlaAttention):
        return
    page = attention.layout.page_size
    decodes = [(0, 1), (page - 1, 1), (page, 1), (4 * page + 9, 1)]
    trial = make_trial(attention.layout, heads, [*decodes, (0, 151), (3 * page - 5, 97), (7, 2)], padding=2)
    with jax.default_device(device):
        wanted, wanted_pages = trial.run(XlaAttention(attention.layout))
        try:
            out, pages = trial.run(attention)
        except Exception as error:
            raise EkidenError(
                f"The attention kernel fails on {device.device_kind}: {error}\n{_WAY_OUT}"
            ) from error
    errors = np.linalg.norm(out - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    if not errors.max() <= _TOLERANCE:  # also if it is NaN
        difference = f"its output is off by {errors.max():.0%}"
    elif not np.array_equal(np.nan_to_num(pages), np.nan_to_num(wanted_pages)):
        difference = "it writes other keys and values to the cache"
    else:
        return
    raise EkidenError(
        f"The attention kernel disagrees with the XLA form on {device.device_kind}: {difference}. {_WAY_OUT}"
    )
