"""The bytes of the host-memory tier. The cache manager decides what they are."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Protocol

import numpy as np

from ekiden.cache.leases import Location
from ekiden.core.layout import CacheLayout
from ekiden.core.runner import Frame
from ekiden.worker.buffers import empty_frame


class HostTier(Protocol):
    async def store(self, pages: Sequence[int], frame: Awaitable[Frame]) -> None: ...

    async def load(self, locations: Sequence[Location], from_device: Frame | None) -> Frame:
        """A frame of pages from this tier. Those that are on the device come from `from_device`."""


class HostMemory:
    """Copies run in threads, without the GIL, so steps do not wait for them."""

    def __init__(self, layout: CacheLayout, pages: int) -> None:
        self._layout = layout
        self._pages = np.empty(layout.frame_shape(pages), layout.frame_dtype)  # resident only once written

    async def store(self, pages: Sequence[int], frame: Awaitable[Frame]) -> None:
        await asyncio.to_thread(self._pages.__setitem__, list(pages), await frame)

    async def load(self, locations: Sequence[Location], from_device: Frame | None) -> Frame:
        def gather() -> Frame:
            frame = empty_frame(self._layout, len(locations))
            pages = [0 if on_device else page for on_device, page in locations]
            np.take(self._pages, pages, axis=0, out=frame, mode="clip")  # any other mode copies twice
            if from_device is not None:
                rows = [location.on_device for location in locations]
                frame[rows] = np.asarray(from_device)[rows]
            return frame

        return await asyncio.to_thread(gather)
