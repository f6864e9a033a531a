"""How a worker's process ends, and what becomes of its stream."""

import asyncio
import gc
import signal
from concurrent.futures import Future
from pathlib import Path

import pytest

from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.worker import process
from ekidenctl.parts import PARTS
from tests.support.checksum_runner import continuation
from tests.support.faulty_worker import equip
from tests.support.local_cluster import checksum_runner, eventually, local_cluster
from tests.support.processes import Deployment, wait_for

PROMPT, TOKENS = list(range(41)), 1500  # which would take the slow worker 150 s


@pytest.fixture
def slow(request, tmp_path):
    """A deployment whose first process is a slow worker."""
    config = {"runner": "timed", "prefill": {"workers": 0}} | getattr(request, "param", {})
    with Deployment(tmp_path, **config) as one:
        one.start("-m", "tests.support.faulty_worker", env={"PYTHONPATH": str(Path(__file__).parents[3])})
        wait_for(lambda: "ready at" in one.log(), 120)
        yield one


def disturbed(slow, disturb):
    """Checks a stream that starts on the slow worker. Gives its journey, and what the next one computed."""

    async def run():
        async with local_cluster({}) as cluster:
            [cluster.addresses["slow"]] = Config(**slow.config).default_worker_addresses()
            await cluster.connected()
            generation = cluster.generate(PROMPT, TOKENS)
            first = await generation.next()
            await cluster.add("decode-1", runner := checksum_runner("decode", pages=512))
            await cluster.connected()
            await asyncio.to_thread(disturb)
            assert [*first.tokens, *(await cluster.finish(generation))[0]] == continuation(PROMPT, TOKENS)
            return generation.journey, runner.computed_tokens

    return asyncio.run(run())


def test_sigterm_moves_the_stream_with_its_kv_and_then_the_worker_exits(slow):
    journey, computed = disturbed(slow, slow.processes[0].terminate)
    assert (journey.moves, journey.recoveries) == (1, 0)
    assert computed < TOKENS
    assert slow.processes[0].wait(60) == 0


def test_the_drain_command_returns_when_the_worker_can_be_killed(slow):
    def drain_and_kill():
        assert slow.start("drain", "--host", "127.0.0.1").wait(120) == 0
        assert slow.processes[0].poll() is None
        slow.processes[0].kill()

    journey, _ = disturbed(slow, drain_and_kill)
    assert (journey.moves, journey.recoveries) == (1, 0)
    assert slow.start("drain", "--host", "127.0.0.1").wait(120) == 0
    assert "No worker of this config listens" in slow.log()


@pytest.mark.parametrize("slow", [{"hang_timeout_s": 2}], indirect=True)
@pytest.mark.parametrize(
    ("fault", "reason"), [(signal.SIGUSR1, "its device"), (signal.SIGUSR2, "its event loop")]
)
def test_a_hung_worker_exits_and_its_stream_goes_on_elsewhere(slow, fault, reason):
    journey, _ = disturbed(slow, lambda: slow.processes[0].send_signal(fault))
    assert journey.recoveries == 1
    assert slow.processes[0].wait(60) == 1
    assert f"is hung: {reason}" in slow.log()


def test_a_ready_worker_leaves_the_garbage_collector_little_to_walk(monkeypatch):
    monkeypatch.setattr(process, "_equip_timed", equip)
    monkeypatch.setattr(process, "reuse_freed_frames", lambda: None)
    config, ready, terminated = Config(runner="timed"), [], Future()

    async def run():
        site = process.Site("127.0.0.1", {}, 1)
        serving = asyncio.create_task(
            process.serve_group(config, plan_groups(config)[-1], site, PARTS, ready.append, terminated)
        )
        await eventually(lambda: ready)
        assert len(gc.get_objects()) < 10_000 < gc.get_freeze_count()
        terminated.set_result(None)
        await serving

    try:
        asyncio.run(run())
    finally:
        gc.unfreeze()
