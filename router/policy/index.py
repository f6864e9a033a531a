"""Which worker holds which pages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ekiden.core.messages import CacheChanges


class Match(NamedTuple):
    """How many of a prompt's first pages a worker has. Each count includes the one before."""

    on_device: int = 0
    held: int = 0  # in either tier
    expected: int = 0  # once the requests that it has been sent are under way


class _Holders:
    """For each page, the set of workers as the bits of an integer, so one walk matches them all."""

    def __init__(self) -> None:
        self.masks: dict[bytes, int] = {}
        self._pages: dict[int, set[bytes]] = {}

    def add(self, bit: int, hashes: Sequence[bytes]) -> None:
        masks = self.masks
        self._pages.setdefault(bit, set()).update(hashes)
        for page_hash in hashes:
            masks[page_hash] = masks.get(page_hash, 0) | bit

    def remove(self, bit: int, hashes: Iterable[bytes]) -> None:
        masks, pages = self.masks, self._pages.get(bit, set())
        for page_hash in hashes:
            pages.discard(page_hash)
            if others := masks.pop(page_hash, 0) & ~bit:
                masks[page_hash] = others

    def forget(self, bit: int) -> None:
        self.remove(bit, self._pages.pop(bit, ()))


class PrefixIndex:
    """Exact, for it mirrors the workers' cache events, and so no larger than their caches."""

    def __init__(self) -> None:
        self._device, self._host, self._expected = _Holders(), _Holders(), _Holders()
        self._bits: dict[str, int] = {}
        self._expectations: dict[str, Counter[bytes]] = {}

    def __len__(self) -> int:
        return len(self._device.masks) + len(self._host.masks) + len(self._expected.masks)

    def add_worker(self, worker: str) -> None:
        taken = sum(self._bits.values())
        self._bits[worker] = ~taken & (taken + 1)  # the lowest clear bit
        self._expectations[worker] = Counter()

    def remove_worker(self, worker: str) -> None:
        bit = self._bits.pop(worker)
        del self._expectations[worker]
        for holders in (self._device, self._host, self._expected):
            holders.forget(bit)

    def update(self, worker: str, device: CacheChanges, host: CacheChanges) -> None:
        bit = self._bits[worker]
        for holders, changes in ((self._device, device), (self._host, host)):
            if changes:
                holders.remove(bit, changes.removed)
                holders.add(bit, changes.stored)

    def expect(self, worker: str, hashes: Sequence[bytes]) -> None:
        """Count on pages before the worker reports them, so that a cold burst finds its own prefix."""
        self._expectations[worker].update(hashes)
        self._expected.add(self._bits[worker], hashes)

    def unexpect(self, worker: str, hashes: Sequence[bytes]) -> None:
        counts = self._expectations[worker]
        gone = []
        for page_hash in hashes:
            if left := counts.pop(page_hash) - 1:
                counts[page_hash] = left
            else:
                gone.append(page_hash)
        self._expected.remove(self._bits[worker], gone)

    def match(self, hashes: Sequence[bytes]) -> dict[str, Match]:
        device, host, expected = self._device.masks.get, self._host.masks.get, self._expected.masks.get
        # For each of the three counts, the workers that have every page so far.
        alive = (sum(self._bits.values()),) * 3
        drops: list[tuple[int, tuple[int, int, int]]] = [(0, alive)]
        for depth, page_hash in enumerate(hashes):
            on_device = device(page_hash, 0)
            held = on_device | host(page_hash, 0)
            still = (alive[0] & on_device, alive[1] & held, alive[2] & (held | expected(page_hash, 0)))
            if still != alive:
                alive = still
                drops.append((depth, alive))
                if not alive[2]:
                    break

        def depth_of(bit: int, count: int) -> int:
            return next((depth for depth, masks in drops if not masks[count] & bit), len(hashes))

        return {
            worker: Match(depth_of(bit, 0), depth_of(bit, 1), depth_of(bit, 2))
            for worker, bit in self._bits.items()
        }
