"""Whether a request starts now, waits for room, or is refused."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from ekiden.core.request import Pace
from router.generation import JobError
from router.policy.fleet import Fleet
from router.policy.flight import TTFT_AIM, Flight
from router.policy.pressure import Pressure
from router.policy.route import Policy, Route
from router.policy.shares import Shares

Verdict: TypeAlias = tuple[Flight, Route | JobError]

_PARDON_FACTOR = 4  # times its TTFT target, for a request that is let off it
_SHORT_SHARE = 0.07  # of replies, that count as short
_RETRY_REPLIES = 2
_LONGEST_RETRY_S = 60  # the OpenAI and Anthropic clients ignore a longer one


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
        # Those, counted by tenant. Batch requests are counted apart, and so crowd out nobody.
        self._counts: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
        self._pressure = Pressure()
        self._short_reply = float(Pace().short_reply)
        self._reply_s = 0.0  # how long a stream keeps its place, on average

    def configure(self, max_queue: int, weights: Mapping[str, float]) -> None:
        self._max_queue, self._shares.weights = max_queue, weights

    def arrive(self, flight: Flight, now: float) -> Iterator[Verdict]:
        job = flight.job
        counts = self._counts[job.targets.batch]
        if counts.total() >= self._max_queue and counts[job.tenant] * len(counts) >= self._max_queue:
            yield flight, JobError("overloaded", f"The queue is full: {counts.total()} requests are waiting.")
            return
        if not job.follows and self._pressure.must_queue_again(flight, now):
            # It has missed its target already, and would take the place of a request that need not.
            if self._is_busy() and not self._pressure.take_turn():
                yield flight, self._refusal(0)
                return
            flight.pardoned = True
        counts[job.tenant] += 1
        self._unanswered.add(flight)
        self._relax_impossible_tpot(flight)
        flight.short_reply = round(self._short_reply)
        rank = self._rank(flight, now)
        # One with a tighter TPOT waits for another kind of room, and is no reason to hold this one up.
        ahead = sum(
            self._rank(other, now) <= rank and other.tpot_s >= flight.tpot_s for other in self._waiting
        )
        yield from self._judge(flight, ahead, now)

    def review(self, now: float) -> Iterator[Verdict]:
        """Call when room may have been freed, and often enough to see waits run out."""
        no_room_s = 0.0  # the loosest TPOT for which there proved to be none
        while hopeful := [flight for flight in self._waiting if flight.tpot_s > no_room_s]:
            first = min(hopeful, key=lambda flight: self._rank(flight, now))
            yield from self._judge(first, 0, now)
            if first in self._waiting:
                no_room_s = first.tpot_s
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
        self._reply_s += (reply_s - self._reply_s) * (0.02 if self._reply_s else 1)
        if flight.generated > 1:  # a running estimate of a quantile
            self._short_reply *= math.exp(0.1 * (_SHORT_SHARE - (flight.generated < self._short_reply)))
        self._policy.note_finished(flight, now)

    def _judge(self, flight: Flight, ahead: int, now: float) -> Iterator[Verdict]:
        route, targets = self._policy.route(flight, now), flight.job.targets
        self._waiting.pop(flight, None)
        if route is None:
            yield flight, JobError("unavailable", "No worker is ready.")
            return
        has_room = route.fits and not ahead
        wait_s = 0.0 if has_room else self._turnover_s(flight) * (ahead + 0.5)
        spare_s = flight.arrived_s + self._allowed_s(flight, route, now) - now - route.ttft_s
        if spare_s <= wait_s and not flight.pardoned and self._pressure.take_pardon(flight, now):
            flight.pardoned = True
            spare_s = flight.arrived_s + self._allowed_s(flight, route, now) - now - route.ttft_s

        if (has_room and spare_s >= 0) or not self._is_busy():
            if not targets.batch:
                self._pressure.note_started(flight)
                self._shares.charge(flight.job.tenant, route.work_s, now)
            yield flight, route
        elif spare_s > wait_s:
            self._waiting[flight] = now + spare_s
        else:
            self._shares.note_refused(flight.job.tenant, now)
            self._pressure.note_refused(flight, now)
            yield flight, self._refusal(wait_s - spare_s)

    def _refusal(self, shortfall_s: float) -> JobError:
        # A retry that comes before the streams now running have ended is likely to be refused again.
        retry_after_s = min(_LONGEST_RETRY_S, max(1, shortfall_s, _RETRY_REPLIES * self._reply_s))
        message = "The cluster is too busy to meet this request's latency targets."
        return JobError("overloaded", message, math.ceil(retry_after_s))

    def _allowed_s(self, flight: Flight, route: Route, now: float) -> float:
        """The longest TTFT at which the request is still served."""
        if flight.job.follows:
            return math.inf
        allowed_s = flight.job.targets.ttft_s * TTFT_AIM
        idle_s = flight.job.age_s + route.idle_ttft_s
        if idle_s > allowed_s * TTFT_AIM:
            allowed_s += idle_s  # it would be late on an idle cluster too
            flight.pardoned |= self._pressure.is_calm(flight, now)
        elif self._shares.must_yield(flight.job.tenant, now):
            allowed_s = (allowed_s + idle_s) / 2
        return allowed_s * (_PARDON_FACTOR if flight.pardoned else 1)

    def _rank(self, flight: Flight, now: float) -> tuple[bool, float, float]:
        job = flight.job
        return job.targets.batch, self._shares.usage(job.tenant, now), self._waiting.get(flight, math.inf)

    def _is_busy(self) -> bool:
        return any(worker.sequences for worker in self._fleet.ready())

    def _turnover_s(self, flight: Flight) -> float:
        """The time from one stream's end to the next. Until one has ended, `flight` is taken as typical."""
        guess_s = min(flight.job.max_tokens, flight.short_reply) * min(flight.tpot_s, 1)
        return (self._reply_s or guess_s) / max(1, sum(worker.load.streams for worker in self._fleet.ready()))

    def _relax_impossible_tpot(self, flight: Flight) -> None:
        """A target that even a lone stream misses must not give each stream a worker to itself."""
        alone_s = min((w.costs.decode_s(1, len(flight.tokens)) for w in self._fleet.ready()), default=0)
        if alone_s > flight.tpot_s:
            flight.tpot_s = 2 * alone_s
