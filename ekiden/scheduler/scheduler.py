"""The scheduler: commands and step results in; step plans and outputs out."""

import collections.abc
from collections import deque
from collections.abc import Iterable

from ekiden.cache.leases import Leases
from ekiden.cache.manager import CacheManager
from ekiden.core.messages import Cancel, Fetch, Load, Order, Output, Park, Resume, SetRole, Start, Status
from ekiden.core.request import Logprobs, Request
from ekiden.core.runner import RunnerInfo
from ekiden.core.step import NONE_ALLOWED, NOT_FINITE, StepPlan, StepResult
from ekiden.cost.model import StepCosts
from ekiden.scheduler.draft import Draft, Grant
from ekiden.scheduler.grammars import Constrained, Grammars
from ekiden.scheduler.load import add_demand
from ekiden.scheduler.pacer import Pacer
from ekiden.scheduler.pulls import Pulls
from ekiden.scheduler.role import Role
from ekiden.scheduler.roster import Roster
from ekiden.scheduler.sequence import Sequence, TokenIds
from ekiden.scheduler.speculation import Bet, Speculator
from ekiden.scheduler.state import carry_state
from ekiden.scheduler.vetting import problem_of

Scores = collections.abc.Sequence[Logprobs]
_RUNNING = Status.RUNNING  # an enum's member is slow to look up, and this one goes with every token
_FAILURES = {NOT_FINITE: Status.FAILED, NONE_ALLOWED: Status.INVALID}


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
        self._speculator = Speculator(info.limits, self.pacer, self.cache)
        self._verifying = False  # until such a plan ends, where its sequences stand is not known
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
                self.leases.release(command.id, handed_over=True)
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
    def costs(self) -> StepCosts:
        return self._speculator.with_head(self.pacer.costs)

    @property
    def is_short_of_room(self) -> bool:
        return bool(self._roster.waiting)

    def runnable(self) -> list[Sequence]:
        admitted = self._roster.admitted.values()
        return [s for s in admitted if s.length < s.end_length and not (s.pulling or s.held or s.compiling)]

    def plan(self, now: float, steps: int = 1) -> StepPlan | None:
        """The plan covers up to `steps` steps, if there is nothing to do but decode with no guesses."""
        if self._verifying or self._grammars.hold_up_plans or not (runnable := self.runnable()):
            return None
        # A change of role is told to routers at once, but streams keep their pace until they are gone.
        if self._filler is not self.role and (self.role.name == "decode" or all(s.parks for s in runnable)):
            self._take_up(self.role)
        draft = Draft(self.costs, self._shapes, self.pacer.free_s(now))
        self._filler.fill(draft, runnable)
        if not (grants := self._with_room(draft.grants, 1, now)):
            return None

        bet = Bet(draft.work)
        if self._verifying_shapes and not draft.work.tokens:
            streams = [sequence for sequence, _ in grants]
            bet = self._speculator.bet(streams, draft.work, self._verifying_shapes, bool(self._in_flight))
        if bet.waits:
            return None
        plain = not bet.kind and draft.work.streams == len(grants) == len(runnable)
        steps = self._steps_for(runnable, steps) if plain and steps > 1 else 1
        if steps > 1 and not (grants := self._with_room(grants, steps, now)):
            return None
        return self._submit(grants, steps, bet, now)

    def apply(self, result: StepResult, now: float) -> None:
        """Take in the result of the oldest plan that is still out."""
        self.pacer.finished(now)
        sequences, follows = self._in_flight.popleft(), bool(self._verifying_shapes)
        for row, (sequence, tokens) in enumerate(zip(sequences, result.tokens, strict=True)):
            if tokens and (sequence.slot >= 0 or self._roster.get(sequence.id) is sequence):
                if self._verifying:
                    sequence.leap(len(tokens) - 1)
                if self._accept(sequence, tokens, result.logprobs.get(row, ()), now) and follows:
                    self._speculator.follow(sequence, tokens, result.guesses[row] if result.guesses else ())
        self._verifying = False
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

    def grammar_stuck(self, request_id: str, problem: str) -> None:
        """Why its masks are empty, if known. The request ends with the first such draw that counts."""
        if sequence := self._roster.get(request_id):
            sequence.dead_end = problem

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
        admitted, waiting = self._roster.admitted.values(), self._roster.waiting
        pages_in_use = sum(pool.in_use for pool in self.cache.tiers.ranks)
        load = Load(len(admitted), len(waiting), pages_in_use, len(self.leases))
        terms = self.costs, self.info.limits.max_step_tokens, self.pacer.free_s(now)
        queued = waiting.demand(lambda sequence: add_demand(Load(), [sequence], *terms))
        return add_demand(load.plus(queued) if waiting else load, admitted, *terms)

    def _take_up(self, role: Role) -> None:
        limits = self.info.limits
        self._filler = role
        shapes = sorted(shape for shape in role.shapes(limits) if not shape.decodes_only(limits))
        self._shapes = [shape for shape in shapes if not shape.verifies]
        self._verifying_shapes = [shape for shape in shapes if shape.verifies]

    def _start(self, start: Start, now: float) -> None:
        request = start.request
        if problem := problem_of(request, self.info):
            self._outputs.append(Output(request.id, status=Status.INVALID, error=problem))
        elif self._roster.get(request.id) is None:
            self._roster.waiting.add(sequence := Sequence(start, self._page_size, now))
            self._grammars.arrived(sequence)

    def _park(self, sequence: Sequence, now: float) -> None:
        """Only a step can save recurrent state, so a stream that has any takes one more."""
        if sequence.parks:
            return
        saves = bool(self.cache.layout.state) and sequence.gap == 1 and sequence in self.runnable()
        sequence.parks, sequence.end_length = True, sequence.length + saves
        sequence.batch &= not saves  # or it might wait long for that step
        if not (saves or sequence.unread):
            self._end(sequence, Status.PARKED, (), (), now)

    def _with_room(self, grants: list[Grant], steps: int, now: float) -> list[Grant]:
        for sequence, tokens in grants:
            length = sequence.computed + tokens + steps - 1
            if length > len(sequence.table.pages) * self._page_size:
                self._roster.make_room(sequence, length, now)
        return [grant for grant in grants if grant[0].slot >= 0]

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

    def _submit(self, grants: list[Grant], steps: int, bet: Bet, now: float) -> StepPlan:
        if bet.work.tokens or bet.guesses:
            grants.sort(key=lambda grant: grant[1] > 1 or grant[0] in bet.guesses)
        ends_s = self.pacer.submitted(bet.work, steps, now, bet.kind)
        sequences, spans, guessed = [sequence for sequence, _ in grants], [], bet.guesses.get
        for sequence, tokens in grants:
            spans.append(span := sequence.advance(tokens, steps, ends_s, guessed(sequence, ())))
            if span.constrained:
                self._grammars.planned(sequence, span)
            if sequence.owes_ready:
                self.pulls.say_ready(sequence)
        if recurrent := self.cache.layout.state is not None:
            carry_state(self.cache.snapshots, sequences, spans, now)
        for sequence, tokens in grants:
            if tokens > 1 or sequence.parks or (recurrent and sequence.computed <= len(sequence.tokens)):
                self._publish(sequence)
        self._in_flight.append(sequences)
        self._verifying = bool(bet.guesses)
        self.leases.extend()
        return StepPlan(spans, steps, bet.kind.head_guesses if bet.kind else 0)

    def _publish(self, sequence: Sequence) -> None:
        known = min(sequence.computed, len(sequence.tokens))
        if sequence.parks and known == sequence.end_length - 1:
            if sequence.table.snapshot and sequence.table.state_at == known:
                self.cache.snapshots.publish(sequence.table, known, lasting=False)
            self.cache.publish(sequence.table, known)  # nothing more is written, so the last page too
        elif known // self._page_size > sequence.table.published:
            self.cache.publish(sequence.table, self.cache.layout.whole_pages(known))

    def _accept(self, sequence: Sequence, tokens: TokenIds, scores: Scores, now: float) -> bool:
        """Whether the sequence goes on."""
        if not sequence.endings.isdisjoint(tokens):
            last = next(index for index, token in enumerate(tokens) if token in sequence.endings)
            status = _FAILURES.get(tokens[last], Status.STOP)
            kept = last + (status is Status.STOP)
            tokens, scores = tokens[:kept], scores[:kept]
            sequence.tokens.extend(tokens)
            self._end(sequence, status, tokens, scores, now)
            return False
        sequence.tokens.extend(tokens)
        length = len(sequence.tokens)
        if length == sequence.end_length:
            status = Status.LENGTH if length == sequence.request.max_length else Status.PARKED
            self._end(sequence, status, tokens, scores, now)
            return False
        if sequence.parks or length // self._page_size > sequence.table.published:
            self._publish(sequence)
        self._outputs.append(Output(sequence.id, tokens, _RUNNING, sequence.cached_tokens, "", scores))
        return True

    def _end(self, sequence: Sequence, status: Status, tokens: TokenIds, scores: Scores, now: float) -> None:
        self._publish(sequence)
        if status is Status.PARKED:
            table, length = sequence.table, len(sequence.tokens) - 1
            state = self.cache.snapshots.names(table, length) if self.cache.layout.state and length else []
            self.leases.open(sequence.id, table.hashes(0, length) + state, now)
        self._roster.remove(sequence, now)
        error = "the model's logits were not finite" if status is Status.FAILED else ""
        if status is Status.INVALID:
            number = len(sequence.tokens) - sequence.prompt_length + 1
            cause = sequence.dead_end or "no token that the model may write fits it there"
            error = f"the grammar cannot be followed at token {number} of the reply: {cause}"
        self._outputs.append(Output(sequence.id, tokens, status, sequence.cached_tokens, error, scores))
