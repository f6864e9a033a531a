"""A hybrid with experts, behind real workers of different layouts, against transformers' tokens."""

import asyncio
from dataclasses import replace

import pytest

from ekiden.core.request import Sampling, token_array
from ekiden.runner.compiler import count_compilations
from router.generation import Job
from tests.support.checkpoints import write_checkpoint
from tests.support.local_cluster import local_cluster
from tests.support.references import tiny_reference
from tests.support.runners import small_runner
from tests.support.transport_pair import KINDS, OWN_DEVICES, pair

REFERENCE = tiny_reference("qwen3_5_moe")
TOKENS = REFERENCE.prompt + REFERENCE.continuation


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    """Two devices as one rank, and four as two."""
    model = write_checkpoint("qwen3_5_moe", tmp_path_factory.mktemp("tiny"))
    sizes = {"max_step_tokens": 32, "max_context": 128, "page_size": 8, "kv_cache_gib": 2**-10}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ekiden.core.layout._MAX_FRAME_PAGES", 2)  # fewer programs to compile
        yield {
            n: small_runner(model, OWN_DEVICES[n], [(32, 4)], data_parallel=n // 2, **sizes) for n in (2, 4)
        }


async def turn(cluster, length, reply, lasting):
    """Gives how many of the prompt's tokens came from a cache."""
    job = Job(token_array(TOKENS[:length]), reply, Sampling(), frozenset(), lasting_tokens=lasting)
    tokens, progress = await cluster.finish(cluster.router.generate(job))
    assert tokens == TOKENS[length : length + reply]
    return progress.cached_tokens


@pytest.mark.parametrize(("prefill", "decode"), [(2, 4), (4, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hand_off_and_later_turns_give_the_reference_tokens(runners, kind, prefill, decode):
    async def run():
        async with pair(runners, kind, prefill, decode) as cluster:
            compilations, layout = count_compilations(), runners[2].info.identity.layout
            assert await turn(cluster, 70, 8, lasting=59) == 0
            assert await cluster.pulled_bytes(kind) >= (9 + layout.snapshot_pages) * layout.page_bytes
            assert await turn(cluster, 78, 8, lasting=75) == 56  # the snapshot, though more pages match
            assert await turn(cluster, 86, 8, lasting=0) == 72
            assert count_compilations() == compilations

    asyncio.run(run())


def test_a_stream_that_is_preempted_gives_the_tokens_of_one_that_is_not(runners, monkeypatch):
    runner, submit, plans = runners[2], runners[2].submit, []
    monkeypatch.setattr(runner, "_info", replace(runner.info, pages=29))  # each stream comes to need 16
    monkeypatch.setattr(runner, "submit", lambda plan: plans.append(plan) or submit(plan))

    async def run():
        async with local_cluster({"decode-0": runner}) as cluster:
            return await asyncio.gather(*(cluster.complete(REFERENCE.prompt, 57, tenant=one) for one in "ab"))

    (first, _), (second, _) = asyncio.run(run())
    assert first == second
    assert first[:24] == REFERENCE.continuation
    assert sum(span.length * plan.steps for plan in plans for span in plan.spans) > 2 * (70 + 57)
