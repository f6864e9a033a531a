"""Real models through the whole engine and real sockets, against transformers' logits."""

import asyncio

import numpy as np
import pytest

from ekiden.core.request import Sampling
from ekiden.scheduler.roster import Roster
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.local_cluster import local_cluster
from tests.support.references import tiny_reference
from tests.support.runners import small_runner

PAGE = 16
# The others reuse only up to a snapshot. See runner/test_hybrids.py and kvtransfer/test_hybrid_tokens.py.
WITHOUT_STATE = [family for family in FAMILIES if not family.startswith("qwen3_5")]


class Recorder:
    """A runner that keeps the logits behind every token it samples, by position."""

    def __init__(self, runner, logits):
        self._runner, self._logits, self.spans = runner, logits, []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def submit(self, plan):
        def forward(step):
            logits = type(self._runner).forward(self._runner, step)
            for span, row in zip(plan.spans, np.asarray(logits), strict=False):
                if span.sampling:
                    self._logits.append((span.start + span.length - 1, row))
            return logits

        self.spans += plan.spans
        self._runner.forward = forward
        return self._runner.submit(plan)


@pytest.fixture(scope="module", params=WITHOUT_STATE)
def model(request, tmp_path_factory):
    """The reference, a runner that takes its prompt whole, and one with small steps and a small pool."""
    folder = write_checkpoint(request.param, tmp_path_factory.mktemp(request.param))

    def build(step_tokens, kv_cache_gib=None):
        sizes = {"page_size": PAGE, "max_sequences": 2, "max_step_tokens": step_tokens, "max_context": 128}
        return small_runner(folder, shapes=[(step_tokens, 2)], kv_cache_gib=kv_cache_gib, **sizes)

    whole = build(70)
    return (
        tiny_reference(request.param),
        whole,
        build(24, 11.5 * whole.info.identity.layout.page_bytes / 2**30),
    )


def serve(reference, runners, scenario):
    """Check every token and row of logits that `scenario` produces, and give the recorders."""
    logits = []
    recorders = {name: Recorder(runner, logits) for name, runner in runners.items()}

    async def run():
        async with local_cluster(recorders) as cluster:

            async def complete(tenant=""):
                tokens, last = await cluster.complete(
                    reference.prompt, len(reference.continuation), tenant=tenant
                )
                assert tokens == reference.continuation
                return last

            await scenario(complete)

    asyncio.run(run())
    assert len(logits) >= len(reference.continuation)
    for position, row in logits:
        np.testing.assert_allclose(row[: reference.logits.shape[1]], reference.logits[position], atol=2e-3)
    return [[span for span in recorder.spans if span.length > 1] for recorder in recorders.values()]


def test_whole_then_cached(model):
    reference, whole, _ = model

    async def scenario(complete):
        assert (await complete()).cached_tokens == 0
        assert (await complete()).cached_tokens == 4 * PAGE

    [chunks] = serve(reference, {"decode-0": whole}, scenario)
    assert [(span.start, span.length) for span in chunks][:1] == [(0, len(reference.prompt))]
    assert chunks[1].start == 4 * PAGE


def test_chunked_and_preempted(model, monkeypatch):
    reference, _, small = model
    preempted, requeue = [], Roster.requeue
    monkeypatch.setattr(Roster, "requeue", lambda *arguments: preempted.append(requeue(*arguments)))
    [chunks] = serve(
        reference, {"decode-0": small}, lambda complete: asyncio.gather(complete("a"), complete("b"))
    )
    assert max(span.length for span in chunks) == 24
    assert preempted


def test_handed_off(model):
    reference, whole, small = model
    prefill, decode = serve(reference, {"prefill-0": small, "decode-0": whole}, lambda complete: complete())
    assert sum(span.length for span in prefill) == len(reference.prompt)
    assert decode == []


def test_a_seeded_reply_is_the_same_with_and_without_a_hand_off(model):
    reference, whole, small = model

    async def sample(runners):
        async with local_cluster(runners) as cluster:
            sampling = Sampling(temperature=1.5, top_p=0.95, top_k=50, seed=2**63 + 5)
            return (await cluster.complete(reference.prompt, 20, sampling=sampling))[0]

    alone = asyncio.run(sample({"decode-0": whole}))
    assert alone == asyncio.run(sample({"prefill-0": whole, "decode-0": small}))
    assert alone != reference.continuation[:20]
