"""The scheduler: commands and step results in; step plans and outputs out."""

import collections.abc
from collections import deque

import numpy as np

from ekiden.cache.leases import Leases
from ekiden.cache.manager import CacheManager
from ekiden.core.messages import Cancel, Command, Load, Output, Park, Resume, Start, Status
from ekiden.core.request import Request
from ekiden.core.runner import RunnerInfo
from ekiden.core.step import Span, StepPlan, StepResult
from ekiden.scheduler.pulls import Pulls
from ekiden.scheduler.role import Role
from ekiden.scheduler.roster import Roster
from ekiden.scheduler.sequence import Sequence


class Scheduler:
    """Its driver calls `tick` after every event, and `plan` when the device can take more work.

    A plan counts as done as soon as it is made, because the device works in order. So the next
    plan can be made, and the pages shared or pulled, while it still runs.
    """

    def __init__(self, info: RunnerInfo, role: Role, transfer_timeout_s: float) -> None:
        self.info = info
        self.role = role
        self.cache = CacheManager(info)
        self.leases = Leases(self.cache, transfer_timeout_s)
        self.pulls = Pulls(self.cache, transfer_timeout_s)
        self._roster = Roster(self.cache, self.pulls, info.limits.max_sequences)
        self._page_size = info.identity.layout.page_size
        self._in_flight: deque[list[Sequence]] = deque()
        self._outputs: list[Output] = []

    def handle(self, command: Command, now: float) -> None:
        """A command for a request that has ended here is not an error: the two crossed on the wire."""
        if isinstance(command, Start):
            self._start(command, now)
            return
        sequence = self._roster.get(command.id)
        match command:
            case Cancel():
                self.leases.release(command.id)
                if sequence:
                    self._roster.remove(sequence)
            case Resume() if sequence and sequence.held:
                self._resume(sequence, command.tokens, now)
            case Park() if sequence:
                sequence.parks = True
                sequence.end_length = sequence.length
                if not sequence.unread:
                    self._end(sequence, Status.PARKED, (), now)

    def tick(self, now: float) -> None:
        self.leases.expire(now)
        self.pulls.expire(now)
        self._roster.admit(now)
        self.leases.extend()

    def plan(self, now: float) -> StepPlan | None:
        runnable = [
            sequence
            for sequence in self._roster.admitted.values()
            if sequence.length < sequence.end_length and not (sequence.pulling or sequence.held)
        ]
        if not runnable:
            return None
        grants, steps = self.role.fill(runnable, self.info.limits, now)
        if steps > 1:
            steps = min(steps, *(sequence.end_length - sequence.length for sequence, _ in grants))
            if len(grants) * self.cache.layout.pages_for(steps) > self.cache.device.available:
                steps = 1
        for sequence, tokens in grants:
            length = sequence.computed + tokens + steps - 1
            if length > len(sequence.table.pages) * self._page_size:
                self._roster.make_room(sequence, length)

        grants = sorted((grant for grant in grants if grant[0].slot >= 0), key=lambda grant: grant[1] > 1)
        if not grants:
            return None
        spans = [self._advance(sequence, tokens, steps) for sequence, tokens in grants]
        self._in_flight.append([sequence for sequence, _ in grants])
        self.leases.extend()
        return StepPlan(spans, steps)

    def apply(self, result: StepResult, now: float) -> None:
        """Take in the result of the oldest plan that is still out."""
        for sequence, tokens in zip(self._in_flight.popleft(), result.tokens, strict=True):
            if tokens and self._roster.get(sequence.id) is sequence:
                self._accept(sequence, tokens, now)
        self.leases.renew_unfilled(now)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def load(self) -> Load:
        admitted, waiting = self._roster.admitted.values(), self._roster.waiting.values()
        return Load(
            running=len(admitted),
            waiting=len(waiting),
            prefill_tokens=sum(s.gap - 1 for s in (*admitted, *waiting) if not (s.pulling or s.held)),
            pages_in_use=self.cache.device.in_use,
            leases=len(self.leases),
        )

    def _start(self, start: Start, now: float) -> None:
        request = start.request
        if problem := self._check(request):
            self._outputs.append(Output(request.id, status=Status.INVALID, error=problem))
        elif self._roster.get(request.id) is None:
            self._roster.waiting[request.id] = Sequence(start, self._page_size, now)

    def _check(self, request: Request) -> str | None:
        """JAX clamps an index that is out of range, so such a request must be stopped here."""
        length, max_context = len(request.tokens), self.info.limits.max_context
        if not 0 < length < request.max_length <= max_context:
            return f"cannot go from {length} tokens to {request.max_length} in a context of {max_context}"
        vocab_size = self.info.identity.vocab_size
        if np.frombuffer(request.tokens, np.uint32).max() >= vocab_size:
            return f"token ids must be from 0 to {vocab_size - 1}"
        return None

    def _resume(self, sequence: Sequence, tokens: collections.abc.Sequence[int], now: float) -> None:
        sequence.held = False
        sequence.tokens.extend(tokens)
        if not tokens:
            self._roster.requeue(sequence)  # the source is gone; whole pages that came from it are cached
        elif sequence.slot >= 0 and not sequence.pulling:
            self.pulls.try_next(sequence, now)

    def _advance(self, sequence: Sequence, length: int, steps: int) -> Span:
        start = sequence.computed
        samples = length == sequence.gap
        span = Span(
            sequence.slot,
            start,
            length,
            None if sequence.unread else sequence.tokens[start : start + length],
            sequence.table.pages[:],
            sequence.request.sampling if samples else None,
        )
        sequence.computed += length + steps - 1
        if samples:
            sequence.unread += steps
        if sequence.parks and not sequence.started:
            self._outputs.append(Output(sequence.id, status=Status.STARTED))
        sequence.started = True
        self._publish(sequence)
        return span

    def _publish(self, sequence: Sequence) -> None:
        known = min(sequence.computed, len(sequence.tokens))
        if sequence.parks and known == sequence.end_length - 1:
            self.cache.publish(sequence.table, known)  # nothing more is written, so the last page too
        elif known // self._page_size > sequence.table.published:
            self.cache.publish(sequence.table, known - known % self._page_size)

    def _accept(self, sequence: Sequence, tokens: collections.abc.Sequence[int], now: float) -> None:
        sequence.unread -= len(tokens)
        for index, token in enumerate(tokens):
            if token < 0:
                error = "the model's logits were not finite"
                self._end(sequence, Status.FAILED, tokens[:index], now, error)
                return
            sequence.tokens.append(token)
            if token in sequence.request.stop_tokens:
                self._end(sequence, Status.STOP, tokens[: index + 1], now)
                return
        if len(sequence.tokens) == sequence.request.max_length:
            self._end(sequence, Status.LENGTH, tokens, now)
        elif len(sequence.tokens) == sequence.end_length:
            self._end(sequence, Status.PARKED, tokens, now)
        else:
            self._publish(sequence)
            self._outputs.append(Output(sequence.id, tokens, Status.RUNNING, sequence.cached_tokens))

    def _end(
        self,
        sequence: Sequence,
        status: Status,
        tokens: collections.abc.Sequence[int],
        now: float,
        error: str = "",
    ) -> None:
        self._publish(sequence)
        if status is Status.PARKED:
            self.leases.open(sequence.id, sequence.table.hashes(0, len(sequence.tokens) - 1), now)
        self._roster.remove(sequence)
        self._outputs.append(Output(sequence.id, tokens, status, sequence.cached_tokens, error))
