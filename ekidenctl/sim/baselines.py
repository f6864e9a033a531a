"""Other systems' routing rules, written from their published descriptions, to run over our engine.

Each gets the same exact prefix index, host tier, chunked prefill and hand-off as our own policy.
None knows the latency targets, so none queues or refuses a request.
"""

from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from router.policy.fleet import Fleet
from router.policy.flight import Flight
from router.policy.placement import history_for
from router.policy.prefix_market import PrefixMarket
from router.policy.route import Route
from router.policy.worker import Worker

_HOST_CREDIT = 0.75


class Candidate(NamedTuple):
    worker: Worker
    prompt_tokens: int
    on_device: int  # tokens
    cached: int

    @property
    def uncached(self) -> int:
        return self.prompt_tokens - self.cached


Rule = Callable[[list[Candidate]], list[float]]
"""Scores the candidates of one pool. The lowest wins, and ties take turns."""


def _round_robin(candidates: list[Candidate]) -> list[float]:
    return [0.0] * len(candidates)


def _lmetric(candidates: list[Candidate]) -> list[float]:
    return [(c.worker.load.prefill_tokens + c.uncached) * (c.worker.sequences + 1) for c in candidates]


def _dynamo(overlap_weight: float) -> Rule:
    def rule(candidates: list[Candidate]) -> list[float]:
        return [
            overlap_weight
            * (c.worker.load.prefill_tokens + c.uncached + (1 - _HOST_CREDIT) * (c.cached - c.on_device))
            + c.worker.load.context
            for c in candidates
        ]

    return rule


def _llm_d(candidates: list[Candidate]) -> list[float]:
    queues = [c.worker.sequences for c in candidates]
    shortest = min(queues)
    spread = max(queues) - shortest or 1
    return [
        -3 * c.cached / c.prompt_tokens
        + 2 * (queue - shortest) / spread
        + 2 * c.worker.load.pages_in_use / c.worker.hello.info.pages
        for c, queue in zip(candidates, queues, strict=True)
    ]


def _llm_d_sticky(backlog_limit_s: float) -> Rule:
    def stays(c: Candidate) -> bool:
        return c.cached >= 0.8 * c.prompt_tokens and c.worker.load.prefill_s <= backlog_limit_s

    def rule(candidates: list[Candidate]) -> list[float]:
        any_stays = any(map(stays, candidates))
        # Among equals, the fewest streams: the published rule leaves ties open.
        return [
            c.worker.load.prefill_tokens + c.uncached + c.worker.sequences
            if stays(c) or not any_stays
            else float("inf")
            for c in candidates
        ]

    return rule


RULES: dict[str, Rule] = {
    "round-robin": _round_robin,
    "lmetric": _lmetric,
    "dynamo": _dynamo(1),
    "dynamo-overlap": _dynamo(4),
    "llm-d": _llm_d,
    "llm-d-sticky": _llm_d_sticky(1.0),
}


class BaselinePolicy:
    def __init__(self, fleet: Fleet, rule: Rule, local_tokens: int) -> None:
        """Prompts with fewer than `local_tokens` missing on their decode worker are computed there."""
        self._fleet = fleet
        self._rule = rule
        self._local_tokens = local_tokens
        self._turns = count(1)
        self._last_turn: Counter[Worker] = Counter()

    def route(self, flight: Flight, now: float) -> Route | None:
        market, length = PrefixMarket(self._fleet, flight, now), len(flight.tokens)
        decode = self._pick(self._fleet.ready("decode"), flight, market)
        prefillers = self._fleet.ready("prefill")
        if not prefillers or decode.uncached < self._local_tokens:
            return Route(market.own(decode.worker))
        worker = self._pick(prefillers, flight, market).worker
        # It may read the history from the decode worker, and that one from it.
        supply = market.borrowed(worker, decode.worker)
        work_s = worker.prefill_s(supply.tokens, length)
        return Route(supply, history_for(decode.worker, work_s, market, lender=worker))

    def new_home(self, flight: Flight, now: float) -> Route | None:
        return None

    def is_overloaded(self, worker: Worker) -> bool:
        return False

    def note_finished(self, flight: Flight, now: float) -> None:
        pass

    def _pick(self, workers: list[Worker], flight: Flight, market: PrefixMarket) -> Candidate:
        size = flight.page_size
        candidates = [
            Candidate(
                w, len(flight.tokens), market.matches[w].on_device * size, market.matches[w].expected * size
            )
            for w in workers
        ]
        scores = dict(zip(workers, self._rule(candidates), strict=True))
        best = min(candidates, key=lambda c: (scores[c.worker], self._last_turn[c.worker]))
        self._last_turn[best.worker] = next(self._turns)
        return best
