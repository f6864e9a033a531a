"""One pool's pages: who holds them, what they are called, and which goes next."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ekiden.core.messages import CacheChanges

_FREE, _PINNED, _IDLE, _RETIRED = range(4)

Pages = NDArray[np.intp]


class PagePool:
    """Every page is in exactly one of four states.

        free ──allocate──▶ pinned ──unpin──▶ idle ──retire──▶ retired
                             ▲──────pin───────┴─────────────────┘

    Idle and retired pages keep their contents and can be found by name. `allocate` takes free pages,
    then retired ones, then idle ones, the least worth first. A page with no name is free once unpinned.

    A prompt has hundreds of pages, so methods take them in bulk. No page may appear twice in one call.
    """

    def __init__(self, size: int, first: int = 0) -> None:
        """Its pages' ids count from `first`."""
        self.size = size
        self._states = np.full(first + size, _FREE, np.uint8)
        self._pins = np.zeros(first + size, np.int32)
        self._worth = np.zeros(first + size)
        self._lasting = np.zeros(first + size, bool)  # has a name that outlives its pins
        self._free = list(reversed(range(first, first + size)))
        self._counts = {_IDLE: 0, _RETIRED: 0}
        self._cheap: dict[int, tuple[Pages, float]] = {}  # by state: pages in order, and their most worth
        self._pages: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._stored: set[bytes] = set()
        self._removed: set[bytes] = set()
        self.find = self._pages.get

    @property
    def expendable(self) -> int:
        return len(self._free) + self._counts[_RETIRED]

    @property
    def available(self) -> int:
        return self.expendable + self._counts[_IDLE]

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def available_beside(self, pages: Sequence[int]) -> int:
        """What would be left if these were pinned."""
        return self.available - int(np.count_nonzero(self._pins[np.array(pages, np.intp)] == 0))

    def find_run(self, names: Sequence[bytes]) -> list[int]:
        """The pages of the first names, up to one that is not here."""
        return list(map(self._pages.__getitem__, takewhile(self._pages.__contains__, names)))

    def allocate(self, count: int) -> list[int]:
        pages = self._free[max(0, len(self._free) - count) :][::-1]
        del self._free[len(self._free) - len(pages) :]
        for state in (_RETIRED, _IDLE):
            if wanted := min(count - len(pages), self._counts[state]):
                evicted = self._take_cheapest(state, wanted).tolist()
                names = self._unname(evicted)
                self._stored.difference_update(names)
                self._removed.update(names)
                pages += evicted
        index = np.array(pages, np.intp)
        self._states[index], self._pins[index] = _PINNED, 1
        self._worth[index], self._lasting[index] = -np.inf, False
        return sorted(pages)  # prompts are evicted from their ends, and a CPU prefetches only upwards

    def pin(self, pages: Sequence[int]) -> None:
        if not len(pages):
            return
        index = np.array(pages, np.intp)
        before = np.bincount(self._states[index], minlength=4).tolist()
        self._counts[_IDLE] -= before[_IDLE]
        self._counts[_RETIRED] -= before[_RETIRED]
        self._states[index] = _PINNED
        self._pins[index] += 1

    def unpin(self, pages: Sequence[int]) -> None:
        if not len(pages):
            return
        index = np.array(pages, np.intp)
        self._pins[index] -= 1
        loose = index[self._pins[index] == 0]
        lasting = self._lasting[loose]
        self._states[loose] = np.where(lasting, _IDLE, _FREE)
        freed = loose[~lasting].tolist()
        self._counts[_IDLE] += len(loose) - len(freed)
        self._unname([page for page in freed if page in self._names])
        self._free += freed

    def appraise(self, pages: Sequence[int], worth: ArrayLike) -> None:
        """Raise the worth of pages to at least this."""
        index = np.array(pages, np.intp)
        self._worth[index] = np.maximum(self._worth[index], worth)

    def cheapen(self, pages: Sequence[int], worth: ArrayLike) -> None:
        """Lower the worth of pages to at most this."""
        index = np.array(pages, np.intp)
        self._worth[index] = np.minimum(self._worth[index], worth)

    def publish(self, pages: Sequence[int], names: Sequence[bytes], *, lasting: bool = True) -> list[int]:
        """Name pages that the caller holds, and return those to hold from now on.

        Where a name is taken, that is the page that has it, so equal pages are never kept twice.
        A name that is not `lasting` is told to no router, and ends when its page is unpinned.
        """
        kept = list(map(self._pages.setdefault, names, pages))
        if kept != list(pages):
            self.pin([new for new, old in zip(kept, pages, strict=True) if new != old])
            self.unpin([old for new, old in zip(kept, pages, strict=True) if new != old])
        self._names.update(zip(kept, names, strict=True))
        if lasting:
            self._lasting[kept] = True
            self._stored.update(names)
            self._removed.difference_update(names)
        return kept

    def retire(self, count: int) -> tuple[list[int], list[bytes], NDArray[np.float64]]:
        """Put up to `count` idle pages next in line for reuse. Gives them, their names and their worth."""
        index = self._take_cheapest(_IDLE, min(count, self._counts[_IDLE]))
        self._states[index] = _RETIRED
        self._counts[_RETIRED] += len(index)
        pages = index.tolist()
        return pages, list(map(self._names.__getitem__, pages)), self._worth[index]

    def contents(self) -> CacheChanges:
        return CacheChanges([self._names[page] for page in np.flatnonzero(self._lasting).tolist()])

    def take_changes(self) -> CacheChanges:
        changes = CacheChanges(list(self._stored), list(self._removed))
        self._stored.clear()
        self._removed.clear()
        return changes

    def _take_cheapest(self, state: int, count: int) -> Pages:
        """Sorting a whole tier for each page would be slow, so its cheapest part is sorted now and then."""
        queue, most_worth = self._cheap.get(state, (np.empty(0, np.intp), 0.0))
        queue = queue[(self._states[queue] == state) & (self._worth[queue] <= most_worth)]
        if len(queue) < count:
            queue = np.flatnonzero(self._states == state)
            size = max(count, len(queue) // 32)
            queue = queue[np.argpartition(self._worth[queue], size - 1)[:size]]
            queue = queue[np.argsort(self._worth[queue], kind="stable")]
            most_worth = self._worth[queue[-1]]
        self._cheap[state] = queue[count:], most_worth
        self._counts[state] -= count
        return queue[:count]

    def _unname(self, pages: list[int]) -> list[bytes]:
        names = list(map(self._names.pop, pages))
        for name in names:
            del self._pages[name]
        return names
