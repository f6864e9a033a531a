"""The requests that wait in the router, and whose turn it is."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from router.policy.flight import Flight
from router.policy.shares import Shares


class Wait(NamedTuple):
    turn_s: float  # the order within a tenant
    latest_s: float  # the last moment at which it can start
    long_s: float = 0  # the work of a prompt that is too long for its TTFT target


class _Kind(NamedTuple):
    batch: bool
    tenant: str
    tpot_s: float
    late: bool
    long: bool


class _Ticket(NamedTuple):
    """They sort in turn. With no TTFT target every turn is infinitely far, so arrival decides."""

    turn_s: float
    arrived_s: float
    number: int
    flight: Flight
    wait: Wait
    kind: _Kind


class WaitingRoom:
    """Most wait for a seat on a decode worker. Long prompts wait for a prefill worker's spare time.

    Each kind of request has a sorted line, so an event takes a look at each line and not at each request.
    """

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._tickets: dict[Flight, _Ticket] = {}
        self._lines: dict[_Kind, list[_Ticket]] = {}
        self._by_latest: list[tuple[float, int, Flight]] = []
        self._numbers = count()

    def enter(self, flight: Flight, wait: Wait) -> None:
        kind = _Kind(flight.job.targets.batch, flight.job.tenant, flight.tpot_s, flight.late, wait.long_s > 0)
        ticket = _Ticket(wait.turn_s, flight.arrived_s, next(self._numbers), flight, wait, kind)
        self._tickets[flight] = ticket
        insort(self._lines.setdefault(kind, []), ticket)
        insort(self._by_latest, (wait.latest_s, ticket.number, flight))

    def leave(self, flight: Flight) -> None:
        if ticket := self._tickets.pop(flight, None):
            line = self._lines[ticket.kind]
            del line[bisect_left(line, ticket)]
            if not line:
                del self._lines[ticket.kind]
            del self._by_latest[bisect_left(self._by_latest, (ticket.wait.latest_s, ticket.number))]

    def count_ahead(self, flight: Flight, now: float) -> int:
        """Of a new request. One with a tighter TPOT waits for another kind of room, and does not count."""
        kinds = (kind for kind in self._lines if not kind.late and kind.tpot_s >= flight.tpot_s)
        return sum(self._ahead(kind, flight, now) for kind in kinds)

    def long_work_ahead_s(self, flight: Flight, now: float) -> float:
        lines = (line[: self._ahead(kind, flight, now)] for kind, line in self._lines.items() if kind.long)
        return sum(ticket.wait.long_s for line in lines for ticket in line)

    def call(self, now: float) -> Iterator[Flight]:
        """Those that might start, in turn, and then those whose time is up. Each may enter again."""
        no_room_s = {False: 0.0, True: 0.0}  # by length, the loosest TPOT for which there proved to be none
        while hopeful := [
            line[0] for kind, line in self._lines.items() if kind.tpot_s > no_room_s[kind.long]
        ]:
            first = min(hopeful, key=lambda ticket: (self._rank(ticket.flight, now), ticket)).flight
            yield first
            if ticket := self._tickets.get(first):
                no_room_s[ticket.kind.long] = first.tpot_s
        expired = self._by_latest[: bisect_right(self._by_latest, (now, math.inf))]
        yield from [flight for _, _, flight in expired]

    def _ahead(self, kind: _Kind, flight: Flight, now: float) -> int:
        line = self._lines[kind]
        theirs, own = self._rank(line[0].flight, now), self._rank(flight, now)
        if theirs == own:
            return bisect_right(line, (math.inf, flight.arrived_s, math.inf))
        return len(line) if theirs < own else 0

    def _rank(self, flight: Flight, now: float) -> tuple[bool, float]:
        return flight.job.targets.batch, self._shares.usage(flight.job.tenant, now)
