"""The cache manager: gives sequences their pages, and shares equal prefixes among them."""

from array import array
from enum import Enum, auto

from ekiden.cache.snapshots import Snapshots
from ekiden.cache.spill import Spill
from ekiden.cache.table import PageTable
from ekiden.cache.tiers import Tiers, appraise
from ekiden.core.hashing import shared_pages
from ekiden.core.runner import RunnerInfo


class Reservation(Enum):
    MADE = auto()
    NO_ROOM = auto()
    PROMISED = auto()  # another sequence is about to produce what comes next, so waiting is cheaper


class CacheManager:
    def __init__(self, info: RunnerInfo) -> None:
        self.layout = info.identity.layout
        self.tiers = Tiers(info)
        self.spill = Spill(self.tiers, info.window_frames * self.layout.frame_sizes[-1])
        self.snapshots = Snapshots(self.tiers, self.layout)
        self._promising: dict[PageTable, None] = {}

    def reserve(self, table: PageTable, length: int, reusable: int, spare_pages: int) -> Reservation:
        """Give an empty table room for `length` tokens, sharing what it can of the first `reusable`."""
        pool, host = table.pool, self.tiers.host
        hashes = table.hashes(0, self.layout.whole_pages(reusable))
        hits = pool.find_run(hashes)
        others = self.tiers.locate(hashes[len(hits) :])
        missing = len(hits) + sum(len(pages) for _, pages in others)
        if any(self._is_promised(hashes[page], table) for page in {len(hits), missing} - {len(hashes)}):
            return Reservation.PROMISED

        # Making room must not push out the very pages that the sequence is about to use.
        if self.layout.state and reusable:
            others += self.tiers.locate(self.snapshots.names(table, reusable))
        appraise(others, table.worth)
        hosted = [page for tier, pages in others if tier is host for page in pages]
        fresh = self.layout.pages_for(length) - len(hits)
        pool.pin(hits)
        host.pin(hosted)
        fits = fresh + spare_pages <= pool.available and self.spill.clear(pool, fresh)
        host.unpin(hosted)
        if not fits:
            pool.unpin(hits)
            return Reservation.NO_ROOM
        table.pages = array("i", hits + pool.allocate(fresh))
        table.published = len(hits)
        return Reservation.MADE

    def grow(self, table: PageTable, length: int) -> bool:
        missing = self.layout.pages_for(length) - len(table.pages)
        if 0 < missing <= table.pool.available:
            table.pages = table.pages + array("i", table.pool.allocate(missing))
            return True
        return missing <= 0

    def promise(self, table: PageTable, length: int, *, computing: bool, with_state: bool = False) -> None:
        """Say that the pages for `length` tokens are on their way, in place of any earlier promise."""
        table.computing = computing
        table.promised = set(table.hashes(table.published, length))
        if with_state:
            table.promised.update(self.snapshots.names(table, length))
        if table.promised:
            self._promising[table] = None

    def is_computing(self, page_hash: bytes) -> bool:
        return any(table.computing and page_hash in table.promised for table in self._promising)

    def ask_for_snapshot(self, table: PageTable, hashes: list[bytes], resumable_pages: int) -> bool:
        """Have a sequence that is still to compute more of `hashes` take a snapshot where the two part."""
        for other in self._promising:
            if other.computing and table.should_wait_for(other):
                pages = shared_pages(other.hashes(0, other.whole_length), hashes, resumable_pages)
                if pages > max(resumable_pages, other.published):
                    other.marks.add(pages * self.layout.page_size)
                    return True
        return False

    def publish(self, table: PageTable, length: int) -> None:
        """Name the pages of the first `length` tokens. One that is part full must not be written again."""
        whole = self.layout.whole_pages(length)
        for end in dict.fromkeys((whole, length)):
            if hashes := table.hashes(table.published, end):
                places = slice(table.published, table.published + len(hashes))
                kept = table.pool.publish(table.pages[places], hashes, lasting=end == whole)
                table.pages = table.pages[: places.start] + array("i", kept) + table.pages[places.stop :]
                table.published = places.stop
                table.promised.difference_update(hashes)
        if not table.promised:
            self._promising.pop(table, None)

    def release(self, table: PageTable) -> None:
        self._promising.pop(table, None)
        if self.layout.state:
            self.snapshots.release(table)
        appraise([(table.pool, table.pages)], table.worth)
        table.pool.unpin(table.pages)
        table.pages = array("i")
        table.published = 0

    def _is_promised(self, page_hash: bytes, to: PageTable) -> bool:
        return any(page_hash in table.promised and to.should_wait_for(table) for table in self._promising)
