from collections import Counter

import pytest

from ekidenctl.load.closed_loop import ClosedLoop
from ekidenctl.load.open_loop import OpenLoop
from ekidenctl.load.recorder import Window
from ekidenctl.load.replay import ReplaySettings
from ekidenctl.load.script import Shape, TimedRequest, Turn
from ekidenctl.load.swing import Swing, SwungAgents, SwungRate

WINDOW = Window(ramp_s=100, duration_s=100, drain_s=100)
RISING = Swing([0.25, 1], WINDOW)


def per_100_s(times_s):
    counts = Counter(int(at_s // 100) for at_s in times_s)
    return [counts[index] for index in range(3)]


def test_a_timed_trace_follows_the_swing():
    requests = [TimedRequest(at_s, Shape(10, 10), None) for at_s in range(50)]
    replay = SwungRate(OpenLoop(requests, ReplaySettings(8, WINDOW.deadline_s, 1000)), RISING)
    assert per_100_s(at_s for at_s, _ in replay.begin()) == pytest.approx([200, 500, 800], rel=0.02)


def test_agents_follow_the_swing():
    loop = ClosedLoop([(Turn(Shape(10, 10)),)], ReplaySettings(40, WINDOW.deadline_s, 1000))
    replay, times_s = SwungAgents(loop, RISING, 40), []
    due = list(replay.begin())
    while due:
        at_s, call = due.pop()
        times_s.append(at_s)
        due += replay.after(call, at_s + 1)
    assert per_100_s(times_s) == pytest.approx([1000, 2500, 4000], rel=0.02)
