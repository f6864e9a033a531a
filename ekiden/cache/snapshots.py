"""Snapshots of recurrent state: where a sequence takes them, and what they are worth.

    pages       ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ ■ □
    snapshots         ▲ fork    △       ▲ turn

Pages can be shared only up to a snapshot, and one takes as much room as thousands of tokens. So a
sequence takes one where it parts from the prompts before it, and one where its next turn will.
A long prompt also takes one each time its length doubles, in case it is preempted or edited: edits
mostly keep little more than the system prompt. Those on the way are evicted first.
"""

from collections.abc import Sequence

from ekiden.cache.table import PageTable
from ekiden.cache.tiers import Tiers, appraise, cede, stock
from ekiden.core.hashing import deepest_snapshot, snapshot_names
from ekiden.core.layout import CacheLayout
from ekiden.core.request import Request

_REMEMBERED_BOUNDARIES = 1 << 14
_FORK_ODDS = 8  # a fork seen once gets a snapshot of up to this many times the pages that it would save


class Snapshots:
    """A snapshot is known by its boundary: the hash of the last page that it has taken in."""

    def __init__(self, tiers: Tiers, layout: CacheLayout) -> None:
        self.pages = layout.snapshot_pages
        self._tiers = tiers
        self._page_size = layout.page_size
        self._wanted: dict[bytes, None] = {}  # where prompts have wanted to resume, oldest first

    def names(self, table: PageTable, length: int) -> list[bytes]:
        return snapshot_names(table.boundary(length), self.pages)

    def has(self, table: PageTable, length: int) -> bool:
        return self._tiers.count(self.names(table, length)) == self.pages

    def resumable(self, hashes: Sequence[bytes]) -> int:
        """How many of these pages, which are all here, lead up to a snapshot."""
        return deepest_snapshot(hashes, self.pages, self._tiers.holds)

    def mark(self, table: PageTable, start: int, cached: int, request: Request) -> None:
        """Choose the snapshots of a sequence that resumes at `start`, with `cached` tokens' pages here."""
        lasting = min(request.lasting_tokens, len(request.tokens))
        table.turn, table.settled = (
            at - at % self._page_size for at in (lasting, min(request.settled_tokens, lasting))
        )
        table.marks = {at for at in (table.settled, table.turn) if at > start}
        size = self.pages * self._page_size
        doublings = (size << power for power in range((table.turn // size).bit_length()))
        table.on_the_way = {at for at in doublings if max(start, cached) + size <= at <= table.turn - size}
        table.on_the_way -= table.marks
        table.marks |= table.on_the_way
        if cached > start and cached != table.turn:
            saved_pages = (cached - start) // self._page_size
            if self._note(table.boundary(cached)) or saved_pages > max(1, self.pages // _FORK_ODDS):
                table.marks.add(cached)

    def hold(self, table: PageTable, length: int) -> bool:
        """Have the table hold the snapshot at `length`, if its own rank has that."""
        pages = table.pool.find_run(self.names(table, length))
        if len(pages) == self.pages:
            table.pool.pin(pages)
            table.snapshot, table.state_at = pages, length
        return len(pages) == self.pages

    def make_room(self, table: PageTable) -> list[int]:
        """Pages for a snapshot, or none if the pool is full. Without one, tokens are only computed again."""
        return table.pool.allocate(self.pages) if self.pages <= table.pool.available else []

    def publish(self, table: PageTable, length: int, *, lasting: bool) -> None:
        """Name the snapshot that the table holds."""
        table.snapshot = table.pool.publish(table.snapshot, self.names(table, length), lasting=lasting)

    def keep(self, table: PageTable, length: int, pages: list[int], now: float) -> None:
        """Put a snapshot in the cache, and let go of its pages."""
        pages = stock(table.pool, pages, self.names(table, length), table.worth)
        if length in table.on_the_way:
            cede([(table.pool, pages)], now)
        elif length not in (table.turn, table.settled):
            self._note(table.boundary(length))

    def restored(self, table: PageTable, now: float) -> None:
        """A conversation's last snapshot gives way to its next, unless others resume there too."""
        runs = self._tiers.locate(self.names(table, table.state_at))
        if self._note(table.boundary(table.state_at)) or not table.marks or table.state_at == table.settled:
            appraise(runs, table.worth)
        else:
            cede(runs, now)
        self._let_go(table)

    def release(self, table: PageTable) -> None:
        self._let_go(table)
        for length in {table.turn, table.settled} - {0}:
            appraise(self._tiers.locate(self.names(table, length)), table.worth)
        table.marks, table.state_at = set(), 0

    def _let_go(self, table: PageTable) -> None:
        table.pool.unpin(table.snapshot)
        table.snapshot = []

    def _note(self, boundary: bytes) -> bool:
        """Whether it has been wanted before."""
        before = self._wanted.pop(boundary, False) is None
        self._wanted[boundary] = None
        if len(self._wanted) > _REMEMBERED_BOUNDARIES:
            del self._wanted[next(iter(self._wanted))]
        return before
