"""Counts the requests that meet and miss their targets, for the autoscaler."""

from ekiden.core.messages import Tally
from router.policy.flight import Flight

_PERIOD_S = 1


class Score:
    """Batch requests have no targets, and do not count."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._taken_s = 0.0

    def note_finished(self, flight: Flight, now: float) -> None:
        tpot_s = (now - flight.first_token_s) / max(1, flight.generated - 1)
        miss = flight.job.targets.miss(flight.first_token_s - flight.arrived_s, tpot_s)
        self._count(flight, Tally(missed=1) if miss else Tally(met=1))

    def note_refused(self, flight: Flight) -> None:
        self._count(flight, Tally(missed=1))

    def take(self, now: float) -> Tally | None:
        """What is new, at most once a second."""
        if now - self._taken_s < _PERIOD_S or self._tally == Tally():
            return None
        tally, self._tally, self._taken_s = self._tally, Tally(), now
        return tally

    def _count(self, flight: Flight, one: Tally) -> None:
        if not flight.job.targets.batch:
            self._tally += one
