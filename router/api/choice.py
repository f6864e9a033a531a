"""One job's tokens, as the events that every API writes its reply from."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Literal, TypeAlias

from router.api.logprobs import HeldPositions, Position
from router.generation import Generation, Journey, Progress
from router.text.reader import Piece
from router.text.reply import ReplyParser
from router.text.stops import StopScanner

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Delta:
    """More of one choice. It has no pieces if its tokens complete nothing that can be shown yet."""

    index: int
    pieces: list[Piece] = field(repr=False)
    finish: Finish | None = None
    stop_string: str = field(default="", repr=False)  # the one that ended it
    logprobs: list[Position] = field(default_factory=list, repr=False)

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.logprobs += later.logprobs
        if later.finish:
            self.pieces, self.finish, self.stop_string = _joined(self.pieces), later.finish, later.stop_string


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Neighbours of one kind become one piece, except that each call stays its own."""
    whole: list[Piece] = []
    for kind, run in groupby(pieces, itemgetter(0)):
        texts = [text for _, text in run]
        whole += [(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return whole


class Choice:
    def __init__(
        self,
        index: int,
        generation: Generation,
        parser: ReplyParser,
        stops: StopScanner,
        positions: HeldPositions,
        min_tokens: int,
    ) -> None:
        self._index = index
        self._generation = generation
        self._parser = parser
        self._stops = stops
        self._positions = positions
        self._min_tokens = min_tokens
        self._has_called = False
        self._first_token_s = 0.0
        self.latest: Progress | None = None
        self.completion_tokens = 0
        self.tpot_s: float | None = None  # known once it has finished, if it has two tokens

    @property
    def journey(self) -> Journey:
        return self._generation.journey

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    async def next(self) -> Delta:
        """Token by token, so that the count at a stop string does not depend on how tokens were batched."""
        progress = await self._generation.next()
        if self.latest is None:
            self._first_token_s = time.monotonic()
        self.latest = progress
        delta, stops = Delta(self._index, []), self._stops
        for at, token in enumerate(progress.tokens[:-1] if progress.finish == "stop" else progress.tokens):
            self.completion_tokens += 1
            if progress.logprobs:
                self._positions.add(token, progress.logprobs[at])
            self._show(self._parser.push(token), delta.pieces)
            if stops.stopped:
                break
        if progress.finish or stops.stopped:
            self._end(delta, progress)
        elif progress.logprobs and delta.pieces and not stops.held:
            delta.logprobs = self._positions.take()
        if len(delta.pieces) > 1:
            delta.pieces = _joined(delta.pieces)
        return delta

    def close(self) -> None:
        self._generation.close()

    def _show(self, pieces: Iterable[Piece], shown: list[Piece]) -> None:
        """Stop strings count in content only, so that none cuts reasoning or a call's arguments."""
        for kind, text in pieces:
            if kind == "call":
                self._has_called = True
                self._release(shown)
            elif kind == "content" and self.completion_tokens > self._min_tokens:
                text = self._stops.push(text)
            if text:
                shown.append((kind, text))
            if self._stops.stopped:
                return

    def _release(self, shown: list[Piece]) -> None:
        if self._stops.held:
            shown.append(("content", self._stops.held))
            self._stops.held = ""

    def _end(self, delta: Delta, progress: Progress) -> None:
        stops = self._stops
        if not stops.stopped:
            self._show(self._parser.finish(), delta.pieces)
            self._release(delta.pieces)
            self.completion_tokens += progress.finish == "stop"
        if stops.stopped:
            self._positions.drop(stops.cut)
        if progress.finish == "length" and not stops.stopped:
            delta.finish = "length"
        elif self._has_called:
            delta.finish = "tool_calls"
        else:
            delta.finish, delta.stop_string = "stop", stops.stopped
        delta.logprobs = self._positions.take()
        self.close()
        if self.completion_tokens > 1:
            self.tpot_s = (time.monotonic() - self._first_token_s) / (self.completion_tokens - 1)
