"""Whether a request starts now, waits for room, or is refused."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from router.generation import JobError
from router.policy.fleet import Fleet
from router.policy.flight import Flight
from router.policy.route import Policy, Route
from router.policy.shares import Shares

Verdict: TypeAlias = tuple[Flight, Route | JobError]

_TTFT_MARGIN = 0.1  # of the target, for errors of prediction
# In a passing burst, a late answer is better than a refusal. Each timely start earns this much of a late one.
_LATE_SHARE = 0.02
_MOST_LATE_CREDIT = 20


class Admission:
    """A request that would slow the streams past their target waits here, for as long as its TTFT allows.

    The caller acts on each verdict before it takes the next, since each start changes the load.
    """

    def __init__(self, fleet: Fleet, policy: Policy, max_queue: int, weights: Mapping[str, float]) -> None:
        self._fleet = fleet
        self._policy = policy
        self._max_queue = max_queue
        self._shares = Shares(weights)
        self._waiting: dict[Flight, float] = {}  # and the last moment at which each can start
        self._unanswered: set[Flight] = set()  # here or on a worker
        self._counts: dict[bool, Counter[str]] = {
            False: Counter(),
            True: Counter(),
        }  # of those: batch, tenant
        self._late_credit = 0.0
        self._reply_s = 0.0  # how long a stream keeps its place, on average

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def arrive(self, flight: Flight, now: float) -> Iterator[Verdict]:
        job = flight.job
        counts = self._counts[job.targets.batch]
        if counts.total() >= self._max_queue and counts[job.tenant] * len(counts) >= self._max_queue:
            yield flight, JobError("overloaded", f"The queue is full: {counts.total()} requests are waiting.")
            return
        counts[job.tenant] += 1
        self._unanswered.add(flight)
        self._relax_impossible_tpot(flight)
        ahead = [
            other for other in self._waiting if self._rank(other, now)[:2] <= self._rank(flight, now)[:2]
        ]
        yield from self._judge(flight, len(ahead), now)

    def review(self, now: float) -> Iterator[Verdict]:
        """Call when room may have been freed, and often enough to see waits run out."""
        while self._waiting:
            first = min(self._waiting, key=lambda flight: self._rank(flight, now))
            yield from self._judge(first, 0, now)
            if first in self._waiting:
                break
        for flight in [flight for flight, latest_s in self._waiting.items() if latest_s <= now]:
            yield from self._judge(flight, 0, now)

    def answered(self, flight: Flight) -> None:
        """It has its first token, or is gone."""
        self._waiting.pop(flight, None)
        if flight in self._unanswered:
            self._unanswered.remove(flight)
            self._counts[flight.job.targets.batch] -= Counter([flight.job.tenant])

    def finished(self, flight: Flight, now: float) -> None:
        reply_s = now - flight.first_token_s
        self._reply_s += (reply_s - self._reply_s) * 0.02
        crowded = any(not other.job.targets.batch for other in self._waiting)
        self._policy.note_finished(flight, now, crowded=crowded)

    def _judge(self, flight: Flight, ahead: int, now: float) -> Iterator[Verdict]:
        route, targets, tenant = self._policy.route(flight, now), flight.job.targets, flight.job.tenant
        self._waiting.pop(flight, None)
        if route is None:
            yield flight, JobError("unavailable", "No worker is ready.")
            return
        allowed_s = targets.ttft_s * (1 - _TTFT_MARGIN)
        if flight.job.age_s + route.idle_ttft_s > allowed_s * (1 - _TTFT_MARGIN):
            allowed_s += flight.job.age_s + route.idle_ttft_s  # it would be late on an idle cluster too
        elif self._shares.must_yield(tenant, now):
            allowed_s = (allowed_s + route.idle_ttft_s) / 2
        spare_s = flight.arrived_s + allowed_s - now - route.ttft_s
        has_room = (route.fits and not ahead) or not (
            targets.batch or min(targets.ttft_s, targets.tpot_s) < math.inf
        )
        wait_s = 0.0 if has_room else self._turnover_s() * ahead

        if has_room and spare_s >= 0:
            self._late_credit = min(_MOST_LATE_CREDIT, self._late_credit + _LATE_SHARE)
        elif spare_s > wait_s:
            self._waiting[flight] = now + spare_s
            return
        elif self._late_credit >= 1:
            self._late_credit -= 1
        elif any(worker.sequences for worker in self._fleet.ready()):
            self._shares.note_refused(tenant, now)
            message = "The cluster is too busy to meet this request's latency targets."
            yield flight, JobError("overloaded", message, max(1, min(60, math.ceil(wait_s - spare_s))))
            return
        if not targets.batch:
            self._shares.charge(tenant, route.work_s, now)
        yield flight, route

    def _rank(self, flight: Flight, now: float) -> tuple[bool, float, float]:
        job = flight.job
        return job.targets.batch, self._shares.usage(job.tenant, now), self._waiting.get(flight, math.inf)

    def _turnover_s(self) -> float:
        """The time from one stream's end to the next."""
        return self._reply_s / max(1, sum(worker.load.streams for worker in self._fleet.ready()))

    def _relax_impossible_tpot(self, flight: Flight) -> None:
        """A target that even a lone stream misses must not give each stream a worker to itself."""
        alone_s = min((w.costs.decode_s(1, len(flight.tokens)) for w in self._fleet.ready()), default=0)
        if alone_s > flight.tpot_s:
            flight.tpot_s = 2 * alone_s
