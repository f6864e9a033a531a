"""The receiving end of a transfer: which pages to ask for, and where they may land."""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ekiden.cache.manager import CacheManager
from ekiden.core.errors import TransferError
from ekiden.core.messages import Output, Source, Status
from ekiden.scheduler.sequence import Sequence

HOST_TIER = ""
"""Stands for the worker itself, which pulls from its host tier as from any peer."""


class StartPull(NamedTuple):
    id: int
    source: Source
    hashes: list[bytes]


class StopPull(NamedTuple):
    id: int


@dataclass(slots=True)
class _Pull:
    sequence: Sequence
    end: int  # tokens
    deadline_s: float


class Pulls:
    """A sequence tries its sources in turn, and computes whatever they did not give it."""

    def __init__(self, cache: CacheManager, timeout_s: float, outputs: list[Output]) -> None:
        self._outputs = outputs
        self._cache = cache
        self._page_size = cache.layout.page_size
        self._timeout_s = timeout_s
        self._ids = count()
        self._pulls: dict[int, _Pull] = {}
        self._orders: list[StartPull | StopPull] = []

    def take_orders(self) -> list[StartPull | StopPull]:
        orders, self._orders = self._orders, []
        return orders

    def begin(self, sequence: Sequence, now: float) -> None:
        """Fetch what a sequence that was just given its pages can get without computing."""
        whole = self._whole_pages(sequence.reusable)
        hashes = sequence.table.hashes(sequence.table.published, whole)
        hosted = sum(len(pages) for _, pages in self._cache.locate(hashes))
        sequence.sources.insert(0, Source(HOST_TIER, "", sequence.computed + hosted * self._page_size))
        self._try_next(sequence, now)

    def add_source(self, sequence: Sequence, source: Source | None, now: float) -> None:
        """For pages that were computed for this very request, and so are no cache hit."""
        sequence.handed = True
        if source:
            sequence.sources.append(source)
        if sequence.slot >= 0 and not sequence.pulling:
            self._try_next(sequence, now)

    def _try_next(self, sequence: Sequence, now: float) -> None:
        table = sequence.table
        while sequence.sources:
            source = sequence.sources.pop(0)
            end = min(source.tokens, sequence.reusable)
            if end > sequence.computed:
                sequence.computed = self._whole_pages(sequence.computed)  # a part-full page comes again whole
                pull_id = next(self._ids)
                self._pulls[pull_id] = _Pull(sequence, end, now + self._timeout_s)
                self._orders.append(StartPull(pull_id, source, table.hashes(table.published, end)))
                self._cache.promise(table, end, computing=False)
                sequence.pulling = True
                return
        sequence.expected_tokens = 0
        known = len(sequence.tokens) if sequence.parks else self._whole_pages(len(sequence.tokens))
        self._cache.promise(table, known, computing=not sequence.held)
        if not sequence.parks:
            self.say_ready(sequence)

    def say_ready(self, sequence: Sequence) -> None:
        if sequence.owes_ready:
            sequence.owes_ready = False
            self._outputs.append(Output(sequence.id, status=Status.READY))

    def renew(self, pull_id: int, now: float) -> None:
        if pull_id in self._pulls:
            self._pulls[pull_id].deadline_s = now + self._timeout_s

    def land(self, pull_id: int, pages: int, now: float) -> list[int]:
        """Where the next frame goes. The caller must queue the write at once, before any other work."""
        if pull_id not in self._pulls:
            raise TransferError("the pull was stopped")  # its pages may be another sequence's by now
        self.renew(pull_id, now)
        pull = self._pulls[pull_id]
        sequence = pull.sequence
        first = sequence.computed // self._page_size
        destination = sequence.table.pages[first : first + pages].tolist()
        sequence.computed = min(pull.end, (first + pages) * self._page_size)
        self._cache.publish(sequence.table, self._whole_pages(sequence.computed))
        if sequence.admissions == 1 and not sequence.handed:
            sequence.cached_tokens = sequence.computed
        return destination

    def end(self, pull_id: int, now: float) -> None:
        """The pull is over, whether it brought everything, a part or nothing."""
        pull = self._pulls.pop(pull_id, None)
        if pull is not None:
            pull.sequence.pulling = False
            self._try_next(pull.sequence, now)

    def expire(self, now: float) -> None:
        for pull_id in [key for key, pull in self._pulls.items() if pull.deadline_s <= now]:
            self._orders.append(StopPull(pull_id))
            self.end(pull_id, now)

    def abandon(self, sequence: Sequence) -> None:
        sequence.sources.clear()
        if sequence.pulling:
            pull_id = next(key for key, pull in self._pulls.items() if pull.sequence is sequence)
            del self._pulls[pull_id]
            self._orders.append(StopPull(pull_id))
            sequence.pulling = False

    def _whole_pages(self, tokens: int) -> int:
        return tokens - tokens % self._page_size
