"""Which guesses a step verifies: those that give the most tokens a second, which may be none."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ekiden.cache.manager import CacheManager
from ekiden.core.step import Limits, StepShape
from ekiden.cost.model import StepCosts, Work
from ekiden.scheduler.guessers import LONGEST_MATCH, Odds, Proposal
from ekiden.scheduler.pacer import Pacer, Speculation
from ekiden.scheduler.sequence import Sequence, TokenIds

_LEAST_GAIN = 1.08  # a verifying step cannot be planned ahead, and its gain is only an estimate
# Lookup's odds are the whole worker's, and replies that copy raise them for the others, whose matches are
# mostly accidents. Where a verifying step is dear, those would lose more than marginal bets gain.
_LOOKUP_TRUST = 0.65
_SEARCHES_PER_STEP = 4  # one takes about 50 us in 100,000 tokens
_PROBE_EVERY = 64  # steps; then the head is tried if it was not in use, and rested if it was


class Bet(NamedTuple):
    """What speculation makes of a step."""

    work: Work
    guesses: Mapping[Sequence, TokenIds] = {}
    kind: Speculation | None = None
    waits: bool = False  # for the plan in flight, since guesses must follow its tokens


class Speculator:
    def __init__(self, limits: Limits, pacer: Pacer, cache: CacheManager) -> None:
        self._cache = cache
        self._limits = limits
        self._pacer = pacer
        self._lookup_odds = Odds(matched / (matched + 4) for matched in range(LONGEST_MATCH + 1))
        self._head_odds = Odds([0.6] * limits.head_guesses)
        self._steps = 0

    def follow(self, sequence: Sequence, tokens: TokenIds, head_guesses: TokenIds) -> None:
        """Call when a sequence has been given these tokens."""
        if sequence.lookup.source:
            sequence.lookup.follow(len(tokens), self._lookup_odds)
        if head_guesses or sequence.head.guesses:
            sequence.head.follow(tokens, head_guesses, self._head_odds)

    def with_head(self, costs: StepCosts) -> StepCosts:
        """For those who predict TPOT. Lookup is left out: it gains much, but only now and then."""
        if not (guesses := self._limits.head_guesses):
            return costs
        return costs._replace(guesses=guesses, accepted=1 + sum(self._head_odds.chances(0, guesses)))

    def bet(self, streams: list[Sequence], work: Work, shapes: list[StepShape], behind_a_plan: bool) -> Bet:
        """For a step of these streams alone, whose `work` is that with no guesses."""
        depth = self._head_depth(work, shapes) if self._limits.head_guesses else 0
        bet = self._choose(streams, work, shapes, depth)
        if behind_a_plan and (depth or bet.guesses):
            return bet._replace(waits=True)
        self._steps += 1
        if self._limits.head_guesses and not self._steps % _PROBE_EVERY:
            depth = int(not depth)

        # Nobody is preempted for the sake of a guess.
        guesses = {s: some for s, some in bet.guesses.items() if self._has_room(s, len(some))}
        if depth and not all(self._has_room(s, len(guesses.get(s, ())) + depth) for s in streams):
            depth = 0
        shape = bet.kind.verifying_shape if bet.kind and guesses else None
        return Bet(
            bet.work if guesses else work, guesses, Speculation(shape, depth) if shape or depth else None
        )

    def _has_room(self, stream: Sequence, more_tokens: int) -> bool:
        length = stream.length + more_tokens
        return length <= self._limits.max_context and self._cache.grow(stream.table, length)

    def _head_depth(self, work: Work, shapes: list[StepShape]) -> int:
        """How many guesses the head should make for each of these streams, for the next step to verify."""
        rates = [work.streams / self._pacer.plain_s(work) * _LEAST_GAIN]
        chances = self._head_odds.chances(0, self._limits.head_guesses)
        streams = -(-work.streams // self._limits.ranks)
        for depth in range(1, len(chances) + 1):
            if shape := _smallest(shapes, streams * (1 + depth), streams):
                verifying = self._verifying(work, work.streams * depth, shape)
                step_s = self._pacer.speculative_s(verifying, Speculation(shape, depth))
                rates.append(work.streams * (1 + sum(chances[:depth])) / step_s)
        return rates.index(max(rates))

    def _choose(self, streams: list[Sequence], work: Work, shapes: list[StepShape], depth: int) -> Bet:
        crowds = Counter(sequence.rank for sequence in streams)
        shapes = [shape for shape in shapes if shape.sequences >= max(crowds.values())]
        if not shapes or any(sequence.parks or sequence.table.marks for sequence in streams):
            return Bet(work)  # those save their state, which a verifying step does not
        lost = [sequence for sequence in streams if sequence.lookup.is_lost]
        for turn in range(min(len(lost), _SEARCHES_PER_STEP)):
            lost[(self._steps * _SEARCHES_PER_STEP + turn) % len(lost)].lookup.search()

        plain_s = self._pacer.plain_s(work)
        # A guess must bring its tokens faster than a plain step does, even where the shape has room.
        marginal_s = self._pacer.plain_s(self._verifying(work, 1, shapes[0])) - self._pacer.plain_s(
            self._verifying(work, 0, shapes[0])
        )
        least_chance = max(0.05, marginal_s * len(streams) / plain_s)
        proposals = {sequence: self._propose(sequence) for sequence in streams}
        offers = [(c, s) for s, proposal in proposals.items() for c in proposal.chances if c > least_chance]
        offers.sort(key=lambda offer: -offer[0])

        best, best_rate = Bet(work), len(streams) / plain_s * _LEAST_GAIN
        for shape in shapes if offers else ():
            room = {rank: shape.tokens - crowd for rank, crowd in crowds.items()}
            counts: Counter[Sequence] = Counter()
            gains = dict.fromkeys(streams, 1.0)
            for chance, sequence in offers:
                if room[sequence.rank] > 0:
                    room[sequence.rank] -= 1
                    counts[sequence] += 1
                    gains[sequence] += chance
            verifying = self._verifying(work, counts.total(), shape)
            step_s = self._pacer.speculative_s(verifying, Speculation(shape, depth))
            # Streams with no good guesses sit through the longer step too.
            in_time = all(step_s <= gain * max(s.tpot_s, plain_s) for s, gain in gains.items())
            if counts and in_time and (rate := sum(gains.values()) / step_s) > best_rate:
                tokens = {sequence: proposals[sequence].tokens[:count] for sequence, count in counts.items()}
                best, best_rate = Bet(verifying, tokens, Speculation(shape, depth)), rate
            if counts.total() == len(offers):
                break
        return best

    def _propose(self, sequence: Sequence) -> Proposal:
        """All of a span's draws share one `Sampling`, so none passes `min_length`."""
        request, length = sequence.request, sequence.length
        end = request.min_length if length < request.min_length else request.max_length
        most = min(self._limits.max_guesses, min(end, request.max_length) - length - 1)
        tokens, chances = sequence.lookup.propose(most, self._lookup_odds)
        looked_up = Proposal(tokens, [_LOOKUP_TRUST * chance for chance in chances])
        if not self._limits.head_guesses:
            return looked_up
        return max(sequence.head.propose(most, self._head_odds), looked_up, key=lambda one: sum(one.chances))

    def _verifying(self, work: Work, guesses: int, shape: StepShape) -> Work:
        tokens = work.streams + guesses
        return work._replace(streams=tokens, idle=max(0, self._limits.ranks * shape.tokens - tokens))


def _smallest(shapes: list[StepShape], tokens: int, sequences: int) -> StepShape | None:
    return next((shape for shape in shapes if shape.tokens >= tokens and shape.sequences >= sequences), None)
