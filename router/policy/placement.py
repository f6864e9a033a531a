"""The placement policy: of the routes that meet a request's targets, the one that delays everyone least."""

import math
from collections import defaultdict
from typing import NamedTuple

from router.generation import Targets
from router.policy.ceiling import Ceiling
from router.policy.claims import Claims
from router.policy.fleet import Fleet
from router.policy.flight import TTFT_AIM, Flight
from router.policy.prefix_market import PrefixMarket
from router.policy.route import Route, Supply
from router.policy.worker import Worker

# Costs are seconds by which replies are delayed, summed over all the requests that a choice touches.
_REPLY_TOKENS = 256  # a reply's length is not known, so each is taken to have this many to come
_TTFT_WEIGHT = 0.3  # a wait for the first token has more slack behind it than a pause in a stream
_LINK_WEIGHT = 4  # a pull delays hand-offs on its links, and its copy pushes other pages out of the cache
_BACKLOG_WEIGHT = 20  # for a prefill worker's time, when its queue is as long as the TTFT target
_DEEPEST_BACKLOG = 3  # times that target: up to here, that weight grows with the queue
_HAND_OFF_WEIGHT = 3  # its pause falls on a stream with no slack yet, so it is weighed by a short reply
_OVERLOAD = 1.05  # of the TPOT target: a step this long moves a stream, even while all have slack
_SLACK_SHARE = 0.5  # of the slack that streams gain, what one waiting prompt can count on
_SLOWEST = 10  # times its own work: by then a worker has served a prompt, slack or no slack
_LIGHT_STRETCH = 4  # likewise: a worker that would serve it this soon has time to spare
_BATCH_SHARE = 0.5  # of a worker's slots and pages, beyond which it gets no batch request
_SQUEEZE = 0.07  # of the TPOT target: how far one worker may pass the ceiling, if the mean does not


class _Seat(NamedTuple):
    """One more stream on a decode worker."""

    worker: Worker
    before_s: float  # its step without this stream
    step_s: float
    tpot_s: float  # the tightest target there, with this stream's
    has_room: bool  # in its slots and pages
    fits: bool
    cost_s: float


class _Option(NamedTuple):
    cost_s: float
    route: Route


class SloPolicy:
    def __init__(self, fleet: Fleet, *, always_remote: bool = False) -> None:
        self._fleet = fleet
        self._always_remote = always_remote
        self._ceilings: defaultdict[int, Ceiling] = defaultdict(Ceiling)
        self._claims = Claims()

    def route(self, flight: Flight, now: float) -> Route | None:
        decoders, prefillers = self._fleet.ready("decode"), self._fleet.ready("prefill")
        if not decoders:
            decoders, prefillers = prefillers, []
        if not decoders:
            return None
        flight.ceiling = self._ceiling(flight.tpot_s).share
        market = PrefixMarket(self._fleet, flight, now)
        self._claims.renew(decoders, flight.tpot_s, now)
        seats = [self._seat(worker, flight) for worker in decoders]
        seats = self._fitting(seats) or seats
        if not seats[0].fits:
            self._claims.stake(decoders, flight.tpot_s, now)
        options = [] if prefillers and self._always_remote else [_local(s, flight, market) for s in seats]
        if prefillers:
            options = [option for option in options if _can_spare(option.route, flight)]
            prefills = sorted((_prefill(worker, flight, market) for worker in prefillers), key=_cost)
            # Only within a group is a link faster, so a seat need try no more than two prefill workers.
            nearby = {option.route.prefill.worker.hello.group: option for option in reversed(prefills)}
            for seat in seats:
                if near := nearby.get(seat.worker.hello.group):
                    options.append(_remote(near, seat, flight, market))
                if near is not prefills[0]:
                    options.append(_remote(prefills[0], seat, flight, market))

        time_left_s = flight.arrived_s + TTFT_AIM * flight.job.targets.ttft_s - now
        route = min(options, key=lambda o: (o.route.ttft_s > time_left_s, o.cost_s)).route
        return route._replace(idle_ttft_s=min(option.route.idle_ttft_s for option in options))

    def new_home(self, flight: Flight, now: float) -> Route | None:
        home = flight.running.worker if flight.running else None
        market = PrefixMarket(self._fleet, flight, now)
        options = []
        for seat in (self._seat(w, flight) for w in self._fleet.ready("decode") if w is not home):
            supply = market.borrowed(seat.worker)
            options.append(_Option(seat.cost_s + _LINK_WEIGHT * supply.link_s, Route(supply, fits=seat.fits)))
        options.sort(key=lambda option: (not option.route.fits, option.cost_s))
        return options[0].route if options else None

    def is_overloaded(self, worker: Worker) -> bool:
        load = worker.load
        step_s = worker.own_costs.decode_s(load.streams, load.context)
        return load.streams > 1 and step_s > load.tpot_s * (_OVERLOAD if 0 < load.slack_s < math.inf else 1)

    def note_finished(self, flight: Flight, now: float) -> None:
        self._ceiling(flight.tpot_s).note_finished(flight, now)

    def _ceiling(self, tpot_s: float) -> Ceiling:
        """One for each power of two: replies that met a loose target with ease say nothing of a tight one."""
        return self._ceilings[math.frexp(tpot_s)[1]]

    def _fitting(self, seats: list[_Seat]) -> list[_Seat]:
        """One worker may pass the ceiling by about a stream, which often saves pulling a history."""
        total_s = sum([seat.before_s for seat in seats])

        def squeezes_in(seat: _Seat) -> bool:
            ceiling_s = self._ceiling(seat.tpot_s).share * seat.tpot_s
            mean_s = (total_s - seat.before_s + seat.step_s) / len(seats)
            return seat.has_room and seat.step_s <= ceiling_s + _SQUEEZE * seat.tpot_s and mean_s <= ceiling_s

        return [s if s.fits else s._replace(fits=True) for s in seats if s.fits or squeezes_in(s)]

    def _seat(self, worker: Worker, flight: Flight) -> _Seat:
        load, length = worker.load, len(flight.tokens)
        before_s = worker.costs.decode_s(load.streams, load.context)
        step_s = worker.costs.decode_s(load.streams + 1, load.context + length)
        tpot_s = min(self._claims.tpot_s(worker), flight.tpot_s)
        sequences, tokens = worker.sequences, load.pages_in_use * flight.page_size
        if not flight.job.targets.batch:  # then batch requests give way
            sequences, tokens = load.streams, min(tokens, load.context)
        pages = (tokens + length) / flight.page_size
        fullness = max((sequences + 1) / worker.limits.max_sequences, pages / worker.hello.info.pages)
        if flight.job.targets.batch:
            fits = fullness <= _BATCH_SHARE or not worker.sequences
            return _Seat(worker, before_s, step_s, tpot_s, False, fits, fullness * _REPLY_TOKENS * step_s)
        # With no target to meet and no tenant to be fair to, a request may as well wait on the worker.
        has_room = fullness <= 1 or (flight.job.targets == Targets() and not flight.job.tenant)
        fits = not load.streams or (step_s <= tpot_s * self._ceiling(tpot_s).share and has_room)
        cost_s = _REPLY_TOKENS * (step_s * max(1, fullness) + load.streams * (step_s - before_s))
        return _Seat(worker, before_s, step_s, tpot_s, has_room, fits, cost_s)


def _cost(option: _Option) -> float:
    return option.cost_s


def _can_spare(local: Route, flight: Flight) -> bool:
    """Scarce slack is kept for short prompts, which it saves a hand-off, and not spent on a late one."""
    return local.ttft_s <= max(flight.job.targets.ttft_s, _LIGHT_STRETCH * local.idle_ttft_s)


def _pull_or_recompute(worker: Worker, flight: Flight, market: PrefixMarket) -> tuple[Supply, float]:
    own, borrowed, length = market.own(worker), market.borrowed(worker), len(flight.tokens)
    work_s = worker.prefill_s(borrowed.tokens, length)
    if borrowed.lender and (recompute_s := worker.prefill_s(own.tokens, length)) < work_s + borrowed.link_s:
        return own, recompute_s
    return borrowed, work_s


def _local(seat: _Seat, flight: Flight, market: PrefixMarket) -> _Option:
    """The decode worker computes the prompt, in the time that its streams can spare."""
    worker, load = seat.worker, seat.worker.load
    supply, work_s = _pull_or_recompute(worker, flight, market)
    work_s += worker.costs.chunk_overhead_s(load.streams)
    queue_s = load.urgent_s + work_s
    if load.streams and queue_s > load.slack_s:
        # A ceiling above 1 means that steps are shorter than predicted, as some streams are still to start.
        slack_per_s = _SLACK_SHARE * max(0.02, 1 - seat.step_s / seat.tpot_s / max(1, flight.ceiling))
        forced_s = flight.job.targets.ttft_s + _SLOWEST * queue_s
        queue_s = min(load.slack_s + (queue_s - load.slack_s) / slack_per_s, forced_s)
    if seat.tpot_s == math.inf:  # steps are then as long as on a prefill worker
        queue_s += 2 * worker.running_step_s
    ttft_s = supply.time_s + queue_s + 2 * seat.step_s * bool(load.streams)
    # Streams that come meanwhile are held up too, and all the longer if no target protects them.
    held_up = load.streams + (1 if seat.tpot_s < math.inf else 3)
    cost_s = seat.cost_s + _TTFT_WEIGHT * ttft_s + _LINK_WEIGHT * supply.link_s + held_up * work_s
    total_s = work_s + _REPLY_TOKENS * seat.step_s / (load.streams + 1)
    return _Option(cost_s, Route(supply, None, seat.fits, ttft_s, supply.link_s + work_s, total_s))


def _prefill(worker: Worker, flight: Flight, market: PrefixMarket) -> _Option:
    supply, work_s = _pull_or_recompute(worker, flight, market)
    load = worker.load
    own_s = work_s + worker.costs.chunk_overhead_s(0)
    # The larger a prompt, the fewer it passes. One that is late anyway takes only spare time.
    target_s = flight.job.targets.ttft_s
    ahead_s = load.urgent_s + (load.prefill_s - load.urgent_s) * min(1, work_s / target_s) ** 1.5
    backlog = 0 if work_s > target_s else min(_DEEPEST_BACKLOG, load.prefill_s / target_s)
    ttft_s = max(supply.time_s, ahead_s) + worker.running_step_s + own_s
    # Of two that overlap, the shorter is what either waits for the other.
    cost_s = _TTFT_WEIGHT * (ttft_s + min(work_s, load.prefill_s)) + _LINK_WEIGHT * supply.link_s
    cost_s += work_s * (_TTFT_WEIGHT + _BACKLOG_WEIGHT * backlog)
    return _Option(cost_s, Route(supply, None, True, ttft_s, supply.link_s + own_s, work_s))


def _remote(prefill: _Option, seat: _Seat, flight: Flight, market: PrefixMarket) -> _Option:
    """A prefill worker computes the prompt, and hands it to the seat's worker."""
    route, worker = prefill.route, seat.worker
    history = history_for(worker, route.work_s, market)
    missing = len(flight.tokens) - history.tokens
    link = worker.link_from(route.prefill.worker)
    # All but the last chunk moves while the prompt is computed, unless the link is the slower.
    last_chunk = min(missing, route.prefill.worker.limits.max_step_tokens)
    hand_off_s = max(link.pull_s(last_chunk), link.pull_s(missing) - route.work_s)
    hand_off_s += max(0, route.prefill.worker.sending_until_s - market.now - route.ttft_s)
    pause_weight = (
        _HAND_OFF_WEIGHT * _REPLY_TOKENS / max(8, flight.short_reply) if flight.tpot_s < math.inf else 1
    )
    link_s = history.link_s + link.pull_s(max(1, route.prefill.tokens - history.tokens))  # new pages aside
    cost_s = (
        prefill.cost_s
        + seat.cost_s
        + _TTFT_WEIGHT * history.time_s
        + hand_off_s * pause_weight
        + _LINK_WEIGHT * link_s
    )
    total_s = route.work_s + _REPLY_TOKENS * seat.step_s / (worker.load.streams + 1)
    ttft_s = history.time_s + route.ttft_s
    return _Option(cost_s, Route(route.prefill, history, seat.fits, ttft_s, route.idle_ttft_s, total_s))


def history_for(
    worker: Worker, prefill_s: float, market: PrefixMarket, lender: Worker | None = None
) -> Supply:
    """What the decode worker fetches before the prefill starts: all it can, unless the prefill would hide it.

    A pull that outlasts the prefill would pause the stream after its first token.
    """
    borrowed = market.borrowed(worker, lender)
    match = market.matches[borrowed.lender or worker]
    computing = match.held < match.expected
    return market.own(worker) if computing or borrowed.link_s < prefill_s / 2 else borrowed
