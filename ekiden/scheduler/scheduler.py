"""The scheduler: commands and step results in; step plans and outputs out."""

import collections.abc
from collections import deque
from collections.abc import Iterable

import numpy as np

from ekiden.cache.leases import Leases
from ekiden.cache.manager import CacheManager
from ekiden.core.messages import Cancel, Fetch, Load, Order, Output, Park, Resume, SetRole, Start, Status
from ekiden.core.request import MAX_BIASED_TOKENS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Logprobs, Request
from ekiden.core.runner import RunnerInfo
from ekiden.core.step import History, Span, StepPlan, StepResult
from ekiden.cost.model import StepCosts
from ekiden.scheduler.draft import Draft
from ekiden.scheduler.grammars import Constrained, Grammars
from ekiden.scheduler.load import add_demand
from ekiden.scheduler.pacer import Pacer
from ekiden.scheduler.pulls import Pulls
from ekiden.scheduler.role import Role
from ekiden.scheduler.roster import Roster
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.state import carry_state

TokenIds = collections.abc.Sequence[int]
Scores = collections.abc.Sequence[Logprobs]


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
        self.pacer = Pacer(costs._replace(ranks=info.limits.ranks))
        self.leases = Leases(self.cache, transfer_timeout_s)
        self._outputs: list[Output] = []
        self.pulls = Pulls(self.cache, transfer_timeout_s, self._outputs)
        self._roster = Roster(self.cache, self.pulls, info.limits)
        self._grammars = Grammars()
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
                self._park(sequence, now)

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
        return [s for s in admitted if s.length < s.end_length and not (s.pulling or s.held or s.compiling)]

    def plan(self, now: float, steps: int = 1) -> StepPlan | None:
        """The plan covers up to `steps` steps, if there is nothing to do but decode."""
        if self._grammars.hold_up_plans or not (runnable := self.runnable()):
            return None
        # A change of role is told to routers at once, but streams keep their pace until they are gone.
        if self._filler is not self.role and (self.role.name == "decode" or all(s.parks for s in runnable)):
            self._take_up(self.role)
        draft = Draft(self.pacer.costs, self._shapes, self.pacer.free_s(now))
        self._filler.fill(draft, runnable)
        grants = draft.grants
        if steps > 1:
            steps = self._steps_for(runnable, steps) if draft.work.streams == len(runnable) else 1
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
        if self.cache.layout.state:
            carry_state(self.cache.snapshots, [sequence for sequence, _ in grants], spans, now)
        for sequence, tokens in grants:
            if tokens > 1 or sequence.parks or self.cache.layout.state:
                self._publish(sequence)
        self._in_flight.append([sequence for sequence, _ in grants])
        self.leases.extend()
        return StepPlan(spans, steps)

    def apply(self, result: StepResult, now: float) -> None:
        """Take in the result of the oldest plan that is still out."""
        self.pacer.finished(now)
        for row, (sequence, tokens) in enumerate(zip(self._in_flight.popleft(), result.tokens, strict=True)):
            if tokens and self._roster.get(sequence.id) is sequence:
                self._accept(sequence, tokens, result.logprobs.get(row, ()), now)
        self.leases.renew_unfilled(now)

    def take_grammars(self) -> list[Request]:
        """Each waits for `grammar_ready`."""
        return self._grammars.take_uncompiled()

    def grammar_ready(self, request_id: str, problem: str = "") -> None:
        if sequence := self._roster.get(request_id):
            sequence.compiling = False
            if problem:
                self._roster.remove(sequence, sequence.arrived_s)
                self._outputs.append(Output(request_id, status=Status.INVALID, error=problem))

    def take_constrained(self) -> list[Constrained]:
        """The newest plan's draws that need masks, once those can be made. No plan is made before that."""
        return self._grammars.take_constrained(earlier_plans=len(self._in_flight) > 1)

    def holds(self, request_id: str) -> bool:
        return self._roster.get(request_id) is not None

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs[:]
        self._outputs.clear()
        return outputs

    def load(self, now: float) -> Load:
        admitted, waiting = self._roster.admitted.values(), self._roster.waiting.values()
        pages_in_use = sum(pool.in_use for pool in self.cache.tiers.ranks)
        load = Load(len(admitted), len(waiting), pages_in_use, len(self.leases))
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
            self._roster.waiting[request.id] = sequence = Sequence(start, self._page_size, now)
            self._grammars.arrived(sequence)

    def _check(self, request: Request) -> str | None:
        """JAX clamps an index that is out of range, so such a request must be stopped here."""
        length, max_context = len(request.tokens), self.info.limits.max_context
        if not 0 < length < request.max_length <= max_context:
            return f"cannot go from {length} tokens to {request.max_length} in a context of {max_context}"
        vocab_size = self.info.identity.vocab_size
        biased = [token for token, _ in request.sampling.logit_bias]
        banned = list(request.stop_tokens) if request.min_length > length else []
        named = all(0 <= token < vocab_size for token in biased + banned)
        if not named or np.frombuffer(request.tokens, np.uint32).max() >= vocab_size:
            return f"token ids must be from 0 to {vocab_size - 1}"
        if len(biased) > MAX_BIASED_TOKENS or len(banned) > MAX_STOP_TOKENS:
            return f"the limits are {MAX_BIASED_TOKENS} biased tokens and {MAX_STOP_TOKENS} stop tokens"
        if (request.sampling.top_logprobs or 0) > MAX_TOP_LOGPROBS:
            return f"the limit of top_logprobs is {MAX_TOP_LOGPROBS}"
        return None

    def _park(self, sequence: Sequence, now: float) -> None:
        """Only a step can save recurrent state, so a stream that has any takes one more."""
        if sequence.parks:
            return
        saves = bool(self.cache.layout.state) and sequence.gap == 1 and sequence in self.runnable()
        sequence.parks, sequence.end_length = True, sequence.length + saves
        sequence.batch &= not saves  # or it might wait long for that step
        if not (saves or sequence.unread):
            self._end(sequence, Status.PARKED, (), (), now)

    def _steps_for(self, streams: list[Sequence], most: int) -> int:
        steps = min(most, *(sequence.end_length - sequence.length for sequence in streams))
        room = min(pool.available for pool in self.cache.tiers.ranks)
        free = not any(s.request.grammar or s.length < s.request.min_length or s.table.marks for s in streams)
        return steps if free and len(streams) * self.cache.layout.pages_for(steps) <= room else 1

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
            sequence.sampling if samples else None,
        )
        if samples and not sequence.counted:
            sequence.counted = True
            if sequence.request.sampling.penalises:
                span = span._replace(history=History(sequence.tokens[:], sequence.prompt_length))
        if samples and sequence.request.grammar:
            span = span._replace(constrained=True)
            self._grammars.planned(sequence)
        sequence.computed += length + steps - 1
        if samples:
            sequence.length += steps
            if sequence.streaming:
                sequence.due_s += steps * sequence.tpot_s
            else:
                sequence.streaming, sequence.due_s = True, ends_s + sequence.tpot_s
            sequence.overdue_s = None
        self.pulls.say_ready(sequence)
        return span

    def _publish(self, sequence: Sequence) -> None:
        known = min(sequence.computed, len(sequence.tokens))
        if sequence.parks and known == sequence.end_length - 1:
            if sequence.table.snapshot and sequence.table.state_at == known:
                self.cache.snapshots.publish(sequence.table, known, lasting=False)
            self.cache.publish(sequence.table, known)  # nothing more is written, so the last page too
        elif known // self._page_size > sequence.table.published:
            self.cache.publish(sequence.table, known - known % self._page_size)

    def _accept(self, sequence: Sequence, tokens: TokenIds, scores: Scores, now: float) -> None:
        stop_tokens = sequence.request.stop_tokens
        if min(tokens) < 0 or not stop_tokens.isdisjoint(tokens):
            last = next(index for index, token in enumerate(tokens) if token < 0 or token in stop_tokens)
            stopped = tokens[last] >= 0
            tokens, scores = tokens[: last + stopped], scores[: last + stopped]
            sequence.tokens.extend(tokens)
            self._end(sequence, Status.STOP if stopped else Status.FAILED, tokens, scores, now)
            return
        sequence.tokens.extend(tokens)
        if len(sequence.tokens) == sequence.request.max_length:
            self._end(sequence, Status.LENGTH, tokens, scores, now)
        elif len(sequence.tokens) == sequence.end_length:
            self._end(sequence, Status.PARKED, tokens, scores, now)
        else:
            self._publish(sequence)
            self._outputs.append(
                Output(sequence.id, tokens, Status.RUNNING, sequence.cached_tokens, "", scores)
            )

    def _end(self, sequence: Sequence, status: Status, tokens: TokenIds, scores: Scores, now: float) -> None:
        self._publish(sequence)
        if status is Status.PARKED:
            table, length = sequence.table, len(sequence.tokens) - 1
            state = self.cache.snapshots.names(table, length) if self.cache.layout.state and length else []
            self.leases.open(sequence.id, table.hashes(0, length) + state, now)
        self._roster.remove(sequence, now)
        cause = ", or its grammar allowed no token" if sequence.request.grammar else ""
        error = f"the model's logits were not finite{cause}" if status is Status.FAILED else ""
        self._outputs.append(Output(sequence.id, tokens, status, sequence.cached_tokens, error, scores))
