"""The worker loop: schedule, run, apply."""

import asyncio
from collections.abc import Awaitable
from time import monotonic

from ekiden.cache.spill import Backup
from ekiden.core.runner import Frame, Runner
from ekiden.core.step import StepResult
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.device import Device
from ekiden.worker.host_tier import HostTier
from ekiden.worker.lender import Lender
from ekiden.worker.puller import Puller
from ekiden.worker.switchboard import Switchboard
from ekiden.worker.transport import Transport

_PLANS_IN_FLIGHT = 2  # one running, and the next ready behind it
_TICK_S = 0.25  # how late a deadline may be noticed


class Engine:
    """Everything that touches the scheduler runs on one event loop, so there are no locks."""

    def __init__(self, scheduler: Scheduler, runner: Runner, transport: Transport) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._woken = asyncio.Event()
        self._device = Device(runner)
        layout = scheduler.cache.layout
        self._host = HostTier(layout, runner.info.host_pages)
        self.switchboard = Switchboard(scheduler)
        self.lender = Lender(scheduler.leases, layout, self._device, self._host, self.wake)
        self._puller = Puller(scheduler, self._device, transport, self.lender, self.wake)
        self._steps_begun = 0
        self._steps_done = 0

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Until cancelled. A device error ends it too, for the pool's contents are then unknown."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                while True:
                    await self._woken.wait()
                    self._woken.clear()
                    self._advance(tasks)
        finally:
            self._device.close()

    def _advance(self, tasks: asyncio.TaskGroup) -> None:
        scheduler, now = self._scheduler, monotonic()
        scheduler.tick(now)
        for backup in scheduler.cache.spill.take_backups():
            tasks.create_task(self._back_up(backup, self._device.read(backup.device_pages)))
        while self._steps_begun - self._steps_done < _PLANS_IN_FLIGHT and (plan := scheduler.plan(now)):
            self._steps_begun += 1
            tasks.create_task(self._apply(self._device.step(plan)))
        self._puller.obey(tasks)
        self.lender.notify(self._steps_done)
        self.switchboard.report(self._runner.compilations, self._puller.take_pulled_bytes())

    async def _apply(self, step: Awaitable[StepResult]) -> None:
        self._scheduler.apply(await step, monotonic())
        self._steps_done += 1
        self.wake()

    async def _back_up(self, backup: Backup, frame: Awaitable[Frame]) -> None:
        await self._host.store(backup.host_pages, frame)
        self._scheduler.cache.spill.finish(backup)
        self.wake()

    async def _tick(self) -> None:
        while True:
            self.wake()
            await asyncio.sleep(_TICK_S)
