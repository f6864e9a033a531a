"""A trial of attention, in a pool that holds NaN or random bits wherever no span has written."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ekiden.core.layout import CacheLayout
from ekiden.ops.attention import Attention
from ekiden.ops.batch import Batch
from ekiden.ops.checks.trial import Jit, Outcome, Spans, bits_of, make_batch, rows_of


@dataclass(frozen=True, slots=True)
class AttentionTrial:
    batch: Batch
    queries: NDArray[Any]
    keys: NDArray[Any]
    values: NDArray[Any]
    pages: NDArray[Any]  # the whole pool in a frame's shape, as numbers

    def run(self, form: Attention[Any], jit: Jit = jax.jit) -> Outcome:
        def step(batch: Batch, pool: jax.Array, *heads: jax.Array) -> tuple[jax.Array, jax.Array]:
            queries, keys, values = heads
            return form.attend(queries, keys, values, pool, form.prepare(batch))

        # In one program, XLA would cancel the two changes of layout.
        pool = jit(form.from_frame)(bits_of(self.pages))
        out, pool = jit(step)(self.batch, pool, self.queries, self.keys, self.values)
        return self._outcome(np.asarray(out), np.asarray(jit(form.to_frame)(pool)))

    def plain(self) -> Outcome:
        pages, out = self.pages.copy(), np.zeros(self.queries.shape)
        _, kv_heads, _, page_size, head_dim = pages.shape
        for table, end, rows in zip(
            self.batch.page_table, self.batch.kv_lens, rows_of(self.batch), strict=False
        ):
            new = np.stack([self.keys[rows], self.values[rows]], axis=2)
            columns, offsets = np.divmod(np.arange(end), page_size)
            pages[table[columns[-len(new) :]], :, :, offsets[-len(new) :]] = new
            keys, values = (
                pages[table[columns], :, :, offsets].astype(float).transpose(2, 1, 0, 3)[:, :, None]
            )
            queries = self.queries[rows].astype(float).reshape(len(new), kv_heads, -1, head_dim)
            scores = np.moveaxis(queries, 0, 2) @ keys.swapaxes(2, 3) / np.sqrt(head_dim)
            weights = np.exp(scores) * np.tri(len(new), end, end - len(new))
            sums = weights / weights.sum(-1, keepdims=True) @ values
            out[rows] = np.moveaxis(sums, 2, 0).reshape(len(new), -1, head_dim)
        return self._outcome(out, bits_of(pages))

    def _outcome(self, out: NDArray[Any], frame: NDArray[Any]) -> Outcome:
        return Outcome({"output": out[: self.batch.cu_q_lens[-1]]}, {"pages": frame})


def attention_trial(
    layout: CacheLayout, heads: int, dtype: str, spans: Spans, padding: int
) -> AttentionTrial:
    """`dtype` is that of the activations."""
    random = np.random.default_rng(0)
    used = [layout.pages_for(start + length) for start, length in spans]
    free = random.permutation(sum(used) + 2).tolist()
    pages = np.full((len(free), layout.kv_heads, 2, layout.page_size, layout.head_dim), np.nan, layout.dtype)
    table = np.zeros((len(spans) + padding, max(used)), int)
    for row, (start, _), count in zip(table, spans, used, strict=False):
        row[:count] = [free.pop() for _ in range(count)]
        columns, offsets = np.divmod(np.arange(start), layout.page_size)
        pages[row[columns], :, :, offsets] = random.normal(size=(start, layout.kv_heads, 2, layout.head_dim))
    snapshot = bits_of(pages)[free.pop()]
    snapshot.flat = np.frombuffer(random.bytes(snapshot.nbytes), snapshot.dtype)

    batch = make_batch(spans, padding, table, [0] * len(table))
    # New keys and values are already rounded, so no form's way of rounding them matters.
    queries, keys, values = (
        random.normal(size=(batch.positions.size, count, layout.head_dim)).astype(rounding).astype(dtype)
        for count, rounding in ((heads, dtype), *[(layout.kv_heads, layout.dtype)] * 2)
    )
    return AttentionTrial(batch, queries, keys, values, pages)
