"""A worker's queue and the router's bookings are added up as they change, not for each event."""

import math
import random
from functools import reduce

import pytest

from ekiden.core.ledger import Ledger
from ekiden.core.messages import Load
from ekiden.scheduler.backlog import Backlog
from ekiden.scheduler.load import add_demand
from router.generation import Targets
from tests.support.toy_cluster import ToyCluster, prompt_of


def test_a_ledger_agrees_with_a_plain_sum():
    rng, ledger, loads = random.Random(0), Ledger(), {}
    for _ in range(500):
        key = rng.choice("abcde")
        assert ledger.strike(key) == (loads.pop(key, None) is not None)
        if rng.random() < 0.4:
            loads[key] = Load(streams=1, tpot_s=rng.choice([1, 2, math.inf]), prefill_s=rng.random())
            ledger.enter(key, loads[key])
        assert ledger.total == pytest.approx(reduce(Load.plus, loads.values(), Load()))
        assert loads or ledger.total == Load()


@pytest.mark.parametrize("prefill", [0, 1])
def test_the_load_of_a_long_queue_is_that_of_its_sequences(prefill):
    cluster = ToyCluster(random.Random(0), prefill=prefill)
    for first in range(30):
        cluster.submit(prompt_of(9, first), 3, targets=Targets(batch=first % 7 == 6))
    worker = cluster.workers["decode-0"]
    while worker.commands:
        worker.take_command()
    scheduler, longest = worker.scheduler, 0
    while cluster.step():
        roster, load = scheduler._roster, scheduler.load(cluster.now)
        sequences = [*roster.admitted.values(), *roster.waiting.in_turn()]
        plain = add_demand(Load(*load[:4]), sequences, scheduler.costs, 16, cluster.now)
        assert (*load[:7], load.prefill_tokens) == (*plain[:7], plain.prefill_tokens)
        longest = max(longest, load.waiting)
    assert longest > 10
    cluster.check_at_rest()


class Waiter:
    def __init__(self, number):
        self.id, self.batch = str(number), number % 3 == 0


def test_a_backlog_prices_each_sequence_once_and_keeps_its_order_while_some_leave():
    backlog, waiters, priced = Backlog(), [Waiter(number) for number in range(50)], []
    for waiter in waiters:
        backlog.add(waiter)
        assert backlog.demand(lambda one: priced.append(one) or Load(streams=1)).streams == len(backlog)
    assert priced == waiters

    seen = []
    for waiter in backlog.in_turn():
        seen.append(waiter)
        if int(waiter.id) % 2:
            backlog.discard(waiter.id)
    assert seen == sorted(waiters, key=lambda waiter: waiter.batch)
    assert backlog.demand(None).streams == len(backlog) == 25
