"""What a worker does to spend less Python on each token."""

import asyncio

import pytest

from ekiden.core.messages import Start
from ekiden.core.request import Request, Sampling, token_array
from ekiden.cost.model import Work
from ekiden.scheduler.pacer import Pacer, Speculation
from ekiden.scheduler.scheduler import Scheduler
from ekiden.worker.switchboard import Switchboard
from tests.support.checksum_runner import COSTS, continuation
from tests.support.local_cluster import ROLES, checksum_runner, local_cluster

STREAM = Work(streams=1)


def run_plans(pacer, count, step_s, work=STREAM, kind=None):
    sizes = []
    for _ in range(count):
        sizes.append(steps := pacer.steps_within(0.05))
        pacer.submitted(work, steps, start_s := pacer._last_end_s, kind)
        pacer.finished(start_s + steps * step_s)
    return sizes


@pytest.mark.parametrize(
    ("step_s", "sizes"),
    [(0.001, [1, 1, 1, 1, 2, 2, 3, 3, 4, 4]), (0.02, [1, 1, 1, 1, 2, 2, 2, 2, 2, 2]), (0.2, [1] * 10)],
)
def test_plans_grow_as_far_as_their_time_allows(step_s, sizes):
    assert run_plans(Pacer(COSTS.step), 10, step_s) == sizes


@pytest.mark.parametrize("event", [{"work": Work(1, 32)}, {"kind": Speculation(None, 1)}])
def test_a_prompt_or_a_guess_makes_plans_short_again(event):
    pacer = Pacer(COSTS.step)
    assert run_plans(pacer, 10, 0.001)[-1] == 4
    run_plans(pacer, 1, 0.001, **event)
    assert run_plans(pacer, 2, 0.001) == [1, 1]


@pytest.mark.parametrize(("plan_s", "most_steps"), [(0, 1), (60, 4)])
def test_long_plans_give_the_same_tokens(plan_s, most_steps):
    runner, sizes = checksum_runner("decode"), []
    submit = runner.submit
    runner.submit = lambda plan: sizes.append(plan.steps) or submit(plan)

    async def run():
        async with local_cluster({"prefill-0": checksum_runner("prefill")}) as cluster:
            await cluster.add("decode-0", runner, plan_s=plan_s)
            await cluster.connected()
            assert (await cluster.complete([1, 2, 3], 50))[0] == continuation([1, 2, 3], 50)

    asyncio.run(run())
    assert max(sizes) == most_steps


def test_another_routers_stream_is_reported_now_and_then_but_its_end_at_once():
    runner = checksum_runner("decode", page_size=64)
    scheduler = Scheduler(runner.info, [ROLES["decode"]], COSTS.step, 30)
    board, own, other = Switchboard(scheduler), [], []
    line = board.connect(own.append)
    board.connect(other.append)
    board.receive(line, [Start(Request("a", token_array([1, 2, 3]), 53, Sampling(), frozenset(), b""))], 0)
    scheduler.tick(now := 0)
    while plan := scheduler.plan(now):
        scheduler.apply(runner.submit(plan)(), now := now + 0.01)
        board.report(now, 0, {})
    assert len(own) == 50
    assert 5 <= len(other) <= 7
    assert other[-1].load == scheduler.load(now)
