"""Which device pages are copied to the host tier, and when."""

from itertools import compress
from typing import NamedTuple

from ekiden.cache.pool import PagePool
from ekiden.cache.tiers import Tiers


class Backup(NamedTuple):
    """Pages to copy. They must be read before any later step or write goes to the device."""

    device_pages: list[int]
    host_pages: list[int]
    hashes: list[bytes]


class Spill:
    """Only pages that are about to be reused are copied, so the two tiers add up rather than overlap.

    Copies queue behind steps, so room is cleared ahead, and a request seldom waits for one. Cleared
    pages stay in the cache until they are reused.
    """

    def __init__(self, tiers: Tiers, window_pages: int) -> None:
        self._ranks = tiers.ranks
        self._host = tiers.host
        self._window_pages = window_pages
        self._headroom_pages = tiers.ranks[0].size // 8
        self._copying_pages = 0
        self._untaken: list[Backup] = []

    def clear(self, device: PagePool, pages: int) -> bool:
        """Work toward `pages` device pages that can be reused with nothing lost. True once there are."""
        if not self._host.size:
            return True
        while (missing := pages - device.expendable) > 0:
            room = min(self._window_pages - self._copying_pages, self._host.available)
            if not room and not self._copying_pages:
                return True  # leases hold the whole tier, so there is nothing to wait for
            if not self._retire(device, min(missing, room)):
                return False
        return True

    def take_backups(self) -> list[Backup]:
        for device in self._ranks:
            if device.expendable < self._headroom_pages:
                self.clear(device, self._headroom_pages + self._window_pages // 2)
        backups, self._untaken = self._untaken, []
        return backups

    def finish(self, backup: Backup) -> None:
        self._copying_pages -= len(backup.hashes)
        self._host.unpin(self._host.publish(backup.host_pages, backup.hashes))

    def _retire(self, device: PagePool, count: int) -> bool:
        pages, hashes, worth = device.retire(count)
        twins = list(map(self._host.find, hashes))
        new = [twin is None for twin in twins]
        if not all(new):
            old = [twin is not None for twin in twins]
            self._host.appraise([twin for twin in twins if twin is not None], worth[old])
        if any(new):
            host_pages = self._host.allocate(sum(new))
            self._host.appraise(host_pages, worth[new])
            self._untaken.append(Backup(list(compress(pages, new)), host_pages, list(compress(hashes, new))))
            self._copying_pages += len(host_pages)
        return bool(pages)
