"""Fills in each job's `Journey`."""

from dataclasses import dataclass

from router.generation import Journey
from router.policy.flight import Flight
from router.policy.route import Supply


@dataclass(slots=True)
class Journal:
    journey: Journey
    since_s: float  # when the present stage began
    _own_tokens: tuple[int, int] = (0, 0)  # that the first worker had on its device, and in its host tier
    _expected_tokens: int = 0
    _borrows: bool = False
    _relaunched: bool = False

    def launched(self, flight: Flight, supply: Supply, now: float) -> None:
        if self.journey.queued_s is not None:
            self._relaunched = True
            return
        self.journey.queued_s = self._end_stage(now)
        self._expected_tokens, self._borrows = supply.tokens, supply.lender is not None
        on_device, held, _ = supply.found
        self._own_tokens = on_device * flight.page_size, (held - on_device) * flight.page_size

    def first_token(self, found_tokens: int, now: float, *, hands_off: bool) -> int:
        """Gives how many of the tokens that the worker found were cache hits."""
        self.journey.prefill_s = self._end_stage(now)
        if not hands_off:
            self.journey.hand_off_s = 0
        # What an earlier attempt computed for this very job is no hit.
        cached = min(found_tokens, self._expected_tokens) if self._relaunched else found_tokens
        on_device, hosted = self._own_tokens
        host = max(0, min(hosted, cached - on_device))
        peer = max(0, cached - on_device - host) if self._borrows else 0
        self.journey.cached_tokens = {"device": cached - host - peer, "host": host, "peer": peer}
        return cached

    def decoding(self, now: float) -> None:
        if self.journey.prefill_s is not None and self.journey.hand_off_s is None:
            self.journey.hand_off_s = self._end_stage(now)

    def _end_stage(self, now: float) -> float:
        began_s, self.since_s = self.since_s, now
        return now - began_s
