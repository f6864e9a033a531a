"""The cache manager: gives sequences their pages, and shares equal prefixes among them."""

from array import array
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from ekiden.cache.pool import PagePool
from ekiden.cache.spill import Spill
from ekiden.cache.table import PageTable
from ekiden.core.runner import RunnerInfo

# A page is no use without those before it, so each is worth a little less than the last.
_WORTH_PER_PAGE = -1e-6
_CEDED_S = 300  # a page that has a copy counts as if it had been unused for this long

Run = tuple[PagePool, list[int]]


class Reservation(Enum):
    MADE = auto()
    NO_ROOM = auto()
    PROMISED = auto()  # another sequence is about to produce the next page, so waiting is cheaper


class CacheManager:
    def __init__(self, info: RunnerInfo) -> None:
        self.layout = info.identity.layout
        self.device = PagePool(info.pages)
        self.host = PagePool(info.host_pages)
        self.spill = Spill(self.device, self.host, info.window_frames * self.layout.frame_sizes[-1])
        self._promising: dict[PageTable, None] = {}

    def locate(self, hashes: Sequence[bytes]) -> list[Run]:
        """Where the first of these pages are, up to one that is in neither tier."""
        runs: list[Run] = []
        while hashes:
            pool = self.host if self.device.find(hashes[0]) is None else self.device
            if not (pages := pool.find_run(hashes)):
                break
            runs.append((pool, pages))
            hashes = hashes[len(pages) :]
        return runs

    def reserve(self, table: PageTable, length: int, reusable: int, spare_pages: int) -> Reservation:
        """Give an empty table room for `length` tokens, sharing what it can of the first `reusable`."""
        hashes = table.hashes(0, reusable - reusable % self.layout.page_size)
        hits = self.device.find_run(hashes)
        if len(hits) < len(hashes) and self._is_promised(hashes[len(hits)], table):
            return Reservation.PROMISED

        # Making room must not push out the very pages that the sequence is about to use.
        fresh = self.layout.pages_for(length) - len(hits)
        self.device.pin(hits)
        hosted = [
            page for pool, pages in self.locate(hashes[len(hits) :]) if pool is self.host for page in pages
        ]
        _appraise(self.host, hosted, table.worth)
        self.host.pin(hosted)
        fits = fresh + spare_pages <= self.device.available and self.spill.clear(fresh)
        self.host.unpin(hosted)
        if not fits:
            self.device.unpin(hits)
            return Reservation.NO_ROOM
        table.pages.extend(hits + self.device.allocate(fresh))
        table.published = len(hits)
        return Reservation.MADE

    def grow(self, table: PageTable, length: int) -> bool:
        missing = self.layout.pages_for(length) - len(table.pages)
        if 0 < missing <= self.device.available:
            table.pages.extend(self.device.allocate(missing))
            return True
        return missing <= 0

    def promise(self, table: PageTable, length: int, *, computing: bool) -> None:
        """Say that the pages for `length` tokens are on their way, in place of any earlier promise."""
        table.computing = computing
        table.promised = set(table.hashes(table.published, length))
        if table.promised:
            self._promising[table] = None

    def is_computing(self, page_hash: bytes) -> bool:
        return any(table.computing and page_hash in table.promised for table in self._promising)

    def publish(self, table: PageTable, length: int) -> None:
        """Name the pages of the first `length` tokens. One that is part full must not be written again."""
        whole = length - length % self.layout.page_size
        for end in dict.fromkeys((whole, length)):
            if hashes := table.hashes(table.published, end):
                places = slice(table.published, table.published + len(hashes))
                kept = self.device.publish(table.pages[places], hashes, lasting=end == whole)
                table.pages[places] = array("i", kept)
                table.published = places.stop
                table.promised.difference_update(hashes)
        if not table.promised:
            self._promising.pop(table, None)

    def release(self, table: PageTable) -> None:
        self._promising.pop(table, None)
        _appraise(self.device, table.pages, table.worth)
        self.device.unpin(table.pages)
        del table.pages[:]
        table.published = 0

    def cede(self, runs: Sequence[Run], now: float) -> None:
        """Pages that were lent can be pulled back, so until their next use here they are the first to go."""
        worth = now - _CEDED_S
        for pool, pages in runs:
            pool.cheapen(pages, worth + _WORTH_PER_PAGE * np.arange(len(pages)))
            worth += _WORTH_PER_PAGE * len(pages)

    def _is_promised(self, page_hash: bytes, to: PageTable) -> bool:
        return any(page_hash in table.promised and table.dawdles <= to.dawdles for table in self._promising)


def _appraise(pool: PagePool, chain: Sequence[int], worth: float) -> None:
    if len(chain):
        pool.appraise(chain, worth + _WORTH_PER_PAGE * np.arange(len(chain)))
