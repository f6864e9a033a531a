import math
import random
from types import SimpleNamespace

import pytest

from router.generation import Targets
from router.policy.shares import Shares
from router.policy.waiting import Wait, WaitingRoom


class Waiter:
    """As much of a flight as the room reads."""

    def __init__(self, rng):
        self.job = SimpleNamespace(tenant=rng.choice("abc"), targets=Targets(batch=rng.random() < 0.2))
        self.tpot_s, self.late, self.arrived_s = (
            rng.choice([1, 2, math.inf]),
            rng.random() < 0.3,
            rng.random(),
        )
        self.wait = Wait(rng.choice([math.inf, rng.random()]), rng.random(), rng.choice([0, 0, 1, 2]))


class CountedShares(Shares):
    lookups = 0

    def usage(self, tenant, now):
        self.lookups += 1
        return super().usage(tenant, now)


def fill(rng, count):
    shares = CountedShares({})
    shares.charge("a", 1, 0)
    room, waiters = WaitingRoom(shares), [Waiter(rng) for _ in range(count)]
    for waiter in waiters:
        room.enter(waiter, waiter.wait)
    return room, waiters, shares


def rank(waiter, turn_s=None):
    return waiter.job.targets.batch, waiter.job.tenant == "a", turn_s or waiter.wait.turn_s, waiter.arrived_s


@pytest.mark.parametrize("seed", range(10))
def test_the_lines_agree_with_one_sorted_list(seed):
    rng = random.Random(seed)
    room, waiters, _ = fill(rng, 80)
    for _ in range(20):
        room.leave(waiters.pop(rng.randrange(len(waiters))))
        new = Waiter(rng)
        ahead = [one for one in waiters if rank(one) <= rank(new, math.inf)]
        assert room.count_ahead(new, 0) == sum(not one.late and one.tpot_s >= new.tpot_s for one in ahead)
        assert room.long_work_ahead_s(new, 0) == sum(one.wait.long_s for one in ahead)

    overdue = sorted((one for one in waiters if one.wait.latest_s <= 0.5), key=lambda one: one.wait.latest_s)
    assert list(room.call(0.5))[-len(overdue) :] == overdue
    for called, expected in zip(room.call(0), sorted(waiters, key=rank), strict=True):
        assert called is expected
        room.leave(called)
    assert not (room._lines or room._by_latest)


def test_an_event_does_not_look_at_every_request():
    rng = random.Random(0)
    room, waiters, shares = fill(rng, 2000)
    room.count_ahead(Waiter(rng), 0)
    list(room.call(0))
    assert shares.lookups < len(waiters) / 2
