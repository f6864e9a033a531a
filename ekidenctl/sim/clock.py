"""Virtual time."""

import heapq
from collections.abc import Callable, Generator
from itertools import count
from typing import Any

Process = Generator[float, None, None]
"""Yields how long it wants to sleep."""


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, when_s: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (when_s, next(self._order), action, arguments))

    def spawn(self, process: Process) -> None:
        """Runs it until it ends, or until its owner closes it."""
        sleep_s = next(process, None)
        if sleep_s is not None:
            self.at(self.now + sleep_s, self.spawn, process)

    def run_until(self, when_s: float) -> None:
        events = self._events
        while events and events[0][0] <= when_s:
            at_s, _, action, arguments = heapq.heappop(events)
            self.now = max(self.now, at_s)
            action(*arguments)
        self.now = when_s
