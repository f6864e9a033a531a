"""One job's tokens, as the events that every API writes its reply from."""

import time
from dataclasses import dataclass, field
from typing import Literal

from router.generation import Generation, Journey, Progress
from router.text.detokenizer import Detokenizer
from router.text.stops import StopScanner


@dataclass(slots=True)
class Delta:
    """More of one choice. The text is empty if its tokens complete nothing that can be shown yet."""

    index: int
    text: str = field(repr=False)
    finish: Literal["stop", "length"] | None


class Choice:
    def __init__(
        self, index: int, generation: Generation, detokenizer: Detokenizer, stops: StopScanner
    ) -> None:
        self._index = index
        self._generation = generation
        self._detokenizer = detokenizer
        self._stops = stops
        self._first_token_s = 0.0
        self.latest: Progress | None = None
        self.completion_tokens = 0
        self.tpot_s: float | None = None  # known once it has finished, if it has two tokens

    @property
    def journey(self) -> Journey:
        return self._generation.journey

    async def next(self) -> Delta:
        progress = await self._generation.next()
        if self.latest is None:
            self._first_token_s = time.monotonic()
        self.latest = progress
        delta = self._read(progress)
        if delta.finish:
            self.close()
            if self.completion_tokens > 1:
                self.tpot_s = (time.monotonic() - self._first_token_s) / (self.completion_tokens - 1)
        return delta

    def close(self) -> None:
        self._generation.close()

    def _read(self, progress: Progress) -> Delta:
        """Token by token, so that the count at a stop string does not depend on how tokens were batched."""
        shown = progress.tokens[:-1] if progress.finish == "stop" else progress.tokens
        text = ""
        for count, token in enumerate(shown, start=1):
            text += self._stops.push(self._detokenizer.push(token))
            if self._stops.stopped:
                self.completion_tokens += count
                return Delta(self._index, text, "stop")
        self.completion_tokens += len(progress.tokens)
        if progress.finish:
            text += self._stops.push(self._detokenizer.flush())
            text += self._stops.held
        return Delta(self._index, text, "stop" if self._stops.stopped else progress.finish)
