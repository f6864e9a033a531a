"""Room for requests with a tight TPOT target, when looser streams have taken it all."""

import math
from typing import NamedTuple

from router.policy.worker import Worker

_KEPT_S = 60  # the longest Retry-After, so that a refused request comes back to its claim


class _Claim(NamedTuple):
    tpot_s: float
    until_s: float


class Claims:
    """Loose streams that end are replaced by others, so no worker would get faster unless it is held back."""

    def __init__(self) -> None:
        self._claims: dict[Worker, _Claim] = {}

    def tpot_s(self, worker: Worker) -> float:
        """The tightest target of its streams, and of those that it is kept for."""
        claim = self._claims.get(worker)
        return min(worker.load.tpot_s, claim.tpot_s if claim else math.inf)

    def renew(self, workers: list[Worker], tpot_s: float, now: float) -> None:
        """A claim lasts while requests that need it keep coming, and its worker is one of these."""
        self._claims = {
            worker: claim._replace(until_s=now + _KEPT_S) if tpot_s <= claim.tpot_s else claim
            for worker, claim in self._claims.items()
            if now < claim.until_s and worker in workers
        }

    def stake(self, workers: list[Worker], tpot_s: float, now: float) -> None:
        """For a request that fits on none of these. One worker that is as tight is enough."""
        if all(tpot_s < self.tpot_s(worker) for worker in workers):
            fastest = min(workers, key=lambda w: w.costs.decode_s(w.load.streams, w.load.context))
            self._claims[fastest] = _Claim(tpot_s, now + _KEPT_S)
