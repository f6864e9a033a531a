"""A runner with no model. Its next token is a checksum of what the planned pages really hold.

So a wrong page, a stale slot or a token computed twice changes the output, and `continuation`
says what the output must be without any cache. A recurrent one also folds each token into its slot's
state, which must then be that of the pages.
"""

import math
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np

from ekiden.core.layout import CacheLayout, StateLayout
from ekiden.core.request import Logprobs
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.step import MAX_MIDWAYS, NONE_ALLOWED, NOT_FINITE, Limits, StepResult, smallest_shape
from ekiden.cost.model import Costs, Link, Links, StepCosts

VOCAB_SIZE = 200
POISON = VOCAB_SIZE - 1  # a prompt that starts with it has logits that are not finite
_LINK = Link(0, 0)  # so that pulling always beats recomputing, however quick the steps prove
COSTS = Costs(StepCosts(0.01, 0, 1e-3, 1e-3, 1e-6, 1e-7, 1), Links(_LINK, _LINK, _LINK))
COPYING = 3  # with this seed a reply mostly repeats itself, so lookup guesses well
_RUBBISH = 0xBAD


def checksum(context, start=0):
    return zlib.crc32(np.asarray(context, np.int32).tobytes(), start & 0xFFFFFFFF)


def next_token(context, seed, banned=(), allowed=None):
    """A ban gives way to a mask that leaves nothing else."""
    allowed = range(VOCAB_SIZE - 1) if allowed is None else allowed
    choices = [token for token in allowed if token not in banned] or allowed if banned else allowed
    if seed == COPYING and len(context) % 9 and len(context) > 5 and context[-5] in choices:
        return context[-5]
    return choices[checksum(context, seed) % len(choices)] if len(choices) else NONE_ALLOWED


def continuation(prompt, max_tokens, seed=0, stop_tokens=(), min_tokens=0):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_tokens:
        tokens.append(next_token(tokens, seed, stop_tokens if len(tokens) < len(prompt) + min_tokens else ()))
        if tokens[-1] in stop_tokens:
            break
    return tokens[len(prompt) :]


def checksum_info(
    pages=64, host_pages=0, page_size=4, weights="checksum", snapshot_pages=0, ranks=1, **limits
):
    """`pages` are of each rank."""
    state = StateLayout(snapshot_pages, 1, 1, 2, page_size, 0, "int32", "int32") if snapshot_pages else None
    layout = CacheLayout(layers=1, kv_heads=1, head_dim=1, page_size=page_size, dtype="int32", state=state)
    limits = {"max_context": pages * page_size, "max_sequences": 6, "max_step_tokens": 16} | limits
    identity = ModelIdentity(weights, VOCAB_SIZE, layout)
    return RunnerInfo(identity, Limits(**limits, ranks=ranks), ranks * pages, host_pages)


class ChecksumRunner:
    compilations = 0

    def __init__(self, info, shapes):
        self.info = info
        self.computed_tokens = self.right_guesses = self.wrong_guesses = 0
        self._shapes = sorted(shapes)
        self._layout = layout = info.identity.layout
        self.pool = np.full(layout.frame_shape(info.pages), _RUBBISH, layout.frame_dtype)
        self._keys = self.pool[:, 0, 0, 0, :, 0]
        self._values = self.pool[:, 0, 0, 1, :, 0]
        self._last, self._states, self._midways, self._histories = {}, {}, {}, {}
        self._draws = []  # that wait for their masks

    def submit(self, plan):
        lengths = [span.length for span in plan.spans]
        smallest_shape(self._shapes, self.info.limits, plan.spans)
        assert not self._draws
        assert min(lengths) >= 1
        assert sorted(lengths, key=lambda length: length > 1) == lengths
        assert len({span.slot for span in plan.spans}) == len(lengths)
        assert plan.steps == 1 or all(s.length == 1 and s.sampling and not s.constrained for s in plan.spans)
        midways = [span for span in plan.spans if span.midway]
        assert all(span.start < span.midway.length < span.start + span.length for span in midways)
        assert (
            max(Counter(s.slot // self.info.limits.rank_sequences for s in midways).values(), default=0)
            <= MAX_MIDWAYS
        )
        if any(span.guesses for span in plan.spans):
            assert all(s.length == 1 + s.guesses and s.sampling and not s.save for s in plan.spans)
        saved = [page for span in plan.spans for page in span.save] + [
            p for s in midways for p in s.midway.pages
        ]
        assert len(set(saved)) == len(saved)

        for span in plan.spans:
            self._begin(span)
        result = StepResult(
            [[] for _ in plan.spans], guesses=[[] for _ in plan.spans] * bool(plan.head_guesses)
        )
        self._head_guesses = plan.head_guesses
        for row, span in enumerate(plan.spans):
            if span.sampling and span.sampling.top_logprobs is not None:
                result.logprobs[row] = []
            for step in range(plan.steps):
                context = self._compute(replace(span, start=span.start + step, tokens=None) if step else span)
                draw = span, context, result, row
                if span.constrained:
                    self._draws.append(draw)
                elif span.sampling:
                    self._draw(*draw)
        for span in plan.spans:
            for piece, page in enumerate(span.save):
                self.pool[page] = self._states[span.slot] ^ piece
            for piece, page in enumerate(span.midway.pages if span.midway else ()):
                self.pool[page] = self._midways[span.slot] ^ piece
        return lambda: result

    def constrain(self, masks):
        draws, self._draws = self._draws, []
        assert masks.keys() == {span.slot for span, *_ in draws}
        for draw in draws:
            bits = np.unpackbits(np.frombuffer(masks[draw[0].slot], np.uint8), bitorder="little")
            rows = bits.reshape(1 + draw[0].guesses, -1)[:, :VOCAB_SIZE]
            self._draw(*draw, allowed=[np.flatnonzero(row).tolist() for row in rows])

    def read_pages(self, pages):
        assert len(pages) in self._layout.frame_sizes
        return self.pool[list(pages)]

    def write_pages(self, pages, frame):
        assert len(pages) in self._layout.frame_sizes
        self.pool[list(pages)] = np.asarray(frame)
        return lambda: None

    def _begin(self, span):
        limits = self.info.limits
        assert 0 <= span.slot < limits.max_sequences
        ranks = {page // self.info.rank_pages for page in [*span.pages, *span.restore, *span.save]}
        assert ranks == {span.slot // limits.rank_sequences}
        assert {len(span.restore), len(span.save)} <= {0, self._layout.snapshot_pages}
        if span.restore:
            [self._states[span.slot]] = {
                int(self.pool[page].max()) ^ at for at, page in enumerate(span.restore)
            }
        if span.start == 0:
            self._states[span.slot] = 0
        assert span.sampling or span.next_token >= 0
        if span.history:
            self._histories[span.slot] = list(span.history.tokens), span.history.prompt_length

    def _compute(self, span):
        """Gives all the sequence's tokens, as the pages have them."""
        tokens = [self._last[span.slot]] if span.tokens is None else span.tokens
        assert len(tokens) == span.length
        for position, token in enumerate(tokens, span.start):
            page, offset = divmod(position, self._layout.page_size)
            self._keys[span.pages[page], offset], self._values[span.pages[page], offset] = (
                token % 2**31,
                position,
            )
        self.computed_tokens += span.length
        pages, end = list(span.pages), span.start + span.length
        assert self._values[pages].ravel()[:end].tolist() == list(range(end))
        context = self._keys[pages].ravel()[:end].tolist()
        if span.midway:
            self._midways[span.slot] = checksum(
                context[span.start : span.midway.length], self._states[span.slot]
            )
        if self._layout.state:
            self._states[span.slot] = checksum(context[span.start :], self._states[span.slot])
            assert self._states[span.slot] == checksum(context)
        return context

    def _draw(self, span, context, result, row, allowed=None):
        banned = {token for token, bias in span.sampling.logit_bias if bias == -math.inf}
        length = len(context) - span.guesses
        context, guesses, seed = context[:length], context[length:], span.sampling.seed
        for at, guess in enumerate([*guesses, None]):
            token = (
                NOT_FINITE
                if context[0] == POISON
                else next_token(context, seed, banned, allowed and allowed[at])
            )
            if span.sampling.penalises:
                counted, _ = self._histories[span.slot]
                assert counted == context
                counted.append(token % 2**31)
            result.tokens[row].append(token)
            result.logprobs.get(row, []).append(Logprobs(-len(context), [token], [-len(context)]))
            if token != guess:
                break
            context.append(token)
        self.right_guesses += at
        self.wrong_guesses += span.guesses - at
        self._last[span.slot], self._states[span.slot] = token, checksum(context)
        if self._head_guesses:  # a head that is wrong at every fourth position
            assert span.start + span.length + self._head_guesses <= len(span.pages) * self._layout.page_size
            truth = continuation([*context, token], self._head_guesses, seed)
            result.guesses[row] += [one * bool(at % 4) for at, one in enumerate(truth, len(context))]
