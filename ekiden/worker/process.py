"""A worker process: claims devices, builds an engine for each of its workers, and serves them."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.console import settle_garbage_collector
from ekiden.core.runner import Runner
from ekiden.core.settings import RoleName
from ekiden.runner.build import build_runner
from ekiden.runner.devices import claim_devices
from ekiden.scheduler.role import Role
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.server import WorkerServer
from ekiden.worker.transport import Transport

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Parts:
    """What the packages above this one supply."""

    roles: Mapping[RoleName, Role]
    transports: Callable[[Config, Group], Mapping[str, Transport]]  # by worker id


@dataclass(frozen=True, slots=True)
class Site:
    """Where a process runs."""

    host: str
    port: int  # of its first worker; the others count up. 0 takes any free ports.
    engines_on_host: int


async def serve_group(
    config: Config, group: Group, site: Site, parts: Parts, on_ready: Callable[[list[str]], object]
) -> None:
    """Serve until cancelled. `on_ready` gets the workers' addresses once everything is compiled."""
    servers = [
        WorkerServer(member.id, site.host, site.port and site.port + index)
        for index, member in enumerate(group.members)
    ]
    runners = await _in_background(partial(_build_runners, config, group, site, parts))
    transports = parts.transports(config, group)
    settle_garbage_collector()
    async with asyncio.TaskGroup() as tasks:
        for member, server, runner in zip(group.members, servers, runners, strict=True):
            scheduler = Scheduler(runner.info, parts.roles[member.role], config.transfer_timeout_s)
            tasks.create_task(server.run(scheduler, runner, transports[member.id]))
            await server.started.wait()
            log.info("%s: ready at %s", member.id, server.address)
        on_ready([server.address for server in servers])


def _build_runners(config: Config, group: Group, site: Site, parts: Parts) -> list[Runner]:
    devices = claim_devices(config.hardware, group.devices)
    runners: list[Runner] = []
    for member in group.members:
        own, devices = devices[: member.devices], devices[member.devices :]
        settings = config.engine_settings(member.role, site.engines_on_host)
        progress = partial(log.info, "%s: %s", member.id)
        runners.append(build_runner(settings, own, parts.roles[member.role].shapes, progress))
    return runners


async def _in_background(work: Callable[[], T]) -> T:
    """In a daemon thread, so that Ctrl-C need not wait for the compiler."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
