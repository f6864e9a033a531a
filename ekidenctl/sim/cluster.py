"""A simulated cluster: the real dispatcher, with simulated workers at the far end of slow wires."""

from collections.abc import Callable
from itertools import count
from random import Random

from decode_worker.role import DecodeRole
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.config.topology import Group, plan_groups
from ekiden.core.messages import Drain, Report, SetRole
from ekiden.core.settings import ROLES, RoleName
from ekiden.scheduler.role import Role, roles_for
from ekidenctl.scaling.autoscaler import PERIOD_S, Autoscaler
from ekidenctl.scaling.steps import Add, Remove, Unit, steps_toward
from ekidenctl.sim.clock import Clock, Process
from ekidenctl.sim.worker import SimWorker, World
from prefill_worker.role import PrefillRole
from router.generation import Job, JobError, Progress
from router.policy.admission import Admission
from router.policy.dispatcher import TICK_S, Dispatcher, Send
from router.policy.fleet import Fleet
from router.policy.route import Policy
from router.policy.worker import Worker

_WIRE_S = 0.002  # each way, between the router and a worker
_ROLES: dict[RoleName, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}

Listener = Callable[[Progress | JobError, float], None]
"""Hears a job's news, and how far apart its tokens were."""


class SimCluster:
    def __init__(self, config: Config, make_policy: Callable[[Fleet], Policy], seed: int) -> None:
        self.clock = Clock()
        self.workers: dict[str, SimWorker] = {}  # one that is removed stays, until its id is used again
        self.units: list[Unit] = []
        self._papers = papers = {role: paper_worker(config, role) for role in ROLES if config.pool(role).most}
        self.vocab_size = papers["decode"].info.identity.vocab_size
        self.max_context = min(paper.info.limits.max_context for paper in papers.values())
        self.fleet = Fleet(self.vocab_size)
        policy = make_policy(self.fleet)
        admission = Admission(self.fleet, policy, config.max_queue, {})
        self.dispatcher = Dispatcher(self.fleet, policy, admission, "r")
        self._config = config
        self._listeners: dict[int, Listener] = {}
        self._keys = count()

        self._world = World(self.clock, Random(seed), self.workers, config.transfer_timeout_s, self._deliver)
        for group in plan_groups(config):
            self._boot(self._add(group))
        self.clock.spawn(self._tick())

    @property
    def chips(self) -> float:
        """Those of workers that are starting or draining too."""
        return sum(self._papers[member.role].chips for unit in self.units for member in unit.group.members)

    def submit(self, job: Job, listener: Listener) -> None:
        key = next(self._keys)
        self._listeners[key] = listener
        self.dispatcher.submit(key, job, self.clock.now)
        self._act(0)

    def start_balancing(self) -> None:
        if self._config.has_ranges:
            self.clock.spawn(self._control(Autoscaler(self._config, self.units, self.clock.now)))

    def _tick(self) -> Process:
        for ticks in count():
            yield TICK_S
            self.dispatcher.tick(self.clock.now)
            self._act(0)
            if ticks % 20 == 0:
                for address in self.fleet.workers:
                    self.workers[address].wake()

    def _control(self, autoscaler: Autoscaler) -> Process:
        while True:
            yield PERIOD_S
            now = self.clock.now
            for unit in list(self.units):
                self._look_after(unit)
            wanted = autoscaler.decide(list(self.fleet.workers.values()), now)
            for step in steps_toward(self._config, wanted, self.units, now):
                if isinstance(step, Add):
                    self._add(step.group)
                elif isinstance(step, Remove):
                    step.unit.state = "leaving"
                    for worker in self._joined(step.unit):
                        self.workers[worker.address].receive(Drain())
                else:
                    step.unit.roles[step.member] = step.role
                    self.workers[step.unit.group.members[step.member].id].receive(SetRole(step.role))

    def _add(self, group: Group) -> Unit:
        self.units.append(Unit(group, self._config.roles_change, self.clock.now, "starting"))
        return self.units[-1]

    def _boot(self, unit: Unit) -> None:
        unit.state = "ready"
        for member in unit.group.members:
            roles = roles_for(member.role, _ROLES, changes=unit.changes_role)
            worker = SimWorker(self._world, member.id, unit.group.name, roles, self._papers[member.role])
            self.workers[member.id] = worker
            self.fleet.add(member.id, worker.hello)

    def _look_after(self, unit: Unit) -> None:
        now, workers = self.clock.now, self._joined(unit)
        unit.sequences = sum(worker.sequences for worker in workers)
        if unit.state == "starting" and now - unit.since_s >= self._config.autoscale.start_up_s:
            self._boot(unit)
        elif unit.state == "leaving" and not any(w.sequences + w.load.leases for w in workers):
            self.units.remove(unit)
            for worker in workers:
                self.dispatcher.on_worker_lost(worker, now)
            self._act(0)

    def _joined(self, unit: Unit) -> list[Worker]:
        return [self.fleet.workers[one.id] for one in unit.group.members if one.id in self.fleet.workers]

    def _deliver(self, worker: SimWorker, report: Report, apart_s: float) -> None:
        if heard := self.fleet.workers.get(worker.hello.id):
            self.clock.at(self.clock.now + _WIRE_S, self._receive, heard, report, apart_s)

    def _receive(self, worker: Worker, report: Report, apart_s: float) -> None:
        if worker.address in self.fleet.workers:
            self.dispatcher.on_report(worker, report, self.clock.now)
            self._act(apart_s)

    def _act(self, apart_s: float) -> None:
        for effect in self.dispatcher.take_effects():
            if isinstance(effect, Send):
                self.clock.at(
                    self.clock.now + _WIRE_S, self.workers[effect.worker.address].receive, effect.command
                )
            elif isinstance(effect.news, JobError) or effect.news.finish:
                self._listeners.pop(effect.key)(effect.news, apart_s)
            else:
                self._listeners[effect.key](effect.news, apart_s)
