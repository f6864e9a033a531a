"""Keeps the router and every group of workers running."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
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
from ekidenctl.pools.actors import RouterActor, WorkerActor
from ekidenctl.pools.resources import check_capacity, reserve
from ekidenctl.pools.roles import RoleKeeper

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 60


class Controller:
    """A failure before the first start is the config's, and fatal. After it, processes are restarted."""

    def __init__(self, live: LiveConfig, groups: list[Group]) -> None:
        self._live = live
        self._config = _with_absolute_paths(live.current)
        self._groups = groups
        self._addresses: dict[Group, list[str]] = {}
        self._router: Any = None

    async def run(self) -> None:
        check_capacity(self._config, self._groups)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_alive("the router", self._run_router))
            for group in self._groups:
                tasks.create_task(self._keep_alive(group.name, partial(self._run_group, group)))
            if self._config.roles_change:
                tasks.create_task(RoleKeeper(self._config).run(self._all_addresses))

    async def _keep_alive(self, name: str, run: Callable[[], Awaitable[None]]) -> None:
        backoff_s = 0.5
        while True:
            started = monotonic()
            try:
                await run()
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                if not self._has_started:
                    message = (
                        str(cause) if isinstance(cause, EkidenError) else f"{name} did not start: {error}"
                    )
                    raise EkidenError(message) from None
                log.warning("%s has stopped, and will be restarted: %s", name, str(cause).partition("\n")[0])
            backoff_s = (
                1 if monotonic() - started > 2 * _MAX_BACKOFF_S else min(2 * backoff_s, _MAX_BACKOFF_S)
            )
            await asyncio.sleep(backoff_s)

    async def _run_router(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        with _actor(RouterActor, {"scheduling_strategy": here}, self._live, str(Path.cwd())) as self._router:
            self._announce()
            await self._router.ended.remote()

    async def _run_group(self, group: Group) -> None:
        """When any of its processes ends, all are killed, and their hosts are given back."""
        engines = sum(len(one.hosts_of(member)) for one in self._groups for member in one.members)
        async with AsyncExitStack() as stack:
            actors = [
                stack.enter_context(_actor(WorkerActor, options, self._config, group))
                for options in await stack.enter_async_context(reserve(self._config, group))
            ]
            coordinator = await actors[0].free_address.remote()
            engines_on_host = -(-engines // len(ray.nodes()))
            starts = [actor.start.remote(engines_on_host, at, coordinator) for at, actor in enumerate(actors)]
            self._addresses[group] = list(chain(*await asyncio.gather(*starts)))
            self._announce()
            await asyncio.gather(*(actor.ended.remote() for actor in actors))

    @property
    def _has_started(self) -> bool:
        return len(self._addresses) == len(self._groups)

    def _announce(self) -> None:
        """The first time, only when all are up, so that `/ready` means the cluster that was asked for."""
        if self._has_started:
            self._router.set_addresses.remote(self._all_addresses())

    def _all_addresses(self) -> set[str]:
        return set(chain(*self._addresses.values())) if self._has_started else set()


@contextmanager
def _actor(kind: type, options: dict[str, Any], *arguments: object) -> Iterator[Any]:
    actor: Any = ray.remote(kind).options(num_cpus=0, max_concurrency=2, **options).remote(*arguments)
    try:
        yield actor
    finally:
        ray.kill(actor)


def _with_absolute_paths(config: Config) -> Config:
    """Ray's processes may have another working directory."""
    paths = {"model": config.model, "tokenizer": config.tokenizer}
    folders = {key: str(Path(path).resolve()) for key, path in paths.items() if path and Path(path).is_dir()}
    return config.model_copy(update={**folders, "served_name": config.name})
