"""A simulated cluster: the real dispatcher, with simulated workers at the far end of slow wires."""

from collections.abc import Callable
from itertools import count
from random import Random

from decode_worker.role import DecodeRole
from ekiden.config.paper import paper_worker
from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.core.messages import Report, SetRole
from ekiden.core.settings import ROLES, RoleName
from ekiden.scheduler.role import Role, roles_for
from ekidenctl import balance
from ekidenctl.sim.clock import Clock, Process
from ekidenctl.sim.worker import SimWorker, World
from prefill_worker.role import PrefillRole
from router.generation import Job, JobError, Progress
from router.policy.admission import Admission
from router.policy.dispatcher import TICK_S, Dispatcher, Send
from router.policy.fleet import Fleet
from router.policy.route import Policy

_WIRE_S = 0.002  # each way, between the router and a worker
_ROLES: dict[RoleName, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}

Listener = Callable[[Progress | JobError, float], None]
"""Hears a job's news, and how far apart its tokens were."""


class SimCluster:
    def __init__(self, config: Config, make_policy: Callable[[Fleet], Policy], seed: int) -> None:
        self.clock = Clock()
        self.workers: dict[str, SimWorker] = {}
        papers = {role: paper_worker(config, role) for role in ROLES if config.pool(role).workers}
        self.vocab_size = papers["decode"].info.identity.vocab_size
        self.max_context = min(paper.info.limits.max_context for paper in papers.values())
        self.chips = sum(paper.chips * config.pool(role).workers for role, paper in papers.items())
        self.fleet = Fleet(self.vocab_size)
        policy = make_policy(self.fleet)
        admission = Admission(self.fleet, policy, config.max_queue, {})
        self.dispatcher = Dispatcher(self.fleet, policy, admission, "r")
        self._config = config
        self._listeners: dict[int, Listener] = {}
        self._keys = count()

        world = World(self.clock, Random(seed), self.workers, config.transfer_timeout_s, self._deliver)
        for group in plan_groups(config):
            for member in group.members:
                roles = roles_for(member.role, _ROLES, changes=config.roles_change)
                worker = SimWorker(world, member.id, group.name, roles, papers[member.role])
                self.workers[member.id] = worker
                self.fleet.add(member.id, worker.hello)
        self.clock.spawn(self._tick())

    def submit(self, job: Job, listener: Listener) -> None:
        key = next(self._keys)
        self._listeners[key] = listener
        self.dispatcher.submit(key, job, self.clock.now)
        self._act(0)

    def start_balancing(self) -> None:
        if self._config.roles_change:
            self.clock.spawn(self._balance(balance.Balancer(self._config)))

    def _tick(self) -> Process:
        for ticks in count():
            yield TICK_S
            self.dispatcher.tick(self.clock.now)
            self._act(0)
            if ticks % 20 == 0:
                for worker in self.workers.values():
                    worker.wake()

    def _balance(self, balancer: balance.Balancer) -> Process:
        while True:
            yield balance.PERIOD_S
            if change := balancer.decide(self.fleet.ready(), self.clock.now):
                worker, role = change
                self.workers[worker.address].receive(SetRole(role))

    def _deliver(self, worker: SimWorker, report: Report, apart_s: float) -> None:
        self.clock.at(self.clock.now + _WIRE_S, self._receive, worker.hello.id, report, apart_s)

    def _receive(self, address: str, report: Report, apart_s: float) -> None:
        self.dispatcher.on_report(self.fleet.workers[address], report, self.clock.now)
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
