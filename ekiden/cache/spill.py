"""Which device pages are copied to the host tier, and when."""

from typing import NamedTuple

from ekiden.cache.pool import PagePool
from ekiden.core.layout import CacheLayout


class Backup(NamedTuple):
    """One frame to copy. Its read must go to the device before any later step or write."""

    device_pages: tuple[int, ...]
    host_pages: tuple[int, ...]
    hashes: tuple[bytes, ...]


class Spill:
    """Only pages that are about to be reused are copied, so the two tiers add up rather than overlap.

    Some room is always cleared ahead, so that neither a step nor a small request waits for a copy.
    """

    def __init__(self, device: PagePool, host: PagePool, layout: CacheLayout, step_tokens: int) -> None:
        self._device = device
        self._host = host
        self._layout = layout
        self._frame_pages = layout.frame_sizes[-1]
        self._window_pages = layout.frames_in_flight(step_tokens) * self._frame_pages
        self._headroom_pages = min(device.size // 8, self._window_pages)
        self._copying_pages = 0
        self._untaken: list[tuple[int, int, bytes]] = []

    def clear(self, pages: int) -> bool:
        """Work toward `pages` device pages that can be reused with nothing lost. True once there are."""
        if not self._host.size:
            return True
        while self._device.expendable < pages and self._copying_pages < self._window_pages:
            if self._copying_pages and not self._host.available:
                break  # the tier is smaller than the window
            retired = self._device.retire()
            if retired is None:
                break
            page, page_hash = retired
            if (twin := self._host.find(page_hash)) is not None:
                self._host.pin(twin)  # with the next line, makes it the most recently used
                self._host.unpin(twin)
            elif self._host.available:
                self._untaken.append((page, self._host.allocate(), page_hash))
                self._copying_pages += 1
        return self._device.expendable >= pages

    def take_backups(self) -> list[Backup]:
        if self._device.expendable < self._headroom_pages:
            self.clear(
                self._headroom_pages + min(self._headroom_pages, self._frame_pages)
            )  # a frame at a time
        backups = []
        while self._untaken:
            count = self._layout.next_frame(len(self._untaken))
            backups.append(Backup(*zip(*self._untaken[:count], strict=True)))
            del self._untaken[:count]
        return backups

    def finish(self, backup: Backup) -> None:
        self._copying_pages -= len(backup.hashes)
        for page, page_hash in zip(backup.host_pages, backup.hashes, strict=True):
            self._host.unpin(self._host.publish(page, page_hash))
