"""A request's state inside one worker."""

import collections.abc
import math
from dataclasses import replace
from functools import cached_property

from ekiden.cache.table import PageTable
from ekiden.core.messages import Source, Start
from ekiden.core.request import Pace, Sampling
from ekiden.core.step import NONE_ALLOWED, NOT_FINITE, History, Span
from ekiden.scheduler.guessers import Head, Lookup

TokenIds = collections.abc.Sequence[int]


class Sequence:
    """There is no prefill or decode phase, only a gap between what is computed and what is known.

        0 ─────────── computed ─────────── len(tokens) ─────────── length
          KV in pages, or on its way there                 sampled on the device, not yet read

    A step closes some of the gap, and samples one more token if it closes all of it.
    """

    def __init__(self, start: Start, page_size: int, now: float) -> None:
        request = start.request
        self.id = request.id
        self.request = request
        self.tokens = request.tokens[:]
        self.table = PageTable(self.tokens, request.hash_seed, request.page_hashes, page_size)
        self.length = len(self.tokens)
        self.computed = 0
        self.prompt_length = self.length - request.pace.generated
        self.slot = -1  # while it waits for admission
        self.rank = 0
        self.admissions = 0
        self.state_limit: int | None = None  # the last position whose recurrent state it expects to get
        self.strandings = 0  # how often it has not got that
        self.counted = False  # whether its slot has the counts for its penalties
        self.compiling = False  # its grammar
        self.dead_end = ""  # why its grammar has no way on, if its matcher can say
        self.cached_tokens = 0
        self.expected_tokens = start.expected_tokens
        self.sources: list[Source] = [start.source] if start.source else []
        self.pulling = False
        self.held = start.held
        self.handed = False
        self.parks = start.hand_off
        self.owes_ready = start.held or start.hand_off
        self.end_length = self.length + 1 if start.hand_off else request.max_length
        self.endings = request.stop_tokens | {NOT_FINITE, NONE_ALLOWED}
        self.lookup, self.head = Lookup(self.tokens), Head()
        self.set_pace(request.pace, now)

    def set_pace(self, pace: Pace, now: float) -> None:
        self.arrived_s = now
        self.due_s = now + pace.due_s  # for the token after `length`
        self.tpot_s = pace.tpot_s
        self.streaming = pace.generated > 0
        self.short_reply = pace.short_reply
        self.short_length = self.length - pace.generated + pace.short_reply
        self.batch = self.table.dawdles = pace.batch
        self.overdue_s: float | None = None  # once its gap cannot be closed by `due_s`: when it gets a turn

    def advance(self, length: int, steps: int, ends_s: float, guesses: TokenIds) -> Span:
        """Count a span as done, and its guesses as wrong. Its plan is expected to end at `ends_s`."""
        start, request = self.computed, self.request
        end = start + length
        tokens = None if self.length > len(self.tokens) else self.tokens[start:end]
        self.computed = end + steps - 1
        span = Span(self.slot, start, length, tokens, self.table.pages, None)
        if end < self.length:
            span.next_token = self.tokens[end]
            return span

        span.sampling = request.sampling if self.length >= request.min_length else self._without_stops
        if request.grammar:
            span.constrained = True
        if guesses and tokens:
            span.length, span.tokens, span.guesses = 1 + len(guesses), [*tokens, *guesses], len(guesses)
        if not self.counted:
            self.counted = True
            if request.sampling.penalises:
                span.history = History(self.tokens[:], self.prompt_length)
        self.length += steps
        if self.streaming:
            self.due_s += steps * self.tpot_s
        else:
            self.streaming, self.due_s = True, ends_s + self.tpot_s
        self.overdue_s = None
        return span

    def leap(self, right_guesses: int) -> None:
        if right_guesses:
            self.length += right_guesses
            self.due_s += right_guesses * self.tpot_s
            self.computed += right_guesses if self.slot >= 0 else 0
            if self.parks:  # it was told to while the step ran
                self.end_length = min(self.end_length + right_guesses, self.request.max_length)

    @property
    def unread(self) -> int:
        return self.length - len(self.tokens)

    @property
    def gap(self) -> int:
        return self.length - self.computed

    @property
    def reusable(self) -> int:
        """How many tokens' KV may come from elsewhere. A step needs one token left, to sample after."""
        most = len(self.tokens) - (not self.held)
        return most if self.state_limit is None else min(most, self.state_limit)

    def chunk(self, midways: int = 1) -> int:
        """The most of its gap that one span may close, if it may take this many snapshots before its end."""
        marks = self.table.marks
        return (sorted(marks)[midways] if len(marks) > midways else self.length) - self.computed

    @cached_property
    def _without_stops(self) -> Sampling:
        sampling = self.request.sampling
        bias = dict(sampling.logit_bias) | dict.fromkeys(self.request.stop_tokens, -math.inf)
        return replace(sampling, logit_bias=tuple(bias.items()))
