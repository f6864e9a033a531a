"""Which pages a worker holds."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from ekiden.core.messages import CacheChanges


class Match(NamedTuple):
    """How many of a prompt's first pages a worker has. Each count includes the one before."""

    on_device: int = 0
    held: int = 0  # in either tier
    expected: int = 0  # once it has computed the prompts that it was given


class PrefixIndex:
    """Exact, for it mirrors the worker's cache events, and so no larger than its cache."""

    def __init__(self) -> None:
        self._device: set[bytes] = set()
        self._host: set[bytes] = set()
        self.computing: dict[str, Sequence[bytes]] = {}  # by request, so that a cold burst finds its prefix

    def __len__(self) -> int:
        return len(self._device) + len(self._host)

    def update(self, device: CacheChanges, host: CacheChanges) -> None:
        for pages, changes in ((self._device, device), (self._host, host)):
            pages.difference_update(changes.removed)
            pages.update(changes.stored)

    def match(self, hashes: Sequence[bytes]) -> Match:
        held = on_device = _run(self._device, hashes, 0)
        while hosted := _run(self._host, hashes, held):
            held += hosted + _run(self._device, hashes, held + hosted)
        expected = held
        for chain in self.computing.values():
            # Hashes are chained, so two prompts agree on every page up to the last that they agree on.
            pages = range(min(len(chain), len(hashes)))
            if expected in pages and chain[expected] == hashes[expected]:
                expected = bisect_left(pages, True, expected, key=lambda page: chain[page] != hashes[page])
        return Match(on_device, held, expected)


def _run(pages: set[bytes], hashes: Sequence[bytes], first: int) -> int:
    if first == len(hashes) or hashes[first] not in pages:
        return 0
    return len(list(takewhile(pages.__contains__, islice(hashes, first, None))))
