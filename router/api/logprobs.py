"""Tokens' log-probabilities, held back for as long as their text is."""

from collections.abc import Callable
from typing import NamedTuple

from ekiden.core.request import Logprobs


class Scored(NamedTuple):
    spelling: bytes  # perhaps part of a character
    logprob: float

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="backslashreplace")


class Position(NamedTuple):
    chosen: Scored
    top: list[Scored]  # likeliest first


class HeldPositions:
    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell
        self._positions: list[Position] = []

    def add(self, token: int, logprobs: Logprobs) -> None:
        top = list(map(self._scored, logprobs.top_tokens, logprobs.top))
        self._positions.append(Position(self._scored(token, logprobs.chosen), top))

    def drop(self, ending: str) -> None:
        """Forget the tokens that spell nothing but a part of `ending`."""
        left_bytes = len(ending.encode())
        while self._positions and (left_bytes := left_bytes - len(self._positions[-1].chosen.spelling)) >= 0:
            self._positions.pop()

    def take(self) -> list[Position]:
        positions, self._positions = self._positions, []
        return positions

    def _scored(self, token: int, logprob: float) -> Scored:
        return Scored(self._spell(token), logprob)
