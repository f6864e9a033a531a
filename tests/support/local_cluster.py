"""Real worker servers, gRPC sockets and the router's cluster, on one event loop in the test's process."""

import asyncio
import threading
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry

from decode_worker.role import DecodeRole
from ekiden.config.schema import Config
from ekiden.core.messages import Load
from ekiden.core.request import Sampling, token_array
from ekiden.worker.door import Door
from ekiden.worker.engine import Equipment
from ekiden.worker.server import WorkerServer
from kvtransfer.grpc_transport import GrpcTransport
from prefill_worker.role import PrefillRole
from router.cluster import Cluster
from router.generation import Job
from tests.support.checksum_runner import COSTS, VOCAB_SIZE, ChecksumRunner, checksum_info
from tests.support.processes import are_idle

ROLES = {"prefill": PrefillRole(), "decode": DecodeRole()}


def checksum_runner(role, **info):
    info = checksum_info(**info)
    return ChecksumRunner(info, ROLES[role].shapes(info.limits))


class GatedRunner(ChecksumRunner):
    """Steps that reach token `gate_at` do not end until `gate` is set, so a stream is surely under way."""

    def __init__(self, role, gate_at, **info):
        info = checksum_info(**info)
        super().__init__(info, ROLES[role].shapes(info.limits))
        self.gate, self.at_gate, self._gate_at = threading.Event(), False, gate_at

    def submit(self, plan):
        result = super().submit(plan)
        if all(span.start + span.length < self._gate_at for span in plan.spans):
            return result
        self.at_gate = True
        return lambda: self.gate.wait() and result()


async def eventually(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class LocalCluster:
    def __init__(self, vocab_size, timeout_s):
        self.registry = CollectorRegistry()
        self.router = Cluster(Config(remote_prefill="always"), vocab_size, self.registry)
        self.schedulers, self.addresses, self.tasks, self._runners = {}, {}, {}, {}
        self._vocab_size, self._timeout_s = vocab_size, timeout_s
        self.tasks["router"] = asyncio.create_task(self.router.run(self._discover))

    async def second_router(self):
        """Gives another router for the same workers, once it is ready."""
        router = Cluster(Config(), self._vocab_size, CollectorRegistry())
        self.tasks["second router"] = asyncio.create_task(router.run(self._discover))
        await eventually(lambda: len(router.describe_workers()) == len(self.addresses))
        return router

    async def add(self, name, runner, transport=None, hang_timeout_s=60, tokenizer="", plan_s=0):
        """The name starts with the role, as in "decode-0". Call `connected` after the last."""
        server = WorkerServer(name, name, Door("127.0.0.1", [0]), tokenizer)
        roles = [ROLES[name.partition("-")[0]]]
        equipment = Equipment(runner, transport or GrpcTransport(), roles, COSTS, plan_s=plan_s)
        self.tasks[name] = asyncio.create_task(server.run(equipment, self._timeout_s, hang_timeout_s))
        self._runners[name] = runner
        await server.started.wait()
        self.addresses[name], self.schedulers[name] = server.address, server.scheduler

    async def connected(self):
        await eventually(lambda: len(self.router.describe_workers()) == len(self.addresses))

    async def stop(self, name):
        self.addresses.pop(name, None)
        self.schedulers.pop(name, None)
        task = self.tasks.pop(name)
        task.cancel()
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        if isinstance(runner := self._runners.pop(name, None), GatedRunner):
            runner.gate.set()  # or its thread would keep the tests from ending
        if isinstance(outcome, Exception):
            raise outcome

    def generate(self, prompt, max_tokens, sampling=None, tenant="", router=None):
        return (router or self.router).generate(
            Job(token_array(prompt), max_tokens, sampling or Sampling(), frozenset(), tenant)
        )

    async def complete(self, prompt, max_tokens, **options):
        return await self.finish(self.generate(prompt, max_tokens, **options))

    async def finish(self, generation):
        """The tokens still to come, and the last progress."""
        tokens = []
        try:
            async with asyncio.timeout(60):
                while True:
                    progress = await generation.next()
                    tokens += progress.tokens
                    if progress.finish:
                        return tokens, progress
        finally:
            generation.close()

    async def close(self):
        for name in list(self.tasks):
            await self.stop(name)

    async def idle(self):
        await eventually(lambda: all(scheduler.load(0) == Load() for scheduler in self.schedulers.values()))

    async def pulled_bytes(self, transport):
        """Counts arrive by report, so it waits for the report that says that the last pull is over."""
        await eventually(lambda: are_idle(self.router.describe_workers()))
        return self.registry.get_sample_value("ekiden_kv_transfer_bytes_total", {"transport": transport}) or 0

    async def _discover(self):
        await eventually(lambda: self.addresses)
        return set(self.addresses.values())


@asynccontextmanager
async def local_cluster(runners, transports=None, timeout_s=30, tokenizer=""):
    """`runners` and `transports` are by worker name. On leaving, no page or lease may be left."""
    vocab_size = next((runner.info.identity.vocab_size for runner in runners.values()), VOCAB_SIZE)
    cluster = LocalCluster(vocab_size, timeout_s)
    try:
        for name, runner in runners.items():
            await cluster.add(name, runner, (transports or {}).get(name), tokenizer=tokenizer)
        await cluster.connected()
        yield cluster
        await cluster.idle()
    finally:
        await cluster.close()
