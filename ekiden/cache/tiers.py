"""Every pool of one worker: each rank's device pages, and the host tier that they share."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ekiden.cache.pool import PagePool
from ekiden.core.runner import RunnerInfo

# A page is no use without those before it, so each is worth a little less than the last.
_WORTH_PER_PAGE = -1e-6
_CEDED_S = 300  # a page that has a copy counts as if it had been unused for this long

Run = tuple[PagePool, list[int]]
_Runs = Sequence[tuple[PagePool, Sequence[int]]]


class Tiers:
    def __init__(self, info: RunnerInfo) -> None:
        size = info.rank_pages
        self.ranks = [PagePool(size, first=rank * size) for rank in range(info.limits.ranks)]
        self.host = PagePool(info.host_pages)
        self._pools = [*self.ranks, self.host]

    def locate(self, names: Sequence[bytes]) -> list[Run]:
        """Where the first of these pages are, up to one that is in no pool."""
        runs: list[Run] = []
        while names:
            pool = next((pool for pool in self._pools if pool.find(names[0]) is not None), None)
            if pool is None:
                break
            runs.append((pool, pool.find_run(names)))
            names = names[len(runs[-1][1]) :]
        return runs

    def count(self, names: Sequence[bytes]) -> int:
        return sum(len(pages) for _, pages in self.locate(names))

    def holds(self, name: bytes) -> bool:
        return any(pool.find(name) is not None for pool in self._pools)


def stock(pool: PagePool, pages: list[int], names: Sequence[bytes], worth: float) -> list[int]:
    """Put pages that the caller holds in the cache, and let go of them. Gives those that have the names."""
    pages = pool.publish(pages, names)
    appraise([(pool, pages)], worth)
    pool.unpin(pages)
    return pages


def appraise(runs: _Runs, worth: float) -> None:
    """Raise the worth of a chain of pages."""
    for pool, pages, each in _worth_along(runs, worth):
        pool.appraise(pages, each)


def cede(runs: _Runs, now: float) -> None:
    """Until their next use here, these pages are the first to go: a peer has them, or something better."""
    for pool, pages, each in _worth_along(runs, now - _CEDED_S):
        pool.cheapen(pages, each)


def _worth_along(runs: _Runs, worth: float) -> Iterator[tuple[PagePool, Sequence[int], ArrayLike]]:
    for pool, pages in runs:
        yield pool, pages, worth + _WORTH_PER_PAGE * np.arange(len(pages))
        worth += _WORTH_PER_PAGE * len(pages)
