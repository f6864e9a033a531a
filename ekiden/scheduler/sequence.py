"""A request's state inside one worker."""

import math
from dataclasses import replace
from functools import cached_property

from ekiden.cache.table import PageTable
from ekiden.core.messages import Source, Start
from ekiden.core.request import Pace, Sampling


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
        self.cached_tokens = 0
        self.expected_tokens = start.expected_tokens
        self.sources: list[Source] = [start.source] if start.source else []
        self.pulling = False
        self.held = start.held
        self.handed = False
        self.parks = start.hand_off
        self.owes_ready = start.held or start.hand_off
        self.end_length = self.length + 1 if start.hand_off else request.max_length
        self.set_pace(request.pace, now)

    def set_pace(self, pace: Pace, now: float) -> None:
        self.arrived_s = now
        self.due_s = now + pace.due_s  # for the token after `length`
        self.tpot_s = pace.tpot_s
        self.streaming = pace.generated > 0
        self.short_reply = pace.short_reply
        self.short_length = self.length - pace.generated + pace.short_reply
        self.batch = self.table.dawdles = pace.batch
        self.overdue_s: float | None = None  # once its gap cannot be closed by `due_s`: when it must be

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

    @property
    def sampling(self) -> Sampling:
        """For its next token."""
        return self.request.sampling if self.length >= self.request.min_length else self._without_stops

    @cached_property
    def _without_stops(self) -> Sampling:
        sampling = self.request.sampling
        bias = dict(sampling.logit_bias) | dict.fromkeys(self.request.stop_tokens, -math.inf)
        return replace(sampling, logit_bias=tuple(bias.items()))
