"""The real dispatcher, switchboards and schedulers over checksum runners, with no I/O.

Every message, step result and frame is an event that waits until the test lets it happen, so a
seed picks one of all the orders that a real cluster could see.
"""

from collections import Counter, defaultdict, deque
from functools import partial
from itertools import count

import numpy as np

from decode_worker.role import DecodeRole
from ekiden.core.errors import TransferError
from ekiden.core.messages import Drain, Hello
from ekiden.core.request import Sampling, token_array
from ekiden.cost.model import Link, Links
from ekiden.scheduler.pulls import HOST_TIER, StartPull
from ekiden.scheduler.role import roles_for, shapes_for
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.switchboard import Line, Switchboard
from prefill_worker.role import PrefillRole
from router.generation import Job, JobError, Targets
from router.policy.admission import Admission
from router.policy.dispatcher import Dispatcher, Send
from router.policy.fleet import Fleet
from router.policy.placement import SloPolicy
from tests.support.checksum_runner import COSTS, VOCAB_SIZE, ChecksumRunner, checksum_info

TIMEOUT_S = 30
TOY_COSTS = COSTS._replace(links=Links(*[Link(1e-4, 1e-5)] * 3))


def toy_grammar(generated):
    """The tokens that may come next. It depends on all that has been generated, and on nothing else."""
    return range(sum(generated) % 7, VOCAB_SIZE - 1, 7)


class ToyWorker:
    def __init__(self, cluster, name, roles, info):
        self.cluster, self.name = cluster, name
        self.runner = ChecksumRunner(info, shapes_for(roles, info.limits))
        self.scheduler = Scheduler(info, roles, COSTS.step, TIMEOUT_S)
        self.switchboard = Switchboard(self.scheduler)
        self.commands, self.reports, self.results, self.backups = deque(), deque(), deque(), deque()
        self.line = self.switchboard.connect(self.reports.append)
        self.host = np.full(info.identity.layout.frame_shape(info.host_pages), 9, np.uint32)
        self.compiling = deque()
        self.pulls = {}  # id: generator
        self.pulled_pages = Counter()
        self.view = cluster.fleet.add(name, Hello(name, name, name, roles[0].name, 0, info, TOY_COSTS))
        self.advance()

    def events(self):
        queues = {self.take_command: self.commands, self.send_report: self.reports}
        queues |= {self.finish_step: self.results, self.finish_backup: self.backups}
        queues |= {self.finish_compiling: self.compiling}
        return [event for event, queue in queues.items() if queue] + [
            partial(self.continue_pull, pull_id) for pull_id in self.pulls
        ]

    def take_command(self):
        self.switchboard.receive(self.line, [self.commands.popleft()], self.cluster.now)

    def send_report(self):
        self.cluster.dispatcher.on_report(self.view, self.reports.popleft(), self.cluster.now)

    def finish_step(self):
        self.scheduler.apply(self.results.popleft()(), self.cluster.now)

    def finish_backup(self):
        backup, frame = self.backups.popleft()
        self.host[list(backup.host_pages)] = frame
        self.scheduler.cache.spill.finish(backup)

    def finish_compiling(self):
        self.scheduler.grammar_ready(self.compiling.popleft())

    def continue_pull(self, pull_id):
        try:
            next(self.pulls[pull_id])
        except (StopIteration, TransferError):
            self.break_pull(pull_id)

    def break_pull(self, pull_id):
        self.pulls.pop(pull_id).close()
        self.scheduler.pulls.end(pull_id, self.cluster.now)

    def advance(self):
        scheduler, now = self.scheduler, self.cluster.now
        scheduler.tick(now)
        for backup in scheduler.cache.spill.take_backups():
            self.backups.append((backup, self.runner.pool[backup.device_pages]))
        self.compiling += [request.id for request in scheduler.take_grammars()]
        self._constrain()
        while len(self.results) < 2 and (plan := scheduler.plan(now, self.cluster.steps)):
            self.results.append(self.runner.submit(plan))
            self._constrain()
        for order in scheduler.pulls.take_orders():
            # A stopped pull is left running, as if its frames were already on the wire.
            if isinstance(order, StartPull):
                self.pulls[order.id] = self._pull(order)
        self.switchboard.report(now, 0, {})

    def _constrain(self):
        if draws := self.scheduler.take_constrained():
            masks = {
                slot: [
                    np.isin(range(256), toy_grammar([*generated, *guesses[:at]]))
                    for at in range(1 + len(guesses))
                ]
                for slot, _, generated, guesses in draws
            }
            self.runner.constrain(
                {slot: np.packbits(mask, bitorder="little").tobytes() for slot, mask in masks.items()}
            )

    def _pull(self, pull):
        cluster, local = self.cluster, pull.source.worker == HOST_TIER
        peer = self if local else cluster.workers.get(pull.source.address)
        if peer is None:
            return
        leases, lease_id, first = peer.scheduler.leases, f"{self.name}/{pull.id}", 0
        leases.open(lease_id, pull.hashes, cluster.now)
        try:
            while peer.name in cluster.workers:
                offer = leases.offer(lease_id)
                if offer.pages > first:
                    size = self.scheduler.cache.layout.next_frame(min(2, offer.pages - first))
                    places = leases.locate(lease_id, first, size, cluster.now)
                    frame = [
                        peer.runner.read_pages([page])[0] if on else peer.host[page] for on, page in places
                    ]
                    frame = np.stack(frame)
                    yield
                    self.runner.write_pages(self.scheduler.pulls.land(pull.id, size, cluster.now), frame)
                    self.pulled_pages["host" if local else peer.name] += size
                    first += size
                elif offer.final:
                    return
                yield
        finally:
            leases.release(lease_id)

    def check_pages(self):
        """Each page is pinned exactly as often as tables, leases and backups hold it."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        holds = {pool: Counter() for pool in [*cache.tiers.ranks, cache.tiers.host]}
        for sequence in scheduler._roster.admitted.values():
            holds[sequence.table.pool].update([*sequence.table.pages, *sequence.table.snapshot])
        for pull in scheduler.pulls._pulls.values():
            if pull.snapshot:
                holds[pull.snapshot.pool].update(pull.snapshot.pages)
        for lease in scheduler.leases._leases.values():
            for pool, pages in lease.runs:
                holds[pool].update(pages)
        for backup, _ in self.backups:
            holds[cache.tiers.host].update(backup.host_pages)
        for pool, held in holds.items():
            assert {page: pins for page, pins in enumerate(pool._pins) if pins} == held
            assert pool.in_use == len(held)


class ToyCluster:
    def __init__(self, rng, prefill=1, decode=1, steps=1, max_queue=1000, remote=True, **info):
        self.rng, self.now = rng, 0.0
        self.fleet = Fleet(VOCAB_SIZE)
        self.steps = steps
        policy = SloPolicy(self.fleet, always_remote=remote)
        self.dispatcher = Dispatcher(
            self.fleet, policy, Admission(self.fleet, policy, max_queue, {}), "router"
        )
        self.workers = {}
        self.news, self.journeys = defaultdict(list), {}
        self._info = info
        self._roles = {"prefill": PrefillRole(), "decode": DecodeRole()}
        self._numbers = defaultdict(count)
        for role in ["prefill"] * prefill + ["decode"] * decode:
            self.add(role)

    def add(self, role, **info):
        name = f"{role}-{next(self._numbers[role])}"
        roles = roles_for(role, self._roles, changes=True)
        self.workers[name] = ToyWorker(self, name, roles, checksum_info(**self._info | info))
        return self.workers[name]

    def kill(self, name):
        worker = self.workers.pop(name)
        for pull in worker.pulls.values():
            pull.close()
        self.dispatcher.on_worker_lost(worker.view, self.now)
        self.settle()

    def drain(self, name):
        """As from outside: the router hears of it only by report."""
        worker = self.workers[name]
        worker.switchboard.receive(Line(None), [Drain()], self.now)
        self.settle()

    def submit(
        self, prompt, max_tokens, seed=0, stop_tokens=(), tenant="", targets=None, sampling=None, **options
    ):
        key = next(self._numbers["job"])
        job = Job(
            token_array(prompt),
            max_tokens,
            Sampling(seed=seed, **sampling or {}),
            frozenset(stop_tokens),
            tenant,
            targets or Targets(),
            **options,
        )
        self.journeys[key] = self.dispatcher.submit(key, job, self.now)
        self.settle()
        return key

    def complete(self, prompt, max_tokens, **options):
        """Run one job to its end, and give its last progress with all its tokens."""
        key = self.submit(prompt, max_tokens, **options)
        self.run()
        return self.tokens(key), self.news[key][-1]

    def tokens(self, key):
        return [token for news in self.news[key] if not isinstance(news, JobError) for token in news.tokens]

    def step(self):
        events = [event for worker in self.workers.values() for event in worker.events()]
        if events:
            self.now += 1e-4
            self.rng.choice(events)()
            self.settle()
        return bool(events)

    def run(self, until=lambda: False):
        for _ in range(100_000):
            if until() or not self.step():
                return
        raise AssertionError("the cluster does not come to rest")

    def settle(self):
        self.dispatcher.tick(self.now)
        for effect in self.dispatcher.take_effects():
            if isinstance(effect, Send):
                self.workers[effect.worker.address].commands.append(effect.command)
            else:
                self.news[effect.key].append(effect.news)
        for worker in self.workers.values():
            worker.advance()
            worker.check_pages()

    def check_at_rest(self):
        """Nothing is held anywhere, and the router's index is exactly the workers' caches."""
        assert not self.dispatcher._legs.by_id
        assert not self.dispatcher._admission._unanswered
        assert not self.dispatcher._flights
        assert not self.dispatcher._recovery._cases
        for worker in self.workers.values():
            cache = worker.scheduler.cache
            assert worker.view.load == worker.scheduler.load(0) == type(worker.view.load)()
            assert worker.view.sequences == cache.tiers.host.in_use == 0
            assert not cache._promising
            assert not worker.switchboard._owners
            index = worker.view.index
            assert index._tiers == [set(pool._pages) for pool in [*cache.tiers.ranks, cache.tiers.host]]
            assert not index.computing


def prompt_of(length, first=0):
    return [(first + 3 * index) % 100 for index in range(length)]


def computed(cluster):
    return {name: worker.runner.computed_tokens for name, worker in cluster.workers.items()}
