"""Pages held for another worker to pull."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ekiden.cache.manager import CacheManager
from ekiden.cache.tiers import Run, cede
from ekiden.core.errors import TransferError


class Offer(NamedTuple):
    """A lease holds the first `pages` of those asked for. Unless `final`, more are being computed."""

    pages: int
    final: bool


class Location(NamedTuple):
    on_device: bool
    page: int


@dataclass(slots=True)
class _Lease:
    hashes: list[bytes]
    deadline_s: float
    runs: list[Run] = field(default_factory=list)
    pages: int = 0  # in those runs
    locations: list[Location] = field(default_factory=list)  # the same pages, one by one
    final: bool = False
    sent: int = 0  # pages


class Leases:
    """A lease pins pages by name, in whichever tier they are, until it is released or expires."""

    def __init__(self, cache: CacheManager, timeout_s: float) -> None:
        self._cache = cache
        self._timeout_s = timeout_s
        self._leases: dict[str, _Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def open(self, lease_id: str, hashes: list[bytes], now: float) -> None:
        self.release(lease_id)
        self._leases[lease_id] = lease = _Lease(hashes, now + self._timeout_s)
        self._extend(lease)

    def offer(self, lease_id: str) -> Offer:
        lease = self._get(lease_id)
        return Offer(lease.pages, lease.final)

    def locate(self, lease_id: str, first: int, count: int, now: float) -> list[Location]:
        """Where some of the offered pages are. Renews the lease."""
        lease = self._get(lease_id)
        if not 0 <= first < first + count <= lease.pages:
            raise TransferError(f"lease {lease_id} does not hold {count} pages from page {first}")
        self.note_sent(lease_id, first + count, now)
        if len(lease.locations) < lease.pages:
            lease.locations = [
                Location(pool is not self._cache.tiers.host, p) for pool, run in lease.runs for p in run
            ]
        return lease.locations[first : first + count]

    def note_sent(self, lease_id: str, pages: int, now: float) -> None:
        """The receiver has asked for this many. Renews the lease."""
        lease = self._get(lease_id)
        lease.sent, lease.deadline_s = max(lease.sent, pages), now + self._timeout_s

    def extend(self) -> None:
        """Take hold of pages that have been published since."""
        for lease in self._leases.values():
            if not lease.final:
                self._extend(lease)

    def renew_unfilled(self, now: float) -> None:
        """Call when a step ends: leases that wait on a working engine do not expire."""
        for lease in self._leases.values():
            if not lease.final:
                lease.deadline_s = now + self._timeout_s

    def expire(self, now: float) -> None:
        for lease_id in [key for key, lease in self._leases.items() if lease.deadline_s <= now]:
            self.release(lease_id)

    def release(self, lease_id: str, *, handed_over: bool = False) -> None:
        """The one way out, for acknowledgement, cancellation and expiry. Harmless to repeat."""
        if (lease := self._leases.pop(lease_id, None)) is None:
            return
        if handed_over or (lease.final and lease.sent == lease.pages):
            cede(lease.runs, lease.deadline_s - self._timeout_s)  # they can be pulled back
        for pool, pages in lease.runs:
            pool.unpin(pages)

    def _get(self, lease_id: str) -> _Lease:
        if lease_id not in self._leases:
            raise TransferError(f"lease {lease_id} has ended")
        return self._leases[lease_id]

    def _extend(self, lease: _Lease) -> None:
        for pool, pages in self._cache.tiers.locate(lease.hashes[lease.pages :]):
            pool.pin(pages)
            lease.runs.append((pool, pages))
            lease.pages += len(pages)
        lease.final = lease.pages == len(lease.hashes) or not self._cache.is_computing(
            lease.hashes[lease.pages]
        )
