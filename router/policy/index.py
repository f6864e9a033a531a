"""Which pages a worker holds, and on which of its ranks."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from ekiden.core.hashing import deepest_snapshot, shared_pages
from ekiden.core.messages import CacheChanges


class Match(NamedTuple):
    """How many of a prompt's first pages a worker can go on from. Each count includes the one before."""

    on_device: int = 0  # of one rank
    held: int = 0  # in any tier
    expected: int = 0  # once it has computed the prompts that it was given


class PrefixIndex:
    """Exact, for it mirrors the worker's cache events, and so no larger than its cache."""

    def __init__(self, ranks: int = 1, snapshot_pages: int = 0) -> None:
        self._ranks: list[set[bytes]] = [set() for _ in range(ranks)]
        self._host: set[bytes] = set()
        self._tiers = [*self._ranks, self._host]
        self._snapshot_pages = snapshot_pages
        self.computing: dict[str, list[bytes]] = {}  # by request, so that a cold burst finds its prefix
        self._chains: list[list[bytes]] = []  # the same, sorted: the most like a prompt is then next to it

    def __len__(self) -> int:
        return sum(map(len, self._tiers))

    def update(self, ranks: Sequence[CacheChanges], host: CacheChanges) -> None:
        for pages, changes in (*zip(self._ranks, ranks, strict=False), (self._host, host)):
            pages.difference_update(changes.removed)
            pages.update(changes.stored)

    def expect(self, request_id: str, hashes: list[bytes]) -> None:
        self.computing[request_id] = hashes
        insort(self._chains, hashes)

    def stop_expecting(self, request_id: str) -> None:
        if (hashes := self.computing.pop(request_id, None)) is not None:
            del self._chains[bisect_left(self._chains, hashes)]

    def match(self, hashes: list[bytes]) -> Match:
        held = on_device = max([_run(pages, hashes, 0) for pages in self._ranks])
        while more := max([_run(pages, hashes, held) for pages in self._tiers]):
            held += more
        if self._snapshot_pages:  # pages past the last snapshot must be computed again
            held = deepest_snapshot(hashes[:held], self._snapshot_pages, self._holds)
        expected, place = held, bisect_left(self._chains, hashes)
        for chain in self._chains[max(0, place - 1) : place + 1]:
            expected = shared_pages(chain, hashes, expected)
        return Match(min(on_device, held), held, expected)

    def _holds(self, name: bytes) -> bool:
        for pages in self._tiers:  # noqa: SIM110  (twice as fast as `any`)
            if name in pages:
                return True
        return False


def _run(pages: set[bytes], hashes: Sequence[bytes], first: int) -> int:
    if first == len(hashes) or hashes[first] not in pages:
        return 0
    return len(list(takewhile(pages.__contains__, islice(hashes, first, None))))
