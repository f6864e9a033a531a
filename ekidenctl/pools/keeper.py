"""Keeps one router, or one group of workers, running."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ekiden.config.live import LiveConfig
from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.core.errors import EkidenError
from ekiden.patience import until_stuck
from ekiden.rpc.draining import drain_workers
from ekidenctl.pools.actors import RouterActor, WorkerActor
from ekidenctl.pools.labels import Label
from ekidenctl.pools.resources import engines_on_node, release, reserve
from ekidenctl.scaling.steps import State, Unit

log = logging.getLogger(__name__)

_CHECK_S = 0.25
_FROZEN_S = 8
_FROZEN_AT_START_S = 120  # a library may hold Python's lock for long while it loads
_MAX_BACKOFF_S = 60

OnFailure = Callable[[str, BaseException], None]
"""Hears who failed, and why. It raises to forbid the restart."""


async def keep_router(
    live: LiveConfig,
    port: int,
    addresses: Callable[[], set[str]],
    on_failure: OnFailure,
    stopping: asyncio.Event,
) -> None:
    """On this node, and only while this process lives. Once `stopping`, until its streams have ended."""

    async def run() -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        # Copied for each start: while the file is broken, only this process knows the last good keys.
        latest = live.with_options(port=port)
        router = _spawn(RouterActor, {"scheduling_strategy": here}, latest, str(Path.cwd()))
        try:
            await router.check.remote(set(), stopping.is_set())
            while True:
                await _answers([router.check.remote(addresses(), stopping.is_set())], ready=bool(addresses()))
                await asyncio.sleep(_CHECK_S)
        except (RayError, EkidenError):
            if not stopping.is_set():
                raise
        finally:
            ray.kill(router)

    await _keep_alive(f"the router on port {port}", run, on_failure)


class GroupKeeper:
    """When any of the group's processes ends or freezes, all are killed, and start again."""

    def __init__(self, config: Config, label: Label, peers: Callable[[], list[Group]]) -> None:
        self.label = label
        self.unit = Unit(label.group, label.changes_role, monotonic())
        self.unit.outdated = label.build != Label.of(config, label.group).build
        self.addresses: set[str] = set()
        self._config, self._peers = config, peers
        self._adopted: list[Any] = []
        self._leaves = asyncio.Event()

    def adopt(self) -> bool:
        """Whether an earlier controller left all of its processes."""
        with suppress(ValueError):
            self._adopted = [ray.get_actor(f"{self.label}#{at}") for at in range(self.unit.group.hosts)]
        return bool(self._adopted)

    def leave(self) -> None:
        self.unit.state = "leaving"
        self._leaves.set()

    async def run(self, on_failure: OnFailure) -> None:
        """Until it has left. Cancelling it leaves the processes as they are."""
        async with asyncio.TaskGroup() as tasks:
            keeping = tasks.create_task(_keep_alive(self.unit.group.name, self._run_once, on_failure))
            await self._leaves.wait()
            keeping.cancel()
        try:
            await drain_workers(sorted(self.addresses), self._config.drain_timeout_s)
        except EkidenError as error:  # it was adopted, and has another secret
            log.warning("%s Its requests will start again elsewhere.", error)
        await release(str(self.label))

    async def _run_once(self) -> None:
        try:
            await self._watch(await self._start())
        except (RayError, EkidenError):
            self.addresses = set()
            self._enter("waiting")
            if self.unit.outdated:
                self.leave()
            await release(str(self.label))
            raise

    async def _start(self) -> list[Any]:
        config, group = self._config, self.unit.group
        actors, self._adopted = self._adopted, []
        if not actors:
            hosts = await reserve(config, group, str(self.label))
            actors = [_spawn(WorkerActor, options, config, group, at) for at, options in enumerate(hosts)]
        (node_id, coordinator), *_ = await asyncio.gather(*(actor.locate.remote() for actor in actors))
        self._enter("starting")
        engines = engines_on_node(config, group, node_id, self._peers())
        await asyncio.gather(*(actor.start.remote(engines, coordinator) for actor in actors))
        return actors

    async def _watch(self, actors: list[Any]) -> None:
        while True:
            led = await _answers([actor.check.remote() for actor in actors], ready=bool(self.addresses))
            if None not in led and not self.addresses:
                self.addresses = set(chain(*led))
                self._enter("ready")
            await asyncio.sleep(_CHECK_S)

    def _enter(self, state: State) -> None:
        if self.unit.state != "leaving":
            self.unit.state, self.unit.since_s = state, monotonic()


async def _keep_alive(name: str, run: Callable[[], Awaitable[None]], on_failure: OnFailure) -> None:
    backoff_s = 0.5
    while True:
        started_s = monotonic()
        try:
            return await run()
        except (RayError, EkidenError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            on_failure(name, cause)
            was_stable = monotonic() - started_s > 2 * _MAX_BACKOFF_S
            backoff_s = 1 if was_stable else min(2 * backoff_s, _MAX_BACKOFF_S)
            reason = str(cause).partition("\n")[0]
            log.warning("%s has stopped, and will be restarted in %g s: %s", name, backoff_s, reason)
        await asyncio.sleep(backoff_s)


async def _answers(calls: Sequence[Awaitable[Any]], *, ready: bool) -> list[Any]:
    limit_s = _FROZEN_S if ready else _FROZEN_AT_START_S
    answers = asyncio.gather(*calls)
    answers.add_done_callback(lambda done: done.exception())  # for one that comes after we have gone
    frozen = asyncio.create_task(until_stuck(answers.done, lambda _: limit_s))
    either: list[asyncio.Future[Any]] = [answers, frozen]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        frozen.cancel()
    if not answers.done():
        raise EkidenError(f"it has not answered for {limit_s} s")
    return answers.result()


def _spawn(kind: type, options: dict[str, Any], *arguments: object) -> Any:
    return ray.remote(kind).options(num_cpus=0, **options).remote(*arguments)
