"""The source's end of a transfer: this worker's cache, as a `Peer`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from time import monotonic

from ekiden.cache.leases import Leases, Offer
from ekiden.core.errors import TransferError
from ekiden.core.layout import CacheLayout
from ekiden.core.runner import Frame
from ekiden.worker.device import Device
from ekiden.worker.host_tier import HostTier


class Lender:
    def __init__(
        self, leases: Leases, layout: CacheLayout, device: Device, host: HostTier, wake: Callable[[], None]
    ) -> None:
        self._leases = leases
        self._frame_sizes = layout.frame_sizes
        self._device = device
        self._host = host
        self._wake = wake
        self._steps = 0
        self._news = asyncio.Event()

    def notify(self, steps: int) -> None:
        """The scheduler has run, and the device has now finished this many steps."""
        self._steps = steps
        self._news.set()
        self._news.clear()

    async def lease(self, lease_id: str, hashes: list[bytes]) -> AsyncGenerator[Offer]:
        self._leases.open(lease_id, hashes, monotonic())
        try:
            told = None
            while True:
                offer = self._leases.offer(lease_id)
                # While pages are outstanding, each step repeats the offer, as a sign of progress.
                state = (offer, None if offer.final else self._steps)
                if state == told:
                    await self._news.wait()
                else:
                    told = state
                    yield offer
        finally:
            self._leases.release(lease_id)
            self._wake()

    async def read(self, lease_id: str, first: int, count: int) -> Frame:
        if count not in self._frame_sizes:
            raise TransferError(f"a frame has one of {self._frame_sizes} pages, not {count}")
        locations = self._leases.locate(lease_id, first, count, monotonic())
        device_pages = [page for on_device, page in locations if on_device]
        if len(device_pages) == count:
            return await self._device.read(device_pages)

        from_device = None
        if device_pages:
            filler = device_pages[0]
            from_device = await self._device.read([page if here else filler for here, page in locations])
        frame = await self._host.load(locations, from_device)
        self._leases.offer(lease_id)  # if it ended meanwhile, the host pages may have been overwritten
        return frame
