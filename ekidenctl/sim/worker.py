"""A simulated worker: the real scheduler and switchboard, over a device that only takes time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from random import Random
from typing import NamedTuple

from ekiden.cache.spill import Backup
from ekiden.config.paper import PaperWorker
from ekiden.core.errors import TransferError
from ekiden.core.messages import Command, Hello, Report
from ekiden.core.step import StepPlan, StepResult
from ekiden.cost.model import PRICES, Work, joint_work
from ekiden.scheduler.draft import with_streams
from ekiden.scheduler.pulls import HOST_TIER, StartPull
from ekiden.scheduler.role import Role, shapes_for
from ekiden.scheduler.scheduler import Scheduler
from ekiden.timed.work import work_of
from ekiden.worker.switchboard import Switchboard
from ekidenctl.sim.clock import Clock, Process

STOP_TOKEN = 0
_OTHER_TOKEN = 1
_STEP_NOISE = 0.04  # the standard deviation of a plan's time, as a share
_LINK_NOISE = 0.1
_BELIEF_ERROR = 0.2  # likewise, of each price that a worker starts out believing
_LONGEST_COAST_S = 0.25
_SLICE_S = 0.03  # how often a pull's share of its links is worked out again
_POLL_S = 0.005


class World(NamedTuple):
    clock: Clock
    random: Random
    workers: Mapping[str, "SimWorker"]
    transfer_timeout_s: float
    deliver: Callable[["SimWorker", Report, float], None]  # with the time between the report's tokens


class _Coast(NamedTuple):
    """Steps in which only streams advance. They are planned as one, once their number is known."""

    since_s: float
    step_s: float
    most_steps: int


class SimWorker:
    """A request's true length reaches the device as its sampling seed, which no policy reads."""

    def __init__(self, world: World, name: str, group: str, roles: list[Role], paper: PaperWorker) -> None:
        self._world, self._clock, self._random = world, world.clock, world.random
        limits, step = paper.info.limits, paper.guessing_costs
        self._truth = paper.costs._replace(step=step)
        info = replace(paper.info, limits=replace(limits, max_guesses=0, head_guesses=0))
        belief = step.scaled(self._noise(_BELIEF_ERROR) for _ in range(PRICES))
        self.hello = Hello(name, name, group, roles[0].name, 0, info, paper.costs._replace(step=belief))
        self.scheduler = Scheduler(info, roles, belief, world.transfer_timeout_s)
        self._shapes = sorted(shapes_for(roles, info.limits))
        self._switchboard = Switchboard(self.scheduler)
        self._line = self._switchboard.connect(lambda report: world.deliver(self, report, self._last_step_s))
        self._coast: _Coast | None = None
        self._running = False
        self._free_s = 0.0
        self._last_step_s = 0.0
        self._pulls: dict[int, Process] = {}
        self._flows = {"in": 0, "out": 0, "host": 0}

    def receive(self, command: Command) -> None:
        self._interrupt()
        self._switchboard.receive(self._line, [command], self._clock.now)
        self._advance()

    def wake(self) -> None:
        if not (self._coast or self._running):
            self._advance()

    def _advance(self) -> None:
        scheduler, now = self.scheduler, self._clock.now
        scheduler.tick(now)
        for backup in scheduler.cache.spill.take_backups():
            tokens = len(backup.hashes) * scheduler.cache.layout.page_size
            self._clock.at(
                self._readable_s() + tokens * self._truth.links.host.token_s, self._backed_up, backup
            )
        if not (self._running or self._coast):
            self._begin(now)
        for order in scheduler.pulls.take_orders():
            if isinstance(order, StartPull):
                self._pulls[order.id] = self._pull(order)
                self._clock.at(now, self._clock.spawn, self._pulls[order.id])
            elif pull := self._pulls.pop(order.id, None):
                self._clock.at(now, pull.close)
        self._switchboard.report(now, 0, {})

    def _begin(self, now: float) -> None:
        runnable = self.scheduler.runnable()
        alike = len({sequence.batch for sequence in runnable}) == 1  # or some may sit a step out
        if alike and all(s.length - s.computed == 1 and not (s.parks or s.table.marks) for s in runnable):
            work = joint_work(with_streams([Work()] * self.hello.info.limits.ranks, runnable))
            step_s = self._truth.step.step_s(work) * self._noise(_STEP_NOISE)
            to_first_end = min([sequence.request.sampling.seed - sequence.length for sequence in runnable])
            steps = max(1, min(to_first_end, int(_LONGEST_COAST_S / step_s)))
            self._coast = coast = _Coast(now, step_s, steps)
            self._clock.at(now + steps * step_s, lambda: self._interrupt() if self._coast is coast else None)
        elif plan := self.scheduler.plan(now):
            work = work_of(plan, self._shapes, self.hello.info.limits)
            step_s = self._truth.step.step_s(work) * self._noise(_STEP_NOISE)
            self._run(plan, now, step_s)

    def _interrupt(self) -> None:
        """End a coast with the step that is running and the one that a real worker has queued behind it."""
        if self._coast:
            (since_s, step_s, most_steps), self._coast = self._coast, None
            steps = min(most_steps, math.ceil((self._clock.now - since_s) / step_s) + 1)
            if plan := self.scheduler.plan(since_s, steps):
                self._run(plan, since_s, step_s)
            else:
                self._clock.at(self._clock.now, self.wake)

    def _run(self, plan: StepPlan, since_s: float, step_s: float) -> None:
        self._running, self._free_s = True, since_s + plan.steps * step_s
        self._clock.at(self._free_s, self._finish, plan, step_s)

    def _finish(self, plan: StepPlan, step_s: float) -> None:
        more = [_OTHER_TOKEN] * plan.steps
        last = [*more[1:], STOP_TOKEN]
        tokens = [
            (last if span.start + span.length + plan.steps >= span.sampling.seed else more)
            if span.sampling
            else []
            for span in plan.spans
        ]
        self._running, self._last_step_s = False, step_s
        self.scheduler.apply(StepResult(tokens), self._clock.now)
        self._advance()

    def _backed_up(self, backup: Backup) -> None:
        self.scheduler.cache.spill.finish(backup)
        if self.scheduler.is_short_of_room:
            self._interrupt()
            self._advance()

    def _readable_s(self) -> float:
        """A read of pages takes its turn on the device."""
        return self._clock.now + self._coast.step_s if self._coast else max(self._clock.now, self._free_s)

    def _pull(self, pull: StartPull) -> Process:
        local = pull.source.worker == HOST_TIER
        peer = self if local else self._world.workers[pull.source.address]
        links, leases, lease_id = self._truth.links, peer.scheduler.leases, f"{self.hello.id}/{pull.id}"
        link = links.host if local else links.group if peer.hello.group == self.hello.group else links.network
        page_s = link.token_s * self.scheduler.cache.layout.page_size
        landed = 0
        leases.open(lease_id, pull.hashes, self._clock.now)
        try:
            while (offer := leases.offer(lease_id)).pages > landed or not offer.final:
                self.scheduler.pulls.renew(pull.id, self._clock.now)
                if not local:
                    yield max(peer._readable_s() - self._clock.now, _POLL_S * (offer.pages == landed))
                while pages := min(offer.pages - landed, max(1, int(_SLICE_S / page_s))):
                    landed += pages
                    yield from self._carry(peer, pages * page_s + link.fixed_s * (landed == len(pull.hashes)))
                    leases.note_sent(lease_id, landed, self._clock.now)
                    self.scheduler.pulls.land(pull.id, pages, self._clock.now)
        except TransferError:
            pass
        finally:
            leases.release(lease_id)
            self._clock.at(self._clock.now, peer.wake)
        self._pulls.pop(pull.id, None)
        self._interrupt()
        self.scheduler.pulls.end(pull.id, self._clock.now)
        self._advance()

    def _carry(self, peer: "SimWorker", alone_s: float) -> Process:
        """Transfers share the sender's link and the receiver's equally."""
        ends = [(self._flows, "host")] if peer is self else [(self._flows, "in"), (peer._flows, "out")]
        for flows, name in ends:
            flows[name] += 1
        try:
            yield alone_s * max(flows[name] for flows, name in ends) * self._noise(_LINK_NOISE)
        finally:
            for flows, name in ends:
                flows[name] -= 1

    def _noise(self, deviation: float) -> float:
        return self._random.lognormvariate(-deviation * deviation / 2, deviation)
