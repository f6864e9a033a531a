"""Connects the policy to the world: HTTP requests on one side, workers' links on the other."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import count
from time import monotonic
from uuid import uuid4

from prometheus_client import CollectorRegistry

from ekiden.config.schema import Config
from ekiden.core.messages import Hello, Report
from ekiden.core.request import Logprobs
from ekiden.cost.model import PRICES
from router.generation import Job, JobError, Journey, Progress
from router.link import Links
from router.metrics import ClusterMetrics
from router.policy.admission import Admission
from router.policy.dispatcher import TICK_S, Dispatcher, Send
from router.policy.fleet import Fleet
from router.policy.placement import SloPolicy

log = logging.getLogger(__name__)


class Mailbox:
    """A job's news. What the client has not read yet is merged, so it holds at most the job's tokens."""

    def __init__(self, journey: Journey, close: Callable[[], None]) -> None:
        self.journey = journey
        self.close = close
        self.has_begun = False
        self._unread: Progress | None = None
        self._merged: tuple[list[int], list[Logprobs]] | None = None
        self._error: JobError | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None  # lighter than an event, and it runs for every token

    def put(self, news: Progress | JobError) -> None:
        self.has_begun = True
        if isinstance(news, JobError):
            self._error = news
        elif self._unread is None:
            self._unread = news
        else:
            tokens, logprobs = self._merged = self._merged or (
                [*self._unread.tokens],
                [*self._unread.logprobs],
            )
            tokens += news.tokens
            logprobs += news.logprobs
            self._unread = news._replace(tokens=tokens, logprobs=logprobs)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def next(self) -> Progress:
        while self._unread is None:
            if self._error:
                raise self._error
            self._reader = self._loop.create_future()
            await self._reader
        progress, self._unread, self._merged = self._unread, None, None
        return progress


class Cluster:
    """The API's `Backend`."""

    def __init__(self, config: Config, vocab_size: int, registry: CollectorRegistry) -> None:
        self._fleet = Fleet(vocab_size)
        policy = SloPolicy(self._fleet, always_remote=config.remote_prefill == "always")
        self._admission = Admission(self._fleet, policy, config.max_queue, _shares(config))
        self._dispatcher = Dispatcher(
            self._fleet, policy, self._admission, uuid4().hex[:12], config.restart_wait_s
        )
        self._metrics = ClusterMetrics(registry, self._fleet)
        self._links = Links(self)
        self._mailboxes: dict[int, Mailbox] = {}
        self._keys = count()
        self._has_been_ready = False

    async def run(self, discover: Callable[[], Awaitable[set[str]]]) -> None:
        """Until cancelled. `discover` gives the workers' addresses."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._links.run(discover))
            while True:
                await asyncio.sleep(TICK_S)
                self._dispatcher.tick(monotonic())
                self._act()

    def reconfigure(self, config: Config) -> None:
        self._admission.configure(config.max_queue, _shares(config))

    @property
    def unready_reason(self) -> str | None:
        """While a decode worker restarts, prefill workers decode."""
        if not self._fleet.ready(None if self._has_been_ready else "decode"):
            problems = [
                f" {w.id} is not used: {w.problem}." for w in self._fleet.workers.values() if w.problem
            ]
            problems += [f" {at} refuses this router: {why}." for at, why in self._links.refusals.items()]
            return "No decode worker is ready." + "".join(problems)
        self._has_been_ready = self._has_been_ready or self._links.all_tried
        return None if self._has_been_ready else "Still connecting to the workers."

    @property
    def max_context(self) -> int:
        return min((worker.hello.info.limits.max_context for worker in self._fleet.ready()), default=0)

    @property
    def waiting(self) -> int:
        return self._dispatcher.waiting

    def generate(self, job: Job) -> Mailbox:
        key = next(self._keys)
        journey = self._dispatcher.submit(key, job, monotonic())
        self._mailboxes[key] = mailbox = Mailbox(journey, lambda: self._close(key))
        self._act()
        return mailbox

    def drain(self, worker_id: str) -> None:
        for worker in self._fleet.ready():
            if worker.id == worker_id:
                self._dispatcher.drain(worker)
        self._act()

    def describe_workers(self) -> list[dict[str, object]]:
        return [
            {
                "id": worker.id,
                "role": worker.role,
                "state": worker.state,
                "problem": worker.problem or None,
                "address": worker.address,
                "pid": worker.hello.pid,
                "running": worker.reported.running,
                "waiting": worker.reported.waiting,
                "unanswered": worker.unanswered,
                "leases": worker.reported.leases,
                "pages_in_use": worker.reported.pages_in_use,
                "pages": worker.hello.info.pages,
                "host_pages": worker.hello.info.host_pages,
                "compilations": worker.compilations,
                "weights": worker.hello.info.identity.weights,
                "step_costs": dict(zip(worker.costs._fields[:PRICES], worker.own_costs, strict=False)),
            }
            for worker in sorted(self._fleet.workers.values(), key=lambda worker: worker.id)
        ]

    def on_hello(self, address: str, hello: Hello) -> bool:
        if any(worker.hello.epoch == hello.epoch for worker in self._fleet.workers.values()):
            return False  # the same worker, at a second address
        worker = self._fleet.add(address, hello)
        if worker.problem:
            log.error("%s is not used: %s", worker.id, worker.problem)
        else:
            log.info("%s joined from %s", worker.id, address)
        return True

    def on_report(self, address: str, report: Report) -> None:
        self._metrics.count(report)
        self._dispatcher.on_report(self._fleet.workers[address], report, monotonic())
        self._act()

    def on_lost(self, address: str) -> None:
        worker = self._fleet.workers[address]
        log.info("%s left", worker.id)
        self._dispatcher.on_worker_lost(worker, monotonic())
        self._act()

    def _close(self, key: int) -> None:
        if self._mailboxes.pop(key, None):
            self._dispatcher.cancel(key)
            self._act()

    def _act(self) -> None:
        """Readers wake in the order of their news, and a first token should not wait for a step's others."""
        later = []
        for effect in self._dispatcher.take_effects():
            if isinstance(effect, Send):
                self._links.send(effect.worker.address, effect.command)
            elif (mailbox := self._mailboxes[effect.key]).has_begun:
                later.append((mailbox, effect.news))
            else:
                mailbox.put(effect.news)
        for mailbox, news in later:
            mailbox.put(news)


def _shares(config: Config) -> dict[str, float]:
    return {name: tenant.share for name, tenant in config.tenants.items()}
