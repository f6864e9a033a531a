"""The cost model itself: a few prices, and the quantities that they multiply."""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

HEAD_SHARE = 0.04  # of a step, what each guess of the prediction head is first taken to add


class Work(NamedTuple):
    """The size of one step."""

    streams: int = 0  # sequences that advance by one token
    tokens: int = 0  # of prompts, with the padding up to the compiled shape
    context: int = 0  # tokens whose KV is read
    pairs: float = 0  # of a prompt's token and one that it attends to
    idle: int = 0  # tokens that only pad the other ranks to the busiest one's shape

    def with_streams(self, streams: int, context: int) -> "Work":
        return Work(self.streams + streams, self.tokens, self.context + context, self.pairs)

    def with_chunk(self, start: int, tokens: int) -> "Work":
        pairs = self.pairs + attention_pairs(start, tokens)
        return Work(self.streams, self.tokens + tokens, self.context + start + tokens, pairs)


def joint_work(ranks: Sequence[Work], shape_tokens: int = 0) -> Work:
    """Of a step, from each rank's with no padding. Attention takes all ranks as long as the busiest."""
    streams, tokens = sum([rank.streams for rank in ranks]), sum([rank.tokens for rank in ranks])
    context, pairs = max([rank.context for rank in ranks]), max([rank.pairs for rank in ranks])
    idle = 0
    if tokens:
        tokens += shape_tokens - max([rank.streams + rank.tokens for rank in ranks])
        idle = len(ranks) * shape_tokens - streams - tokens
    return Work(streams, tokens, len(ranks) * context, len(ranks) * pairs, idle)


class StepCosts(NamedTuple):
    fixed_s: float  # launches, collectives, and reading the weights that every token uses
    experts_s: float  # reading all the experts; a step pays for the share that it touches
    stream_s: float
    token_s: float
    context_s: float
    pair_s: float
    expert_miss: float  # the chance that one token does not choose a given expert
    ranks: float = 1
    idle_share: float = 0  # of `token_s`, what a token costs that goes to no expert
    guesses: float = 0  # by the model's prediction head, for each stream
    accepted: float = 1  # the tokens that a stream gets from a step that verifies those

    def parts_s(self, work: Work) -> tuple[float, ...]:
        """A step's time, by the price that it comes from. If guessing pays, a token's share of a step's."""
        plain = self._parts_s(*work)
        if work.tokens or not self.guesses:
            return plain
        share = (1 + HEAD_SHARE * self.guesses) / self.accepted
        verifying = self._parts_s(work.streams * (1 + self.guesses), *work[1:])
        return min(plain, tuple(part_s * share for part_s in verifying), key=sum)

    def _parts_s(
        self, streams: float, tokens: int, context: int, pairs: float, idle: int
    ) -> tuple[float, ...]:
        return (
            self.fixed_s,
            self.experts_s * (1 - self.expert_miss ** (streams + tokens)),
            self.stream_s * streams,
            self.token_s * (tokens + self.idle_share * idle),
            self.context_s * context,
            self.pair_s * pairs,
        )

    def step_s(self, work: Work) -> float:
        return sum(self.parts_s(work))

    def decode_s(self, streams: int, context: int) -> float:
        """However evenly streams are spread, the busiest rank has up to one more than the others."""
        uneven = (self.ranks - 1) * context / streams if streams else 0
        return sum(self.parts_s(Work(streams, 0, context + int(uneven))))

    def prefill_s(self, start: int, tokens: int, step_tokens: int) -> float:
        """For the prompt tokens from `start`, when full steps of `step_tokens` share their overhead.

        A prompt runs on one rank. This is its time if the others have none.
        """
        token_s = self.token_s * (1 + (self.ranks - 1) * self.idle_share)
        token_s += (self.fixed_s + self.experts_s) / step_tokens
        attention_s = attention_pairs(start, tokens) * self.pair_s + start * self.context_s
        return tokens * token_s + self.ranks * attention_s

    def chunk_overhead_s(self, streams: int) -> float:
        """What any prompt chunk adds, however small: to a step of `streams`, or as a step of its own."""
        return self.experts_s * self.expert_miss**streams + (0 if streams else self.fixed_s)

    def scaled(self, factors: Iterable[float]) -> "StepCosts":
        """With a factor for each price."""
        return StepCosts(*map(mul, self[:PRICES], factors), *self[PRICES:])


PRICES = 6


def attention_pairs(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)


class Link(NamedTuple):
    fixed_s: float  # the round trips
    token_s: float
    state_s: float = 0  # a snapshot of recurrent state

    def pull_s(self, tokens: int) -> float:
        return self.fixed_s + self.state_s + tokens * self.token_s if tokens > 0 else 0.0


class Links(NamedTuple):
    host: Link  # from a worker's own host tier
    group: Link  # from a worker that shares its runtime
    network: Link


class Costs(NamedTuple):
    step: StepCosts
    links: Links

    def scaled(self, factor: float) -> "Costs":
        links = (Link(*(price * factor for price in link)) for link in self.links)
        return Costs(self.step.scaled([factor] * PRICES), Links(*links))


class Learner:
    """Corrects the prices from measured steps.

    Each price takes the blame for an error in proportion to its share of the step. The correction is
    a factor, so prices stay positive, and it shrinks with evidence, so one slow step changes little.
    """

    _SLOWEST_RATE = 0.03
    _LARGEST_ERROR = 1.0  # as a logarithm

    def __init__(self, prior: StepCosts) -> None:
        self.costs = prior
        self._evidence = [0.0] * PRICES

    def observe(self, work: Work, measured_s: float) -> None:
        parts_s = self.costs.parts_s(work)
        predicted_s = sum(parts_s)
        if measured_s <= 0 or predicted_s <= 0:
            return
        error = max(-self._LARGEST_ERROR, min(self._LARGEST_ERROR, math.log(measured_s / predicted_s)))
        prices = list(self.costs)
        for index, part_s in enumerate(parts_s):
            if share := part_s / predicted_s:
                rate = max(self._SLOWEST_RATE, 1 / (1 + self._evidence[index] / 4))
                prices[index] *= math.exp(rate * share * error)
                self._evidence[index] += share
        self.costs = StepCosts(*prices)
