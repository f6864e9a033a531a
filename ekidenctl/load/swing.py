"""A load that rises and falls."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from ekidenctl.load.recorder import Window
from ekidenctl.load.replay import Arrival, Call, Replay


class Swing:
    """Shares of the full load at evenly spaced times of the window, joined by straight lines."""

    def __init__(self, shares: Sequence[float], window: Window) -> None:
        def share(at_s: float) -> float:
            place = min(1, max(0, at_s - window.ramp_s) / window.duration_s) * (len(shares) - 1)
            before, after = shares[math.floor(place)], shares[math.ceil(place)]
            return before + (after - before) * (place % 1)

        self.by_second = [share(second) for second in range(math.ceil(window.deadline_s) + 1)]


class SwungAgents:
    """The agents with the lowest numbers are live. The others pause between two turns, until they are."""

    def __init__(self, replay: Replay, swing: Swing, agents: float) -> None:
        self.left_out = replay.left_out
        self._replay = replay
        self._live = [round(share * agents) for share in swing.by_second]

    def warm_up(self) -> list[Call]:
        return [call for call in self._replay.warm_up() if _agent(call) < self._live[0]]

    def begin(self) -> Iterable[Arrival]:
        return sorted(self._delay(self._replay.begin(), 0), key=lambda arrival: arrival.at_s)

    def after(self, call: Call, now: float) -> list[Arrival]:
        return list(self._delay(self._replay.after(call, now), now))

    def _delay(self, arrivals: Iterable[Arrival], now: float) -> Iterator[Arrival]:
        for at_s, call in arrivals:
            agent, seconds = _agent(call), range(int(at_s), len(self._live))
            live_s = next((second for second in seconds if agent < self._live[second]), None)
            if live_s is not None:
                yield Arrival(at_s if live_s <= at_s else live_s + at_s - now, call)


class SwungRate:
    """The trace's own clock runs slower while the load is lower."""

    def __init__(self, replay: Replay, swing: Swing) -> None:
        self.left_out, self.warm_up, self.after = replay.left_out, replay.warm_up, replay.after
        self._replay, self._shares = replay, swing.by_second

    def begin(self) -> Iterator[Arrival]:
        played_s = list(accumulate(self._shares))  # of the trace, by the end of each second
        for at_s, call in self._replay.begin():
            if (second := bisect_right(played_s, at_s)) == len(played_s):
                return
            yield Arrival(second + 1 - (played_s[second] - at_s) / self._shares[second], call)


def _agent(call: Call) -> int:
    return int(call.conversation.partition(".")[0])
