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
from router.policy.waiting import Wait, WaitingRoom

Verdict: TypeAlias = tuple[Flight, Route | JobError]

_PATIENCE = 15  # how long a late request may wait: times its TTFT target, or its own work if that is more
_LATE_TURN = 4  # times its TTFT target: until then, a late request lets others pass
_LONG_SHARE = 0.4  # of a prefill worker's time, what long prompts can count on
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
        self._waiting = WaitingRoom(self._shares)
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
            flight.late = True
        counts[job.tenant] += 1
        self._unanswered.add(flight)
        self._relax_impossible_tpot(flight)
        flight.short_reply = round(self._short_reply)
        yield from self._judge(flight, now, is_new=True)

    def review(self, now: float) -> Iterator[Verdict]:
        """Call when room may have been freed, and often enough to see waits run out."""
        for flight in self._waiting.call(now):
            yield from self._judge(flight, now, is_new=False)

    def answered(self, flight: Flight) -> None:
        """It has its first token, or is gone."""
        self._waiting.leave(flight)
        if flight in self._unanswered:
            self._unanswered.remove(flight)
            self._counts[flight.job.targets.batch] -= Counter([flight.job.tenant])

    def finished(self, flight: Flight, now: float) -> None:
        reply_s = now - flight.first_token_s
        self._reply_s += (reply_s - self._reply_s) * (0.02 if self._reply_s else 1)
        if flight.generated > 1:  # a running estimate of a quantile
            self._short_reply *= math.exp(0.1 * (_SHORT_SHARE - (flight.generated < self._short_reply)))
        self._policy.note_finished(flight, now)

    def _judge(self, flight: Flight, now: float, *, is_new: bool) -> Iterator[Verdict]:
        """One that is not new has been called from the waiting room, so none is ahead of it."""
        route, job = self._policy.route(flight, now), flight.job
        self._waiting.leave(flight)
        if route is None:
            yield flight, JobError("unavailable", "No worker is ready.")
            return
        # A long prompt would be late on an idle cluster too, so load is not what makes it miss.
        is_long = job.age_s + route.idle_ttft_s > job.targets.ttft_s * TTFT_AIM**2
        if is_long:
            ahead_s = self._waiting.long_work_ahead_s(flight, now) if is_new else 0
            flight.late, wait_s = True, self._long_wait_s(flight, route, ahead_s)
        else:
            ahead = self._waiting.count_ahead(flight, now) if is_new else 0
            wait_s = 0.0 if route.fits and not ahead else self._turnover_s(flight) * (ahead + 0.5)
        if not flight.late and self._spare_s(flight, route, now) <= wait_s:
            flight.late = self._pressure.take_pardon()
        spare_s = self._spare_s(flight, route, now)

        if (route.fits and not wait_s and spare_s >= 0) or not self._is_busy():
            if not job.targets.batch:
                self._pressure.note_started(flight)
                self._shares.charge(job.tenant, route.work_s, now)
            yield flight, route
        elif spare_s <= wait_s:
            self._shares.note_refused(job.tenant, now)
            if not is_long:
                self._pressure.note_refused(flight, now)
            yield flight, self._refusal(wait_s - spare_s)
        elif is_long:
            self._waiting.enter(flight, Wait(flight.arrived_s, now + spare_s, route.idle_ttft_s))
        else:
            turn_s = min(now + spare_s, flight.arrived_s + _LATE_TURN * job.targets.ttft_s)
            self._waiting.enter(flight, Wait(turn_s, now + spare_s))

    def _long_wait_s(self, flight: Flight, route: Route, ahead_s: float) -> float:
        """Long prompts start in turn as a worker runs out of others, so that they hold no seat meanwhile."""
        backlog_s = max(0, route.prefill.worker.load.prefill_s - flight.job.targets.ttft_s)
        workers = len(self._fleet.ready("prefill") or self._fleet.ready())
        return (backlog_s + ahead_s / workers) / _LONG_SHARE

    def _refusal(self, shortfall_s: float) -> JobError:
        # A retry that comes before the streams now running have ended is likely to be refused again.
        retry_after_s = min(_LONGEST_RETRY_S, max(1, shortfall_s, _RETRY_REPLIES * self._reply_s))
        message = "The cluster is too busy to meet this request's latency targets."
        return JobError("overloaded", message, math.ceil(retry_after_s))

    def _spare_s(self, flight: Flight, route: Route, now: float) -> float:
        """How much longer the request may wait, and still be served."""
        if flight.job.follows:
            return math.inf
        allowed_s, idle_s = flight.job.targets.ttft_s * TTFT_AIM, flight.job.age_s + route.idle_ttft_s
        if flight.late:
            allowed_s = _PATIENCE * max(allowed_s, idle_s)
        if self._shares.must_yield(flight.job.tenant, now):
            allowed_s = (allowed_s + idle_s) / 2
        return flight.arrived_s + allowed_s - now - route.ttft_s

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
