"""The worker loop: schedule, run, apply."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from itertools import count
from time import monotonic

from ekiden.cache.spill import Backup
from ekiden.core.runner import Frame, Runner
from ekiden.core.step import StepResult
from ekiden.cost.model import Costs
from ekiden.scheduler.role import Role
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.constraints import Constraints
from ekiden.worker.device import Device
from ekiden.worker.host_tier import HostMemory, HostTier
from ekiden.worker.lender import Lender
from ekiden.worker.puller import Puller
from ekiden.worker.switchboard import Switchboard
from ekiden.worker.transport import Transport
from ekiden.worker.watchdog import watch_device

_TICK_S = 0.25  # how late a deadline may be noticed
_TICKS_PER_BEAT = 4
_QUIET_TICKS = 3  # time for the last reports to leave, and for a request that was on its way to arrive


@dataclass(frozen=True, slots=True)
class Equipment:
    runner: Runner
    transport: Transport
    roles: Sequence[Role]  # those that the runner has compiled; it starts in the first
    costs: Costs
    host_tier: HostTier | None = None  # by default, real memory
    plan_s: float = 0  # how long a plan of several steps may be


class Engine:
    """Everything that touches the scheduler runs on one event loop, so there are no locks."""

    def __init__(self, scheduler: Scheduler, equipment: Equipment, tokenizer: str) -> None:
        self._scheduler = scheduler
        self._runner = runner = equipment.runner
        self._plan_s = equipment.plan_s
        self._woken = asyncio.Event()
        self._device = Device(runner)
        layout = scheduler.cache.layout
        self._host = equipment.host_tier or HostMemory(layout, runner.info.host_pages)
        self.switchboard = Switchboard(scheduler)
        self.lender = Lender(scheduler.leases, layout, self._device, self._host, self.wake)
        self._puller = Puller(scheduler, self._device, equipment.transport, self.lender, self.wake)
        self._constraints = Constraints(scheduler, tokenizer, self.wake)
        self._alarm: asyncio.TimerHandle | None = None
        self._steps: asyncio.Queue[Awaitable[StepResult]] = asyncio.Queue()
        self._steps_done = 0

    def wake(self) -> None:
        self._woken.set()

    async def drain(self) -> None:
        """Returns when nothing is held for any request."""
        self.switchboard.draining = True
        self.wake()
        quiet = 0
        while quiet < _QUIET_TICKS or len(self._scheduler.leases):
            await asyncio.sleep(_TICK_S)
            load = self._scheduler.load(monotonic())
            quiet = 0 if load.running or load.waiting else quiet + 1

    async def run(self, worker_id: str, hang_timeout_s: float) -> None:
        """Until cancelled. A device that fails or hangs ends it too: the pool's contents are then unknown."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                tasks.create_task(self._apply_steps())
                tasks.create_task(watch_device(worker_id, self._device, hang_timeout_s))
                while True:
                    await self._woken.wait()
                    self._woken.clear()
                    self._advance(tasks)
        finally:
            self._device.close()

    def _advance(self, tasks: asyncio.TaskGroup) -> None:
        scheduler, now = self._scheduler, monotonic()
        self._constraints.update()
        scheduler.tick(now)
        for backup in scheduler.cache.spill.take_backups():
            parts = scheduler.cache.layout.frames(len(backup.hashes))
            frames = [
                (backup.host_pages[part], self._device.read(backup.device_pages[part])) for part in parts
            ]
            tasks.create_task(self._back_up(backup, frames))
        self._plan(now)
        self._puller.obey(tasks)
        self.lender.notify(self._steps_done)
        self.switchboard.report(now, self._runner.compilations, self._puller.take_pulled_bytes())

    def _plan(self, now: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._constrain()
        while (when_s := self._scheduler.pacer.next_plan_s(now)) is not None:
            if when_s > now:
                self._alarm = asyncio.get_running_loop().call_later(when_s - now, self.wake)
                return
            if not (plan := self._scheduler.plan(now, self._scheduler.pacer.steps_within(self._plan_s))):
                return
            expected_s = self._scheduler.pacer.free_s(now) - now
            self._steps.put_nowait(self._device.step(plan, expected_s))
            self._constrain()

    def _constrain(self) -> None:
        if make_masks := self._constraints.take_masks():
            self._device.constrain(make_masks)

    async def _apply_steps(self) -> None:
        """One task takes them all. With a task each, two steps that had both ended could swap places."""
        while True:
            result = await (await self._steps.get())
            self._constraints.tell_problems()
            self._scheduler.apply(result, monotonic())
            self._steps_done += 1
            self.wake()

    async def _back_up(self, backup: Backup, frames: Sequence[tuple[list[int], Awaitable[Frame]]]) -> None:
        await asyncio.gather(*(self._host.store(pages, frame) for pages, frame in frames))
        self._scheduler.cache.spill.finish(backup)
        self.wake()

    async def _tick(self) -> None:
        for ticks in count():
            if ticks % _TICKS_PER_BEAT == 0:
                self.switchboard.beat()
            self.wake()
            await asyncio.sleep(_TICK_S)
