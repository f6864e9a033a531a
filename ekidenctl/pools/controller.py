"""The one party that decides which workers run, and in what role."""

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path
from time import monotonic

from ray.exceptions import RaySystemError
from ray.util.placement_group import get_placement_group, placement_group

from ekiden.config.live import LiveConfig
from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.core.errors import EkidenError
from ekiden.core.messages import SetRole
from ekiden.rpc.credentials import cluster_secret
from ekidenctl.pools.capacity import check_chips, check_memory
from ekidenctl.pools.keeper import GroupKeeper, keep_router
from ekidenctl.pools.labels import Label, namespace
from ekidenctl.pools.resources import SliceOrders, labels_in_use, release
from ekidenctl.pools.watch import Watch
from ekidenctl.scaling.autoscaler import PERIOD_S, Autoscaler
from ekidenctl.scaling.steps import Add, Remove, Unit, steps_toward
from router.policy.worker import Worker

log = logging.getLogger(__name__)

_LOCK = "controller"
_ADOPTION_TURNS = 100  # of 0.1 s, for adopted workers to say what they are doing


class Controller:
    """A failure before the first start is the config's, and fatal. After it, processes are restarted."""

    def __init__(self, live: LiveConfig) -> None:
        self._live = live
        self._config = _for_workers(live.current)
        self._keepers: dict[Unit, GroupKeeper] = {}
        self._watch = Watch()
        self._orders = SliceOrders()
        self._tasks = asyncio.TaskGroup()
        self._stopping = asyncio.Event()
        self._has_started = False
        self._interrupted = False

    async def run(self) -> None:
        """On a cluster that it has joined, the workers go on without it, unless it is stopped by Ctrl-C."""
        self._check_capacity(self._config)
        await self._wait_for_turn()
        loop, main = asyncio.get_running_loop(), asyncio.current_task()
        assert main
        loop.add_signal_handler(signal.SIGINT, self._interrupt, main)
        loop.add_signal_handler(signal.SIGTERM, self._stopping.set)
        try:
            async with self._tasks as tasks:
                tasks.create_task(self._watch.links.run(self._discover))
                tasks.create_task(self._control())
                await self._run_routers()
                main.cancel()
        except* EkidenError:
            self._interrupted = not self._has_started
            raise
        finally:
            if self._interrupted or self._config.ray_address is None:
                await asyncio.gather(*(release(str(keeper.label)) for keeper in self._keepers.values()))

    def _interrupt(self, main: asyncio.Task[None]) -> None:
        self._interrupted = True
        if not main.cancelling():
            main.cancel()

    async def _run_routers(self) -> None:
        """Until SIGTERM, and then until their streams have ended."""
        async with asyncio.TaskGroup() as routers:
            for port in range(self._config.port, self._config.port + self._config.routers):
                keeping = keep_router(self._live, port, self._announced, self._on_failure, self._stopping)
                routers.create_task(keeping)
            await self._stopping.wait()

    async def _control(self) -> None:
        await self._adopt()
        autoscaler = Autoscaler(self._config, self._keepers, monotonic())
        self._tasks.create_task(self._follow_edits(autoscaler))
        while True:
            self._decide(autoscaler)
            await asyncio.sleep(PERIOD_S)

    async def _wait_for_turn(self) -> None:
        """The lock is a name in Ray, which is freed when its holder ends."""
        while True:
            with suppress(RaySystemError):
                placement_group([{"node:__internal_head__": 0.001}], name=_LOCK)
                return
            log.warning("Another controller runs these workers. Waiting for it to end.")
            with suppress(ValueError):
                while get_placement_group(_LOCK):  # noqa: ASYNC110
                    await asyncio.sleep(1)

    async def _adopt(self) -> None:
        for label in filter(None, map(Label.parse, sorted(labels_in_use()))):
            if label.namespace != namespace(self._config):
                continue
            keeper = GroupKeeper(self._config, label, self._groups)
            if keeper.adopt():
                self._keep(keeper)
            else:
                await release(str(label))
        for _ in range(_ADOPTION_TURNS):
            if all(len(self._workers_of(unit)) == len(unit.roles) for unit in self._keepers):
                break
            await asyncio.sleep(0.1)
        for unit in self._keepers:
            log.info("%s is adopted%s", unit.group.name, ", and will be replaced" * unit.outdated)
            self._has_started |= unit.state == "ready"
            for member, worker in self._workers_of(unit).items():
                unit.roles[member] = worker.role

    async def _follow_edits(self, autoscaler: Autoscaler) -> None:
        async for edit in self._live.changes():
            config = _for_workers(edit)
            try:
                self._check_capacity(config)
            except EkidenError as error:
                log.error("The pools cannot follow that edit, and stay as they are: %s", error)
                continue
            self._config = config
            autoscaler.configure(config, monotonic())

    def _check_capacity(self, config: Config) -> None:
        check_chips(config, self._groups())
        if config.ray_address is None:
            more = config.most_workers - sum(len(unit.roles) for unit in self._keepers)
            check_memory(more, [worker.hello.pid for worker in self._watch.workers.values()])

    def _decide(self, autoscaler: Autoscaler) -> None:
        now = monotonic()
        for unit, keeper in self._keepers.items():
            workers = self._workers_of(unit).values()
            unit.sequences = sum(worker.sequences for worker in workers)
            if unit.state == "ready" and any(worker.state == "draining" for worker in workers):
                log.info("%s was drained, and is replaced", unit.group.name)
                keeper.leave()
        wanted = autoscaler.decide(list(self._watch.workers.values()), now)
        for step in steps_toward(self._config, wanted, self._keepers, now):
            if isinstance(step, Add):
                log.info("Starting %s", step.group.name)
                self._keep(GroupKeeper(self._config, Label.of(self._config, step.group), self._groups))
            elif isinstance(step, Remove):
                log.info("Draining and removing %s", step.unit.group.name)
                self._keepers[step.unit].leave()
            else:
                log.info("%s becomes a %s worker", step.unit.group.members[step.member].id, step.role)
                step.unit.roles[step.member] = step.role
        self._orders.update(self._config, self._keepers)
        for unit in self._keepers:
            for member, worker in self._workers_of(unit).items():
                if worker.role != unit.roles[member]:  # after a restart too
                    self._watch.links.send(worker.address, SetRole(unit.roles[member]))

    def _keep(self, keeper: GroupKeeper) -> None:
        async def run() -> None:
            await keeper.run(self._on_failure)
            del self._keepers[keeper.unit]

        self._keepers[keeper.unit] = keeper
        self._tasks.create_task(run())

    def _on_failure(self, name: str, cause: BaseException) -> None:
        if self._announced() or self._has_started:
            return
        if isinstance(cause, EkidenError):
            raise EkidenError(str(cause)) from None
        if self._config.ray_address is None:  # elsewhere, a node may simply have been taken away
            raise EkidenError(f"{name} did not start: {cause}") from None

    def _workers_of(self, unit: Unit) -> dict[int, Worker]:
        """Those that are heard from, by their place in the group."""
        heard = filter(None, map(self._watch.workers.get, self._keepers[unit].addresses))
        by_id = {worker.id: worker for worker in heard}
        return {at: by_id[member.id] for at, member in enumerate(unit.group.members) if member.id in by_id}

    def _groups(self) -> list[Group]:
        return [unit.group for unit in self._keepers]

    async def _discover(self) -> set[str]:
        return self._addresses()

    def _addresses(self) -> set[str]:
        return {address for keeper in self._keepers.values() for address in keeper.addresses}

    def _announced(self) -> set[str]:
        """The first time, only when all are up, so that `/ready` means the cluster that was asked for."""
        self._has_started |= {unit.state for unit in self._keepers} == {"ready"}
        return self._addresses() if self._has_started else set()


def _for_workers(config: Config) -> Config:
    """Ray's processes may have another working directory, and another home."""
    paths = {"model": config.model, "tokenizer": config.tokenizer}
    folders = {key: str(Path(path).resolve()) for key, path in paths.items() if path and Path(path).is_dir()}
    return config.model_copy(update={**folders, "cluster_secret": cluster_secret(config)})
