"""Where a stream's guesses come from, and how often each source has been right.

A guess is scored against the tokens that follow, whether or not a step verified it. So the odds stay
current while speculation is not worth its cost.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from ekiden.core.request import Tokens

LONGEST_MATCH = 16  # longer ones are no likelier to go on
_PRIOR_TRIALS = 4
_REMEMBERED_TRIALS = 200


class Proposal(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # that each is kept, which takes all those before it to be right


class Odds:
    """That a guess is right if those before it were, by its kind. Kinds past the last count as that."""

    def __init__(self, priors: Iterable[float]) -> None:
        self._rates = list(priors)
        self._trials = [_PRIOR_TRIALS] * len(self._rates)

    def note(self, kind: int, right: bool) -> None:
        kind = min(kind, len(self._rates) - 1)
        self._trials[kind] = trials = min(self._trials[kind] + 1, _REMEMBERED_TRIALS)
        self._rates[kind] += (right - self._rates[kind]) / trials

    def chances(self, first_kind: int, guesses: int) -> list[float]:
        rates = self._rates[first_kind : first_kind + guesses]
        return list(accumulate(rates + self._rates[-1:] * (guesses - len(rates)), mul))


class Lookup:
    """Guesses that a text goes on as it did the last time that it ended alike. A kind is a match's length."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens  # the sequence's own array, which grows
        self.source = 0  # just past the earlier place; 0 if there is none
        self._matched = 0
        self._searched = 0  # the length at the last search

    @property
    def is_lost(self) -> bool:
        return not self.source and self._searched < len(self._tokens)

    def search(self) -> None:
        """Find the longest match, and the latest among equals."""
        tokens = np.frombuffer(self._tokens, np.int32)
        self._searched, self._matched = len(tokens), 0
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(ends) and self._matched < LONGEST_MATCH:
            self.source, self._matched = int(ends[-1]) + 1, self._matched + 1
            ends = ends[ends >= self._matched]
            ends = ends[tokens[ends - self._matched] == tokens[-1 - self._matched]]

    def follow(self, new_tokens: int, odds: Odds) -> None:
        """Call when the sequence has grown, if there is a source."""
        for token in self._tokens[-new_tokens:]:
            odds.note(self._matched, right := token == self._tokens[self.source])
            if not right:
                self.source = 0
                return
            self.source, self._matched = self.source + 1, self._matched + 1

    def propose(self, most: int, odds: Odds) -> Proposal:
        if not self.source:
            return Proposal()
        tokens = self._tokens[self.source : self.source + most]
        tokens = (tokens * -(-most // max(1, len(tokens))))[:most]  # a match that reaches the end is a loop
        return Proposal(tokens, odds.chances(self._matched, len(tokens)))


class Head:
    """The guesses that the model's prediction head made after the last token. A kind is a guess's depth."""

    def __init__(self) -> None:
        self.guesses: Sequence[int] = ()

    def follow(self, tokens: Sequence[int], next_guesses: Sequence[int], odds: Odds) -> None:
        for depth, (guess, token) in enumerate(zip(self.guesses, tokens, strict=False)):
            odds.note(depth, guess == token)
            if guess != token:
                break
        self.guesses = next_guesses

    def propose(self, most: int, odds: Odds) -> Proposal:
        tokens = self.guesses[:most]
        return Proposal(tokens, odds.chances(0, len(tokens)))
