"""Carries the balancer's decisions to live workers."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from ekiden.config.schema import Config
from ekiden.core.messages import CacheChanges, Hello, Report, SetRole
from ekidenctl.balance import PERIOD_S, Balancer
from router.link import Links
from router.policy.worker import Worker

log = logging.getLogger(__name__)


class RoleKeeper:
    """It listens to the workers as a router does, and sends no requests."""

    def __init__(self, config: Config) -> None:
        self._balancer = Balancer(config)
        self._workers: dict[str, Worker] = {}
        self._links = Links(self)

    async def run(self, addresses: Callable[[], set[str]]) -> None:
        async def discover() -> set[str]:
            return addresses()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._links.run(discover))
            while True:
                await asyncio.sleep(PERIOD_S)
                if change := self._balancer.decide(list(self._workers.values()), monotonic()):
                    worker, role = change
                    log.info("%s becomes a %s worker", worker.id, role)
                    self._links.send(worker.address, SetRole(role))

    def on_hello(self, address: str, hello: Hello) -> bool:
        self._workers[address] = Worker(address, hello)
        return True

    def on_report(self, address: str, report: Report) -> None:
        self._workers[address].note_report(replace(report, device=CacheChanges(), host=CacheChanges()))

    def on_lost(self, address: str) -> None:
        del self._workers[address]
