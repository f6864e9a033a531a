"""Contexts and chunks long enough to take several tiles and several turns, against dense attention."""

import jax
import numpy as np
import pytest

from ekiden.core.layout import CacheLayout
from ekiden.ops.batch import Batch
from ekiden.ops.xla_attention import XlaAttention

TOKENS, SPANS, KV_HEADS, GROUP, HEAD_DIM, CONTEXT = 400, 6, 2, 3, 8, 1500


def dense(queries, keys, values):
    keys, values = (np.repeat(array, GROUP, axis=1) for array in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(HEAD_DIM)
    weights = np.exp(scores) * np.tri(len(queries), len(keys), len(keys) - len(queries))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize("page_size", [5, 16, 256])
def test_a_ragged_batch_matches_dense_attention(page_size):
    random = np.random.default_rng(page_size)
    layout = CacheLayout(1, KV_HEADS, HEAD_DIM, page_size, "float32")
    attention = XlaAttention(layout)
    lengths, kv_lens = [1, 1, 1, 259, 130, 0], [CONTEXT, 1, 513, 700, 130, 0]
    table = random.permutation(SPANS * layout.pages_for(CONTEXT)).reshape(SPANS, -1)
    frame = np.full((table.size, KV_HEADS, 2, page_size, HEAD_DIM), np.nan, np.float32)
    queries = random.normal(size=(TOKENS, KV_HEADS * GROUP, HEAD_DIM))
    new, positions = np.full((TOKENS, KV_HEADS, 2, HEAD_DIM), np.nan), np.zeros(TOKENS, int)
    edges, expected = np.cumsum([0, *lengths]), []
    for span in range(SPANS - 1):
        rows, old = slice(*edges[span : span + 2]), np.arange(kv_lens[span] - lengths[span])
        context = random.normal(size=(kv_lens[span], KV_HEADS, 2, HEAD_DIM))
        frame[table[span, old // page_size], :, :, old % page_size] = context[old]
        new[rows], positions[rows] = context[len(old) :], range(len(old), kv_lens[span])
        expected.append(dense(queries[rows], context[:, :, 0], context[:, :, 1]))

    @jax.jit
    def attend(queries, new, frame, batch):
        pool, plan = attention.from_frame(frame), attention.prepare(batch)
        return attention.attend(queries, new[:, :, 0], new[:, :, 1], pool, plan)[0]

    out = attend(queries, new, frame, Batch(positions, np.array(kv_lens), edges, table, 3, SPANS - 1))
    np.testing.assert_allclose(np.asarray(out)[: edges[-1]], np.concatenate(expected), atol=1e-5)
