"""The router's links and the workers' service, over real sockets."""

import asyncio
from unittest.mock import Mock

import pytest
from prometheus_client import CollectorRegistry

from ekiden.config.schema import Config
from ekiden.rpc.draining import drain_workers
from ekiden.worker import service
from ekiden.worker.switchboard import Switchboard
from router import link
from router.cluster import Cluster
from router.discovery import resolve
from tests.support.checksum_runner import VOCAB_SIZE, continuation
from tests.support.local_cluster import GatedRunner, checksum_runner, eventually, local_cluster

PROMPT = list(range(41))


def pools(*names, **info):
    return {name: checksum_runner(name.partition("-")[0], pages=1024, **info) for name in names}


def spy(router, method):
    setattr(router, method, Mock(wraps=getattr(router, method)))
    return getattr(router, method)


def run(test):
    asyncio.run(test())


@pytest.mark.parametrize("turns", [0, 3, 10, 30, 100, 300])
def test_closing_a_generation_at_any_stage_frees_everything(turns):
    @run
    async def _():
        runners = pools("prefill-0", "decode-0")
        async with local_cluster(runners) as cluster:
            generation = cluster.generate(PROMPT * 4, 3900)
            for _ in range(turns):
                await asyncio.sleep(0.0001)
            generation.close()
            assert (await cluster.complete(PROMPT, 3))[0] == continuation(PROMPT, 3)
        assert runners["decode-0"].computed_tokens < 3899


def test_a_client_that_does_not_read_holds_up_no_other():
    @run
    async def _():
        async with local_cluster(pools("decode-0")) as cluster:
            unread = cluster.generate([1], 30)
            assert (await cluster.complete([2], 60))[0] == continuation([2], 60)
            assert list((await unread.next()).tokens) == continuation([1], 30)


async def stream_on_one_of_two(cluster, **options):
    """Starts a stream on decode-0, which holds it at a gate, and then adds decode-1."""
    await cluster.add("decode-0", gated := GatedRunner("decode", 60, pages=1024), **options)
    await cluster.connected()
    generation = cluster.generate(PROMPT, 200)
    first = await generation.next()
    await eventually(lambda: gated.at_gate)
    await cluster.add("decode-1", checksum_runner("decode", pages=1024))
    await cluster.connected()

    async def finish():
        rest, last = await cluster.finish(generation)
        assert [*first.tokens, *rest] == continuation(PROMPT, 200)
        return last.decode_worker

    return gated.gate, finish


def test_a_stream_outlives_its_worker():
    @run
    async def _():
        async with local_cluster({}) as cluster:
            _, finish = await stream_on_one_of_two(cluster)
            await cluster.stop("decode-0")
            assert await finish() == "decode-1"


def test_a_stream_waits_for_the_only_worker_to_restart():
    @run
    async def _():
        async with local_cluster({"decode-0": GatedRunner("decode", 60)}) as cluster:
            generation = cluster.generate(PROMPT, 99)
            first = await generation.next()
            await cluster.stop("decode-0")
            await eventually(lambda: cluster.router.waiting == 1)
            assert cluster.router.unready_reason == "No decode worker is ready."
            await cluster.add("decode-0", checksum_runner("decode"))
            assert [*first.tokens, *(await cluster.finish(generation))[0]] == continuation(PROMPT, 99)


def test_a_prefill_worker_serves_while_no_decode_worker_does():
    @run
    async def _():
        async with local_cluster(pools("prefill-0", "decode-0")) as cluster:
            await eventually(lambda: not cluster.router.unready_reason)
            await cluster.stop("decode-0")
            await cluster.connected()
            assert cluster.router.unready_reason is None
            assert (await cluster.complete(PROMPT, 9))[0] == continuation(PROMPT, 9)


def test_a_drain_through_one_router_moves_the_streams_of_another():
    @run
    async def _():
        async with local_cluster({}) as cluster:
            gate, finish = await stream_on_one_of_two(cluster)
            (await cluster.second_router()).drain("decode-0")
            await eventually(lambda: cluster.schedulers["decode-1"].load(0).running)
            assert await drain_workers([cluster.addresses["decode-0"]], 0.1) == [
                cluster.addresses["decode-0"]
            ]
            await eventually(lambda: not cluster.schedulers["decode-0"].runnable())  # it is told to park
            gate.set()
            assert await drain_workers([cluster.addresses["decode-0"]], 60) == []
            assert await finish() == "decode-1"


def test_two_routers_share_the_workers_and_their_caches():
    @run
    async def _():
        async with local_cluster(pools("prefill-0", "decode-0", "decode-1")) as cluster:
            routers = [cluster.router, await cluster.second_router()]
            prompts = [[first, *PROMPT] for first in range(12)]
            for turn in range(2):  # then each prompt goes through the other router
                replies = await asyncio.gather(
                    *(cluster.complete(one, 20, router=routers[(one[0] + turn) % 2]) for one in prompts)
                )
                assert [tokens for tokens, _ in replies] == [continuation(one, 20) for one in prompts]
                assert {last.cached_tokens for _, last in replies} == {40 * turn}
                await cluster.idle()
                await eventually(lambda: indexes(routers[0]) == indexes(routers[1]))


def indexes(router):
    return {worker.id: len(worker.index) for worker in router._fleet.ready()}


def test_an_idle_worker_keeps_reporting_and_one_that_falls_silent_is_dropped(monkeypatch):
    @run
    async def _():
        async with local_cluster({}) as cluster:
            await cluster.add("decode-0", checksum_runner("decode"))
            await cluster.connected()
            heard, lost = spy(cluster.router, "on_report"), spy(cluster.router, "on_lost")
            await eventually(lambda: heard.call_count >= 3)
            assert not lost.called
            monkeypatch.setattr(Switchboard, "report", Mock())
            monkeypatch.setattr(link, "_SILENCE_S", 0.5)
            await eventually(lambda: lost.called)


def test_a_new_router_learns_the_caches_and_the_old_ones_requests_end():
    @run
    async def _():
        async with local_cluster(pools("decode-0", "decode-1")) as cluster:
            cluster.generate([1], 4000)
            await cluster.complete(PROMPT, 2)
            await cluster.stop("router")
            await cluster.idle()

            cluster.registry = CollectorRegistry()
            cluster.router = Cluster(Config(), VOCAB_SIZE, cluster.registry)
            names = [address.replace("127.0.0.1", "localhost") for address in cluster.addresses.values()]
            cluster.tasks["router"] = asyncio.create_task(cluster.router.run(lambda: resolve(names)))
            await eventually(
                lambda: (
                    sum(len(w.index) for w in cluster.router._fleet.ready()) >= 10
                    and not cluster.router.unready_reason
                )
            )
            _, after = await cluster.complete(PROMPT, 2)
            assert after.cached_tokens == 40


def test_a_lost_report_is_noticed_and_costs_no_token(monkeypatch):
    @run
    async def _():
        async with local_cluster({}) as cluster:
            gate, finish = await stream_on_one_of_two(cluster)
            scheduler = cluster.schedulers["decode-0"]
            lost = spy(cluster.router, "on_lost")
            with monkeypatch.context() as patch:
                patch.setattr(service, "_MAX_UNSENT_REPORTS", 0)
                gate.set()
                await eventually(lambda: not scheduler.load(0).running)
            await finish()
            assert lost.called
