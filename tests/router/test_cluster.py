"""The router's links and the workers' service, over real sockets."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from ekiden.config.schema import Config
from ekiden.worker import service
from router.cluster import Cluster
from router.discovery import resolve
from tests.support.checksum_runner import VOCAB_SIZE, continuation
from tests.support.local_cluster import checksum_runner, eventually, local_cluster

PROMPT = list(range(41))


def pools(*names, **info):
    return {name: checksum_runner(name.partition("-")[0], pages=1024, **info) for name in names}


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


def test_a_stream_outlives_its_worker_and_waits_when_it_was_the_last_one():
    @run
    async def _():
        async with local_cluster(pools("decode-0", "decode-1")) as cluster:
            generation = cluster.generate(PROMPT, 200)
            first = await generation.next()
            await cluster.stop(first.decode_worker)
            rest, last = await cluster.finish(generation)
            assert [*first.tokens, *rest] == continuation(PROMPT, 200)
            assert last.decode_worker != first.decode_worker

            generation = cluster.generate(PROMPT, 300)
            first = await generation.next()
            await cluster.stop(last.decode_worker)
            await eventually(lambda: cluster.router.waiting == 1)
            assert cluster.router.unready_reason == "No decode worker is ready."
            await cluster.add("decode-2", checksum_runner("decode", pages=1024))
            assert [*first.tokens, *(await cluster.finish(generation))[0]] == continuation(PROMPT, 300)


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
        async with local_cluster(pools("decode-0")) as cluster:
            await cluster.add("decode-1", checksum_runner("decode", pages=1024))
            await cluster.connected()
            generation = cluster.generate(PROMPT, 300)
            first = await generation.next()
            scheduler = cluster.schedulers[first.decode_worker]
            with monkeypatch.context() as patch:
                patch.setattr(service, "_MAX_UNSENT_REPORTS", 0)
                pages = scheduler.load(0).pages_in_use
                await eventually(lambda: scheduler.load(0).pages_in_use > pages + 1)
            rest, last = await cluster.finish(generation)
            assert [*first.tokens, *rest] == continuation(PROMPT, 300)
            assert last.decode_worker != first.decode_worker
