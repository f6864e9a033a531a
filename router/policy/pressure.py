"""What is allowed to be late, so that a burst refuses nobody and an overload does not make everybody late."""

import math
from collections import OrderedDict

from router.policy.flight import Flight

# Each start earns these parts of a pardon, and of a turn for a retry. Each refusal costs a whole pardon,
# so a lasting overload grants none.
_PARDON_SHARE = 0.06
_TURN_SHARE = 0.04
_MOST_SAVED = 40
_MOST_OWED = 20
_TIGHT_TTFTS = 6  # for how long after a refusal retries must wait their turn
_REMEMBERED_REFUSALS = 100_000


class Pressure:
    def __init__(self) -> None:
        self._pardons = 0.0
        self._turns = 0.0
        self._refused_s = -math.inf  # the last time, of a first attempt
        self._refused: OrderedDict[int, None] = OrderedDict()

    def note_started(self, flight: Flight) -> None:
        self._pardons = min(_MOST_SAVED, self._pardons + _PARDON_SHARE)
        self._turns = min(_MOST_SAVED, self._turns + _TURN_SHARE)
        if self._refused:
            self._refused.pop(flight.fingerprint, None)

    def note_refused(self, flight: Flight, now: float) -> None:
        if flight.fingerprint not in self._refused:
            self._refused_s = now
            self._pardons = max(-_MOST_OWED, self._pardons - 1)
            self._refused[flight.fingerprint] = None
            if len(self._refused) > _REMEMBERED_REFUSALS:
                self._refused.popitem(last=False)

    def take_pardon(self) -> bool:
        """In a passing burst, a late answer is better than a refusal."""
        granted = self._pardons >= 1
        self._pardons -= granted
        return granted

    def must_queue_again(self, flight: Flight, now: float) -> bool:
        """Whether it is a retry, while first attempts are still being refused."""
        tight = now - self._refused_s < _TIGHT_TTFTS * flight.job.targets.ttft_s < math.inf
        return tight and flight.fingerprint in self._refused

    def take_turn(self) -> bool:
        granted = self._turns >= 1
        self._turns -= granted
        return granted
