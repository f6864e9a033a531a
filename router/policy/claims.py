"""Room for requests with a tight TPOT target, when looser streams have taken it all."""

import math

from router.policy.worker import Worker

_KEPT_S = 60  # the longest Retry-After, so that a refused request comes back to its claim


class Claims:
    """Loose streams that end are replaced by others, so no worker would get faster unless it is held back.

    One worker at most is, and never the only one, so that the looser requests are not locked out in turn.
    """

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._tpot_s = math.inf
        self._until_s = 0.0

    def tpot_s(self, worker: Worker) -> float:
        """The tightest target of its streams, and of those that it is kept for."""
        return min(worker.load.tpot_s, self._tpot_s) if worker is self._worker else worker.load.tpot_s

    def renew(self, workers: list[Worker], tpot_s: float, now: float) -> None:
        """A claim lasts while requests that need it keep coming."""
        if now >= self._until_s or len(workers) < 2:
            self._worker = None
        elif tpot_s <= self._tpot_s:
            self._until_s = now + _KEPT_S

    def stake(self, workers: list[Worker], tpot_s: float, now: float) -> None:
        """For a request that fits on none of these. One worker that is as tight is enough."""
        if len(workers) > 1 and all(tpot_s < self.tpot_s(worker) for worker in workers):
            self._worker = min(workers, key=lambda w: w.costs.decode_s(w.load.streams, w.load.context))
            self._tpot_s, self._until_s = tpot_s, now + _KEPT_S
