"""The receiving end of a transfer: which pages to ask for, and where they may land."""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ekiden.cache.manager import CacheManager
from ekiden.cache.pool import PagePool
from ekiden.cache.tiers import stock
from ekiden.core.errors import TransferError
from ekiden.core.messages import Output, Source, Status
from ekiden.scheduler.sequence import Sequence

HOST_TIER = ""
"""Stands for the worker itself, which pulls from its host tier and its other ranks as from any peer."""


class StartPull(NamedTuple):
    id: int
    source: Source
    hashes: list[bytes]


class StopPull(NamedTuple):
    id: int


@dataclass(slots=True)
class _Snapshot:
    """Pages that a pull holds until they are all filled."""

    pool: PagePool
    pages: list[int]
    names: list[bytes]
    worth: float
    landed: int = 0


@dataclass(slots=True)
class _Pull:
    """A sequence's pages up to `end`, and then perhaps the snapshot there. Or a snapshot for the cache."""

    source: Source
    deadline_s: float
    snapshot: _Snapshot | None = None
    sequence: Sequence | None = field(default=None, repr=False)
    end: int = 0  # tokens


class Pulls:
    """A sequence tries its sources in turn, and computes whatever they did not give it."""

    def __init__(self, cache: CacheManager, timeout_s: float, outputs: list[Output]) -> None:
        self.stranded: list[Sequence] = []  # they have pages, but not the recurrent state that follows those
        self._outputs = outputs
        self._cache = cache
        self._layout = cache.layout
        self._timeout_s = timeout_s
        self._ids = count()
        self._pulls: dict[int, _Pull] = {}
        self._orders: list[StartPull | StopPull] = []

    def take_orders(self) -> list[StartPull | StopPull]:
        orders, self._orders = self._orders, []
        return orders

    def begin(self, sequence: Sequence, now: float) -> None:
        """Fetch what a sequence that was just given its pages can get without computing."""
        hashes = sequence.table.hashes(sequence.table.published, self._layout.whole_pages(sequence.reusable))
        nearby = self._cache.tiers.count(hashes) * self._layout.page_size
        sequence.sources.insert(0, Source(HOST_TIER, "", sequence.computed + nearby))
        self._try_next(sequence, now)

    def add_source(self, sequence: Sequence, source: Source | None, now: float) -> None:
        """For pages that were computed for this very request, and so are no cache hit."""
        sequence.handed = True
        if source:
            sequence.sources.append(source)
        if sequence.slot >= 0 and not sequence.pulling:
            self._try_next(sequence, now)

    def say_ready(self, sequence: Sequence) -> None:
        if sequence.owes_ready:
            sequence.owes_ready = False
            self._outputs.append(Output(sequence.id, status=Status.READY))

    def is_wanted(self, pull_id: int) -> bool:
        return pull_id in self._pulls

    def renew(self, pull_id: int, now: float) -> None:
        if self.is_wanted(pull_id):
            self._pulls[pull_id].deadline_s = now + self._timeout_s

    def land(self, pull_id: int, pages: int, now: float) -> list[int]:
        """Where the next frame goes. The caller must queue the write at once, before any other work."""
        if not self.is_wanted(pull_id):
            raise TransferError("the pull was stopped")  # its pages may be another sequence's by now
        self.renew(pull_id, now)
        pull = self._pulls[pull_id]
        destination = self._land_pages(pull.sequence, pull.end, pages) if pull.sequence else []
        if snapshot := pull.snapshot:
            first, snapshot.landed = snapshot.landed, snapshot.landed + pages - len(destination)
            destination += snapshot.pages[first : snapshot.landed]
        return destination

    def end(self, pull_id: int, now: float) -> None:
        """The pull is over, whether it brought everything, a part or nothing."""
        if (pull := self._pulls.pop(pull_id, None)) is None:
            return
        sequence, snapshot = pull.sequence, pull.snapshot
        if snapshot and snapshot.landed < len(snapshot.pages):
            snapshot.pool.unpin(snapshot.pages)
        elif snapshot and sequence:
            self._take_state(sequence, snapshot, pull, now)
        elif snapshot:
            stock(snapshot.pool, snapshot.pages, snapshot.names, snapshot.worth)
        if sequence:
            sequence.pulling = False
            self._try_next(sequence, now)

    def expire(self, now: float) -> None:
        for pull_id in [key for key, pull in self._pulls.items() if pull.deadline_s <= now]:
            self._orders.append(StopPull(pull_id))
            self.end(pull_id, now)

    def abandon(self, sequence: Sequence) -> None:
        sequence.sources.clear()
        if sequence in self.stranded:
            self.stranded.remove(sequence)
        elif sequence.pulling:
            pull_id = next(key for key, pull in self._pulls.items() if pull.sequence is sequence)
            if snapshot := self._pulls.pop(pull_id).snapshot:
                snapshot.pool.unpin(snapshot.pages)
            self._orders.append(StopPull(pull_id))
        sequence.pulling = False

    def _try_next(self, sequence: Sequence, now: float) -> None:
        table, recurrent = sequence.table, self._layout.state is not None
        while sequence.sources:
            source = sequence.sources.pop(0)
            end, hashes = min(source.tokens, sequence.reusable), []
            if end > sequence.computed:
                sequence.computed = self._layout.whole_pages(sequence.computed)  # a part page comes again
                hashes = table.hashes(table.published, end)
                self._cache.promise(table, end, computing=False)
            snapshot = self._state_from(source, sequence, end) if recurrent else None
            if hashes or snapshot:
                self._start(_Pull(source, now + self._timeout_s, snapshot, sequence, end), hashes)
                sequence.pulling = True
                return
        if recurrent and not sequence.held and table.state_at != sequence.computed:
            self.stranded.append(sequence)
            sequence.pulling = True  # which keeps it out of steps
            return
        sequence.expected_tokens = 0
        known = len(sequence.tokens) if sequence.parks else self._layout.whole_pages(len(sequence.tokens))
        self._cache.promise(
            table, known, computing=not sequence.held, with_state=recurrent and sequence.parks
        )
        if not sequence.parks:
            self.say_ready(sequence)

    def _state_from(self, source: Source, sequence: Sequence, end: int) -> _Snapshot | None:
        """Only the state that it will go on from is worth fetching. For a held sequence, that comes last."""
        table, snapshots = sequence.table, self._cache.snapshots
        if end != sequence.reusable or end == table.state_at or (sequence.held and not sequence.handed):
            return None
        if snapshots.hold(table, end) or (source.worker == HOST_TIER and not snapshots.has(table, end)):
            return None
        return self._room_for_state(sequence, end)

    def _room_for_state(self, sequence: Sequence, length: int) -> _Snapshot | None:
        table, snapshots = sequence.table, self._cache.snapshots
        pages = snapshots.make_room(table)
        return _Snapshot(table.pool, pages, snapshots.names(table, length), table.worth) if pages else None

    def _take_state(self, sequence: Sequence, snapshot: _Snapshot, pull: _Pull, now: float) -> None:
        table, snapshots = sequence.table, self._cache.snapshots
        table.snapshot, table.state_at = snapshot.pages, pull.end
        if not sequence.handed or pull.end == table.turn:
            snapshots.publish(table, pull.end, lasting=True)
        # The next turn will come here, where its pages are. So its snapshot follows, behind the stream,
        # unless it outweighs those pages: a short prompt may have no next turn, and that can fetch it.
        wanted = sequence.handed and snapshots.pages * self._layout.page_size <= table.turn < pull.end
        if (
            wanted
            and not snapshots.has(table, table.turn)
            and (turn := self._room_for_state(sequence, table.turn))
        ):
            self._start(_Pull(pull.source, now + self._timeout_s, turn), [])

    def _start(self, pull: _Pull, hashes: list[bytes]) -> None:
        pull_id = next(self._ids)
        self._pulls[pull_id] = pull
        names = pull.snapshot.names if pull.snapshot else []
        self._orders.append(StartPull(pull_id, pull.source, hashes + names))

    def _land_pages(self, sequence: Sequence, end: int, most: int) -> list[int]:
        if sequence.computed >= end:
            return []
        first = sequence.computed // self._layout.page_size
        last = min(first + most, self._layout.pages_for(end))
        destination = sequence.table.pages[first:last].tolist()
        sequence.computed = min(end, last * self._layout.page_size)
        self._cache.publish(sequence.table, self._layout.whole_pages(sequence.computed))
        if sequence.admissions == 1 and not sequence.handed:
            sequence.cached_tokens = sequence.computed
        return destination
