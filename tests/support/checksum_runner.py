"""A runner with no model. Its next token is a checksum of what the planned pages really hold.

So a wrong page, a stale slot or a token computed twice changes the output, and `continuation`
says what the output must be without any cache.
"""

import zlib

import numpy as np

from ekiden.core.layout import CacheLayout
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.step import Limits, StepResult
from ekiden.cost.model import Costs, Link, Links, StepCosts

VOCAB_SIZE = 200
POISON = VOCAB_SIZE - 1  # a prompt that starts with it has logits that are not finite
_LINK = Link(0, 0)  # so that pulling always beats recomputing, however quick the steps prove
COSTS = Costs(StepCosts(0.01, 0, 1e-3, 1e-3, 1e-6, 1e-7, 1), Links(_LINK, _LINK, _LINK))


def next_token(context, seed):
    return zlib.crc32(np.asarray(context, np.int32).tobytes(), seed & 0xFFFFFFFF) % (VOCAB_SIZE - 1)


def continuation(prompt, max_tokens, seed=0, stop_tokens=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_tokens:
        tokens.append(next_token(tokens, seed))
        if tokens[-1] in stop_tokens:
            break
    return tokens[len(prompt) :]


def checksum_info(pages=64, host_pages=0, page_size=4, weights="checksum", **limits):
    layout = CacheLayout(layers=1, kv_heads=1, head_dim=1, page_size=page_size, dtype="int32")
    limits = {"max_context": pages * page_size, "max_sequences": 6, "max_step_tokens": 16} | limits
    return RunnerInfo(ModelIdentity(weights, VOCAB_SIZE, layout), Limits(**limits), pages, host_pages)


class ChecksumRunner:
    compilations = 0

    def __init__(self, info, shapes):
        self.info = info
        self.computed_tokens = 0
        self._shapes = list(shapes)
        self._page_size = info.identity.layout.page_size
        self.pool = np.full(info.identity.layout.frame_shape(info.pages), -7, np.int32)
        self._keys = self.pool[:, 0, 0, 0, :, 0]
        self._values = self.pool[:, 0, 0, 1, :, 0]
        self._last = {}

    def submit(self, plan):
        lengths = [span.length for span in plan.spans]
        assert any(sum(lengths) <= tokens and len(lengths) <= rows for tokens, rows in self._shapes)
        assert min(lengths) >= 1
        assert sorted(lengths, key=lambda length: length > 1) == lengths
        assert len({span.slot for span in plan.spans}) == len(lengths)
        assert plan.steps == 1 or all(span.length == 1 and span.sampling for span in plan.spans)
        result = StepResult([self._run(span, plan.steps) for span in plan.spans])
        return lambda: result

    def read_pages(self, pages):
        assert len(pages) in self.info.identity.layout.frame_sizes
        return self.pool[list(pages)]

    def write_pages(self, pages, frame):
        assert len(pages) in self.info.identity.layout.frame_sizes
        self.pool[list(pages)] = np.asarray(frame)
        return lambda: None

    def _run(self, span, steps):
        assert 0 <= span.slot < self.info.limits.max_sequences
        tokens = [self._last[span.slot]] if span.tokens is None else span.tokens
        assert len(tokens) == span.length
        position, sampled = span.start, []
        for _ in range(steps):
            for token in tokens:
                place = span.pages[position // self._page_size], position % self._page_size
                self._keys[place], self._values[place] = token, position
                position += 1
                self.computed_tokens += 1
            if span.sampling:
                pages = list(span.pages)
                assert self._values[pages].ravel()[:position].tolist() == list(range(position))
                context = self._keys[pages].ravel()[:position]
                tokens = [-1 if context[0] == POISON else next_token(context, span.sampling.seed)]
                self._last[span.slot] = tokens[0]
                sampled += tokens
        return sampled
