"""The requests that wait in the router, and whose turn it is."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from router.policy.flight import Flight
from router.policy.shares import Shares


class Wait(NamedTuple):
    turn_s: float  # the order within a tenant
    latest_s: float  # the last moment at which it can start
    long_s: float = 0  # the work of a prompt that is too long for its TTFT target


class WaitingRoom:
    """Most wait for a seat on a decode worker. Long prompts wait for a prefill worker's spare time."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._waits: dict[Flight, Wait] = {}

    def enter(self, flight: Flight, wait: Wait) -> None:
        self._waits[flight] = wait

    def leave(self, flight: Flight) -> None:
        self._waits.pop(flight, None)

    def count_ahead(self, flight: Flight, now: float) -> int:
        """Of a new request. One with a tighter TPOT waits for another kind of room, and does not count."""
        return sum(not other.late and other.tpot_s >= flight.tpot_s for other in self._ahead(flight, now))

    def long_work_ahead_s(self, flight: Flight, now: float) -> float:
        return sum(self._waits[other].long_s for other in self._ahead(flight, now))

    def call(self, now: float) -> Iterator[Flight]:
        """Those that might start, in turn, and then those whose time is up. Each may enter again."""
        no_room_s = {False: 0.0, True: 0.0}  # by kind, the loosest TPOT for which there proved to be none
        while hopeful := [f for f, wait in self._waits.items() if f.tpot_s > no_room_s[wait.long_s > 0]]:
            first = min(hopeful, key=lambda flight: self._rank(flight, self._waits[flight].turn_s, now))
            yield first
            if wait := self._waits.get(first):
                no_room_s[wait.long_s > 0] = first.tpot_s
        yield from [flight for flight, wait in self._waits.items() if wait.latest_s <= now]

    def _ahead(self, flight: Flight, now: float) -> list[Flight]:
        rank = self._rank(flight, math.inf, now)
        return [other for other, wait in self._waits.items() if self._rank(other, wait.turn_s, now) <= rank]

    def _rank(self, flight: Flight, turn_s: float, now: float) -> tuple[bool, float, float, float]:
        """With no TTFT target every turn is infinitely far, so arrival decides."""
        return flight.job.targets.batch, self._shares.usage(flight.job.tenant, now), turn_s, flight.arrived_s
