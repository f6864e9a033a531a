"""The receiver's end of a transfer: carries out the scheduler's pulls."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing
from time import monotonic
from uuid import uuid4
from weakref import WeakValueDictionary

from ekiden.console import first_error
from ekiden.core.errors import TransferError
from ekiden.core.runner import Frame
from ekiden.scheduler.pulls import HOST_TIER, StartPull
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.device import Device
from ekiden.worker.transport import Peer, Transport

log = logging.getLogger(__name__)


class Puller:
    """Frames are read several at a time, and land in order, so what has landed is always a prefix."""

    def __init__(
        self, scheduler: Scheduler, device: Device, transport: Transport, own: Peer, wake: Callable[[], None]
    ) -> None:
        self._pulls = scheduler.pulls
        self._layout = scheduler.cache.layout
        self._device = device
        self._transport = transport
        self._own = own
        self._wake = wake
        self._window_frames = scheduler.info.window_frames
        # A window for each peer bounds memory, and one that stalls holds up no other.
        self._windows: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._pulled_bytes: Counter[str] = Counter()

    def obey(self, tasks: asyncio.TaskGroup) -> None:
        for order in self._pulls.take_orders():
            if isinstance(order, StartPull):
                self._tasks[order.id] = tasks.create_task(self._run(order))
            elif task := self._tasks.pop(order.id, None):
                task.cancel()

    def take_pulled_bytes(self) -> Counter[str]:
        pulled, self._pulled_bytes = self._pulled_bytes, Counter()
        return pulled

    async def _run(self, pull: StartPull) -> None:
        source = pull.source
        try:
            peer, link = (self._own, "host") if source.worker == HOST_TIER else self._transport.reach(source)
            await self._pull(pull, peer, link)
        except* TransferError as failures:
            if self._pulls.is_wanted(pull.id):  # one whose request was cancelled has not failed
                cause = first_error(failures)
                log.warning("pull from %s failed, so its pages are recomputed: %s", source.worker, cause)
        self._tasks.pop(pull.id, None)
        self._pulls.end(pull.id, monotonic())
        self._wake()

    async def _pull(self, pull: StartPull, peer: Peer, link: str) -> None:
        lease_id = uuid4().hex
        window = self._windows.setdefault(pull.source.worker, asyncio.Semaphore(self._window_frames))

        async def move(first: int, count: int, turn: asyncio.Event, landed: asyncio.Event) -> None:
            frame: Frame = await peer.read(lease_id, first, count)
            await turn.wait()
            written = self._device.write(self._pulls.land(pull.id, count, monotonic()), frame)
            self._pulled_bytes[link] += count * self._layout.page_bytes
            landed.set()
            await written

        asked = 0
        turn = asyncio.Event()
        turn.set()
        async with aclosing(peer.lease(lease_id, pull.hashes)) as offers, asyncio.TaskGroup() as moves:
            async for offer in offers:
                self._pulls.renew(pull.id, monotonic())
                while (ready := min(offer.pages, len(pull.hashes)) - asked) > 0:
                    count, landed = self._layout.next_frame(ready), asyncio.Event()
                    await window.acquire()
                    task = moves.create_task(move(asked, count, turn, landed))
                    task.add_done_callback(lambda _: window.release())
                    asked, turn = asked + count, landed
                if offer.final:
                    break
