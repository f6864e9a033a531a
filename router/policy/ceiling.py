"""How full a decode worker may be made."""

import math
from collections import deque

from router.policy.flight import Flight

_TOLERATED_MISSES = 0.05
_RANGE = (0.85, 1.2)
_REMEMBERED = 400
_UPDATE_EVERY = 20


class Ceiling:
    """A worker gets no new stream if its predicted step would pass `share` of the TPOT target.

    A prediction is for one moment, while TPOT is a mean over a whole reply, with its hand-off and the
    prompts that pause it. So each finished reply tells which share would just have met its target,
    and the share is set so that nearly all would have.
    """

    def __init__(self) -> None:
        self.share = 0.95
        self._would_do: deque[float] = deque(maxlen=_REMEMBERED)
        self._finished = 0

    def note_finished(self, flight: Flight, now: float) -> None:
        reply_s, allowed_s = now - flight.first_token_s, (flight.generated - 1) * flight.tpot_s
        if not 0 < reply_s < allowed_s / _RANGE[0] < math.inf:
            return  # no target, or a miss that no share in the range would have prevented
        self._would_do.append(flight.ceiling * allowed_s / reply_s)
        self._finished += 1
        if self._finished % _UPDATE_EVERY == 0:
            share = sorted(self._would_do)[int(_TOLERATED_MISSES * len(self._would_do))]
            self.share = max(_RANGE[0], min(_RANGE[1], share))
