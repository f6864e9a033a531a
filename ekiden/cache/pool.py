"""One tier's pages: who holds them, what they are called, and which goes next."""

from collections import OrderedDict

from ekiden.core.messages import CacheChanges


class PagePool:
    """Every page is in exactly one of four places.

        free ──allocate──▶ pinned ──unpin──▶ idle ──retire──▶ retired
                             ▲──────pin───────┴─────────────────┘

    Idle and retired pages keep their contents and can be found by hash. `allocate` takes free
    pages, then retired ones, then the longest idle. A page with no name is free once unpinned.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self._pins = [0] * size
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._retired: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._transient: set[int] = set()
        self._changes: dict[bytes, bool] = {}
        self.find = self._pages.get

    @property
    def expendable(self) -> int:
        return len(self._free) + len(self._retired)

    @property
    def available(self) -> int:
        return self.expendable + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = (self._retired or self._idle).popitem(last=False)
            self._note(self._unname(page), stored=False)
        self._pins[page] = 1
        return page

    def pin(self, page: int) -> None:
        if not self._pins[page]:
            del (self._idle if page in self._idle else self._retired)[page]
        self._pins[page] += 1

    def unpin(self, page: int) -> None:
        self._pins[page] -= 1
        if self._pins[page]:
            return
        if page in self._transient:
            self._transient.remove(page)
            self._unname(page)
        if page in self._hashes:
            self._idle[page] = None
        else:
            self._free.append(page)

    def publish(self, page: int, page_hash: bytes, *, transient: bool = False) -> int:
        """Name a page that the caller holds, and return the page to hold from now on.

        That is another page if the name is taken, so equal pages are never kept twice. A transient
        name is told to no router, and lasts only while the page is pinned.
        """
        twin = self._pages.get(page_hash)
        if twin is not None:
            self.pin(twin)
            self.unpin(page)
            return twin
        self._pages[page_hash] = page
        self._hashes[page] = page_hash
        if transient:
            self._transient.add(page)
        else:
            self._note(page_hash, stored=True)
        return page

    def retire(self) -> tuple[int, bytes] | None:
        """Put the longest idle page next in line for reuse."""
        if not self._idle:
            return None
        page, _ = self._idle.popitem(last=False)
        self._retired[page] = None
        return page, self._hashes[page]

    def contents(self) -> CacheChanges:
        return CacheChanges([name for name, page in self._pages.items() if page not in self._transient])

    def take_changes(self) -> CacheChanges:
        changes, self._changes = self._changes, {}
        return CacheChanges(
            stored=[name for name, stored in changes.items() if stored],
            removed=[name for name, stored in changes.items() if not stored],
        )

    def _unname(self, page: int) -> bytes:
        page_hash = self._hashes.pop(page)
        del self._pages[page_hash]
        return page_hash

    def _note(self, page_hash: bytes, *, stored: bool) -> None:
        # A name's changes alternate, so a second one undoes the first.
        if self._changes.pop(page_hash, None) is None:
            self._changes[page_hash] = stored
