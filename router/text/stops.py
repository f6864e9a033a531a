"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """The stop string that is complete first wins, so the result does not depend on the pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._longest = max(map(len, stops), default=0)
        self.held = ""  # the end of the text, while it may be the start of a stop string
        self.stopped = ""  # the stop string that was found
        self.cut = ""  # that string, and what followed it in the last piece

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held, self.stopped, self.cut = "", text[start:end], text[start:]
            return text[:start]
        starts = range(max(len(text) - self._longest, 0), len(text))
        clear = next((start for start in starts if self._begins_stop(text[start:])), len(text))
        self.held = text[clear:]
        return text[:clear]

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
