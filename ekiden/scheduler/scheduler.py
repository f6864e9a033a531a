"""The scheduler: commands and step results in; step plans and outputs out."""

import collections.abc
from collections import deque
from collections.abc import Iterable

import numpy as np

from ekiden.cache.leases import Leases
from ekiden.cache.manager import CacheManager
from ekiden.core.messages import Cancel, Fetch, Load, Order, Output, Park, Resume, SetRole, Start, Status
from ekiden.core.request import Request
from ekiden.core.runner import RunnerInfo
from ekiden.core.step import Span, StepPlan, StepResult
from ekiden.cost.model import StepCosts
from ekiden.scheduler.draft import Draft
from ekiden.scheduler.load import add_demand
from ekiden.scheduler.pacer import Pacer
from ekiden.scheduler.pulls import Pulls
from ekiden.scheduler.role import Role
from ekiden.scheduler.roster import Roster
from ekiden.scheduler.sequence import Sequence

TokenIds = collections.abc.Sequence[int]


class Scheduler:
    """Its driver calls `tick` after every event, and `plan` when the device can take more work.

    A plan counts as done as soon as it is made, because the device works in order. So the next
    plan can be made, and the pages shared or pulled, while it still runs.
    """

    def __init__(
        self, info: RunnerInfo, roles: Iterable[Role], costs: StepCosts, transfer_timeout_s: float
    ) -> None:
        self.info = info
        self.cache = CacheManager(info)
        self.pacer = Pacer(costs)
        self.leases = Leases(self.cache, transfer_timeout_s)
        self._outputs: list[Output] = []
        self.pulls = Pulls(self.cache, transfer_timeout_s, self._outputs)
        self._roster = Roster(self.cache, self.pulls, info.limits.max_sequences)
        self._page_size = info.identity.layout.page_size
        self._in_flight: deque[list[Sequence]] = deque()
        self._roles = {role.name: role for role in roles}
        self.role = next(iter(self._roles.values()))
        self._take_up(self.role)

    def handle(self, command: Order, now: float) -> None:
        """A command for a request that has ended here is not an error: the two crossed on the wire."""
        if isinstance(command, Start):
            self._start(command, now)
            return
        if isinstance(command, SetRole):
            self.role = self._roles.get(command.role, self.role)
            return
        sequence = self._roster.get(command.id)
        match command:
            case Cancel():
                self.leases.release(command.id)
                if sequence:
                    self._roster.remove(sequence, now)
            case Fetch() if sequence and sequence.held:
                self.pulls.add_source(sequence, command.source, now)
            case Resume() if sequence and sequence.held:
                self._resume(sequence, command, now)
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

    @property
    def is_short_of_room(self) -> bool:
        return bool(self._roster.waiting)

    def runnable(self) -> list[Sequence]:
        admitted = self._roster.admitted.values()
        return [s for s in admitted if s.length < s.end_length and not (s.pulling or s.held)]

    def plan(self, now: float, steps: int = 1) -> StepPlan | None:
        """The plan covers up to `steps` steps, if there is nothing to do but decode."""
        if not (runnable := self.runnable()):
            return None
        # A change of role is told to routers at once, but streams keep their pace until they are gone.
        if self._filler is not self.role and (self.role.name == "decode" or all(s.parks for s in runnable)):
            self._take_up(self.role)
        draft = Draft(self.pacer.costs, self._shapes, self.pacer.free_s(now))
        self._filler.fill(draft, runnable)
        grants = draft.grants
        if steps > 1:
            steps = min(steps, *(sequence.end_length - sequence.length for sequence in runnable))
            short_of_pages = len(grants) * self.cache.layout.pages_for(steps) > self.cache.device.available
            if draft.work.streams < len(runnable) or short_of_pages:
                steps = 1
        for sequence, tokens in grants:
            length = sequence.computed + tokens + steps - 1
            if length > len(sequence.table.pages) * self._page_size:
                self._roster.make_room(sequence, length, now)

        grants = [grant for grant in grants if grant[0].slot >= 0]
        if not grants:
            return None
        if draft.work.tokens:
            grants.sort(key=lambda grant: grant[1] > 1)
        ends_s = self.pacer.submitted(draft.work, steps, now)
        spans = [self._advance(sequence, tokens, steps, ends_s) for sequence, tokens in grants]
        self._in_flight.append([sequence for sequence, _ in grants])
        self.leases.extend()
        return StepPlan(spans, steps)

    def apply(self, result: StepResult, now: float) -> None:
        """Take in the result of the oldest plan that is still out."""
        self.pacer.finished(now)
        for sequence, tokens in zip(self._in_flight.popleft(), result.tokens, strict=True):
            if tokens and self._roster.get(sequence.id) is sequence:
                self._accept(sequence, tokens, now)
        self.leases.renew_unfilled(now)

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs[:]
        self._outputs.clear()
        return outputs

    def load(self, now: float) -> Load:
        admitted, waiting = self._roster.admitted.values(), self._roster.waiting.values()
        load = Load(len(admitted), len(waiting), self.cache.device.in_use, len(self.leases))
        step_tokens = self.info.limits.max_step_tokens
        return add_demand(load, [*admitted, *waiting], self.pacer.costs, step_tokens, self.pacer.free_s(now))

    def _take_up(self, role: Role) -> None:
        limits = self.info.limits
        self._filler = role
        self._shapes = sorted(shape for shape in role.shapes(limits) if not shape.decodes_only(limits))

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

    def _resume(self, sequence: Sequence, resume: Resume, now: float) -> None:
        sequence.held, sequence.owes_ready = False, True
        sequence.tokens.extend(resume.tokens)
        sequence.length = len(sequence.tokens)
        sequence.set_pace(resume.pace, now)
        # With no new token it may come to hold every one, where a step needs one left.
        if sequence.computed == sequence.length or sequence.slot < 0:
            self._roster.requeue(sequence, now)
        self._roster.make_room(sequence, sequence.length, now)
        self.pulls.add_source(sequence, resume.source, now)

    def _advance(self, sequence: Sequence, length: int, steps: int, ends_s: float) -> Span:
        start = sequence.computed
        samples = start + length == sequence.length
        span = Span(
            sequence.slot,
            start,
            length,
            None if sequence.length > len(sequence.tokens) else sequence.tokens[start : start + length],
            sequence.table.pages[:],
            sequence.request.sampling if samples else None,
        )
        sequence.computed += length + steps - 1
        if samples:
            sequence.length += steps
            if sequence.streaming:
                sequence.due_s += steps * sequence.tpot_s
            else:
                sequence.streaming, sequence.due_s = True, ends_s + sequence.tpot_s
            sequence.overdue_s = None
        self.pulls.say_ready(sequence)
        if length > 1 or sequence.parks:
            self._publish(sequence)
        return span

    def _publish(self, sequence: Sequence) -> None:
        known = min(sequence.computed, len(sequence.tokens))
        if sequence.parks and known == sequence.end_length - 1:
            self.cache.publish(sequence.table, known)  # nothing more is written, so the last page too
        elif known // self._page_size > sequence.table.published:
            self.cache.publish(sequence.table, known - known % self._page_size)

    def _accept(self, sequence: Sequence, tokens: TokenIds, now: float) -> None:
        stop_tokens = sequence.request.stop_tokens
        if min(tokens) < 0 or not stop_tokens.isdisjoint(tokens):
            last = next(index for index, token in enumerate(tokens) if token < 0 or token in stop_tokens)
            stopped = tokens[last] >= 0
            sequence.tokens.extend(tokens[: last + stopped])
            self._end(sequence, Status.STOP if stopped else Status.FAILED, tokens[: last + stopped], now)
            return
        sequence.tokens.extend(tokens)
        if len(sequence.tokens) == sequence.request.max_length:
            self._end(sequence, Status.LENGTH, tokens, now)
        elif len(sequence.tokens) == sequence.end_length:
            self._end(sequence, Status.PARKED, tokens, now)
        else:
            self._publish(sequence)
            self._outputs.append(Output(sequence.id, tokens, Status.RUNNING, sequence.cached_tokens))

    def _end(self, sequence: Sequence, status: Status, tokens: TokenIds, now: float) -> None:
        self._publish(sequence)
        if status is Status.PARKED:
            self.leases.open(sequence.id, sequence.table.hashes(0, len(sequence.tokens) - 1), now)
        self._roster.remove(sequence, now)
        error = "the model's logits were not finite" if status is Status.FAILED else ""
        self._outputs.append(Output(sequence.id, tokens, status, sequence.cached_tokens, error))
