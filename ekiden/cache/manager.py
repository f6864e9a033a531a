"""The cache manager: gives sequences their pages, and shares equal prefixes among them."""

from enum import Enum, auto
from itertools import takewhile
from typing import cast

from ekiden.cache.pool import PagePool
from ekiden.cache.spill import Spill
from ekiden.cache.table import PageTable
from ekiden.core.runner import RunnerInfo


class Reservation(Enum):
    MADE = auto()
    NO_ROOM = auto()
    PROMISED = auto()  # another sequence is about to produce the next page, so waiting is cheaper


class CacheManager:
    def __init__(self, info: RunnerInfo) -> None:
        self.layout = info.identity.layout
        self.device = PagePool(info.pages)
        self.host = PagePool(info.host_pages)
        self._promises: dict[bytes, PageTable] = {}
        self.spill = Spill(self.device, self.host, self.layout, info.limits.max_step_tokens)

    def reserve(self, table: PageTable, length: int, reusable: int, spare_pages: int) -> Reservation:
        """Give an empty table room for `length` tokens, sharing what it can of the first `reusable`."""
        hashes = table.hashes(0, reusable - reusable % self.layout.page_size)
        hits = list(takewhile(lambda page: page is not None, map(self.device.find, hashes)))
        if len(hits) < len(hashes) and hashes[len(hits)] in self._promises:
            return Reservation.PROMISED

        table.pages.extend(cast(list[int], hits))
        table.published = len(hits)
        for page in table.pages:
            self.device.pin(page)
        fresh = self.layout.pages_for(length) - len(hits)
        if fresh + spare_pages <= self.device.available and self.spill.clear(fresh):
            self.grow(table, length)
            return Reservation.MADE
        self.release(table)
        return Reservation.NO_ROOM

    def grow(self, table: PageTable, length: int) -> bool:
        missing = self.layout.pages_for(length) - len(table.pages)
        if missing > self.device.available:
            return False
        table.pages.extend(self.device.allocate() for _ in range(missing))
        return True

    def promise(self, table: PageTable, length: int, *, computing: bool) -> None:
        """Say that the pages for `length` tokens are on their way."""
        self._withdraw(table)
        table.computing = computing
        table.promised = table.hashes(table.published, length)
        for page_hash in table.promised:
            if computing or page_hash not in self._promises:
                self._promises[page_hash] = table

    def is_computing(self, page_hash: bytes) -> bool:
        table = self._promises.get(page_hash)
        return table is not None and table.computing

    def publish(self, table: PageTable, length: int) -> None:
        """Name the pages of the first `length` tokens. One that is part full must not be written again."""
        page_size = self.layout.page_size
        for index, page_hash in enumerate(table.hashes(table.published, length), table.published):
            part_full = (index + 1) * page_size > length
            table.pages[index] = self.device.publish(table.pages[index], page_hash, transient=part_full)
            table.published = index + 1
            self._promises.pop(page_hash, None)

    def release(self, table: PageTable) -> None:
        self._withdraw(table)
        # Last page first, so that it is evicted first: a page is no use without those before it.
        for page in reversed(table.pages):
            self.device.unpin(page)
        del table.pages[:]
        table.published = 0

    def locate(self, page_hash: bytes) -> tuple[PagePool, int] | None:
        for pool in (self.device, self.host):
            page = pool.find(page_hash)
            if page is not None:
                return pool, page
        return None

    def _withdraw(self, table: PageTable) -> None:
        for page_hash in table.promised:
            if self._promises.get(page_hash) is table:
                del self._promises[page_hash]
        table.promised = []
