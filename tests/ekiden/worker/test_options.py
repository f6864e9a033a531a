"""Sampling options, grammars and guesses through real workers, wherever a stream runs.

The model has recurrent state and a prediction head.
"""

import asyncio
import json
import threading
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from ekiden.config.sizes import engine_sizes
from ekiden.core.request import Sampling, token_array
from ekiden.core.settings import EngineSettings
from ekiden.core.step import StepShape
from ekiden.cost.shape import read_shape
from ekiden.scheduler import speculation
from ekiden.scheduler.guessers import Proposal
from ekiden.scheduler.roster import Roster
from ekiden.scheduler.speculation import Bet, Speculator
from ekiden.timed.runner import TimedRunner
from router.generation import Job, JobError
from tests.support.checkpoints import STOP_TOKENS, VOCAB_SIZE
from tests.support.checksum_runner import COSTS
from tests.support.local_cluster import eventually, local_cluster
from tests.support.prediction_head import PlainHead
from tests.support.runners import small_runner

PROMPT = token_array(range(60, 100))
SCHEMA = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{6}$"}, "minItems": 9, "maxItems": 9}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
# Hot, and leaning to a few tokens of the prompt and a few others, so that every penalty has work to do.
BASE = Sampling(temperature=1.5, seed=2**63 + 5, logit_bias=tuple((token, 9.0) for token in range(80, 90)))
OPTIONS = {
    "min_p": 0.2,
    "presence_penalty": 2,
    "frequency_penalty": 1,
    "repetition_penalty": 1.3,
    "logit_bias": tuple((token, 9.0) for token in range(68, 88)),
}
PLAIN = Job(PROMPT, 40, BASE, frozenset())
EACH = [replace(PLAIN, sampling=replace(BASE, **{name: value})) for name, value in OPTIONS.items()]
EVERYTHING = Job(PROMPT, 88, replace(BASE, **OPTIONS, top_logprobs=3), STOP_TOKENS, grammar=GRAMMAR)
JOBS = [replace(PLAIN, sampling=Sampling()), PLAIN, *EACH, EVERYTHING]


class Gated:
    """A runner whose steps do not end, from some way into a reply, until `gate` is set."""

    def __init__(self, runner):
        self._runner, self.gate, self.at_gate = runner, threading.Event(), False
        self._lock, self._unmasked = threading.Lock(), []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def submit(self, plan):
        with self._lock:
            result = self._runner.submit(plan)
            self._unmasked = [span for span in plan.spans if span.constrained]
        if plan.spans[0].start < len(PROMPT) + 12:
            return result
        self.at_gate = True
        return lambda: self.gate.wait() and result()

    def constrain(self, masks):
        with self._lock:
            self._runner.constrain(masks)
            self._unmasked = []

    def give_back(self):
        """Its worker was stopped, perhaps between a plan and its masks. Later tests need the runner."""
        with self._lock:
            runner, self._runner = self._runner, None
            if spans := self._unmasked:
                runner.constrain({span.slot: bytes(VOCAB_SIZE // 8 * (1 + span.guesses)) for span in spans})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return PlainHead("qwen3_5").write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def runners(folder):
    """Two alike, so that one compiles for both. Each has room for only one whole context."""
    sizes = {"max_sequences": 2, "max_step_tokens": 32, "max_context": 128, "page_size": 16}
    layout, _ = engine_sizes(EngineSettings(str(folder), **sizes), read_shape(folder), "cpu")
    pages = layout.pages_for(128) + 2 * layout.snapshot_pages + 1.5
    sizes["kv_cache_gib"] = pages * layout.page_bytes / 2**30
    pair = [small_runner(folder, shapes=[(32, 2), (16, 2, True)], **sizes) for _ in range(2)]
    compilations = pair[0].compilations
    yield pair
    assert pair[0].compilations == compilations


@pytest.fixture(scope="module")
def alone(folder, runners):
    """Each job's reply from one worker that makes no guesses."""

    async def run():
        async with workers(folder, {"decode-0": runners[0]}) as cluster:
            return [await reply(cluster, job) for job in JOBS]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Speculator, "bet", no_bet)
        return asyncio.run(run())


def no_bet(_, streams, work, *others):
    return Bet(work)


@pytest.fixture(params=["no guesses", "guesses"])
def guessing(request, monkeypatch, alone):
    """Guesses are verified whatever they cost. They are right, but for every sixth position."""
    if request.param == "no guesses":
        monkeypatch.setattr(Speculator, "bet", no_bet)
        yield
        return
    replies = {job.sampling: tokens for job, (tokens, *_) in zip(JOBS, alone, strict=True)}
    outcomes, follow = set(), Speculator.follow

    def propose(_, sequence):
        first = sequence.length - len(PROMPT)
        truth = replies[sequence.request.sampling][first:-1][:4]
        return Proposal([token ^ (at % 6 == 0) for at, token in enumerate(truth, first)], [1.0] * len(truth))

    def note(speculator, sequence, tokens, head_guesses):
        outcomes.add(len(tokens))
        follow(speculator, sequence, tokens, head_guesses)

    monkeypatch.setattr(speculation, "_LEAST_GAIN", 0)
    monkeypatch.setattr(Speculator, "_propose", propose)
    monkeypatch.setattr(Speculator, "follow", note)
    yield
    assert max(outcomes) > 2


def workers(folder, runners):
    return local_cluster(runners, tokenizer=str(folder))


async def reply(cluster, job):
    """The tokens, their log-probabilities, and the last progress."""
    generation, tokens, logprobs = cluster.router.generate(job), [], []
    try:
        while True:
            progress = await asyncio.wait_for(generation.next(), 60)
            tokens += progress.tokens
            logprobs += [[one.chosen, *one.top] for one in progress.logprobs]
            if progress.finish:
                return tokens, logprobs, progress
    finally:
        generation.close()


def assert_same(one, other):
    assert one[0] == other[0]
    np.testing.assert_allclose(one[1], other[1], atol=2e-3)


def assert_valid(folder, outcome):
    tokens, _, last = outcome
    assert last.finish == "stop"
    assert tokens[-1] in STOP_TOKENS
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens[:-1])
    jsonschema.validate(json.loads(text), SCHEMA)


def test_each_option_has_an_effect(folder, alone):
    assert len({tuple(tokens) for tokens, _, _ in alone}) == len(alone)
    assert_valid(folder, alone[-1])
    assert np.shape(alone[-1][1]) == (len(alone[-1][0]), 4)


def test_a_prefix_hit_changes_nothing(folder, runners, alone, guessing):
    async def run():
        async with workers(folder, {"decode-0": runners[0]}) as cluster:
            return [await reply(cluster, EVERYTHING) for _ in range(2)]

    outcomes = asyncio.run(run())
    assert [last.cached_tokens for *_, last in outcomes] == [0, 32]
    for outcome in outcomes:
        assert_same(outcome, alone[-1])


def test_a_hand_off_changes_nothing(folder, runners, alone, guessing):
    async def run():
        async with workers(folder, {"prefill-0": runners[1], "decode-0": runners[0]}) as cluster:
            for job, expected in zip(JOBS, alone, strict=True):
                outcome = await reply(cluster, replace(job, tenant=str(job.sampling)))
                assert (outcome[2].prefill_worker, outcome[2].decode_worker) == ("prefill-0", "decode-0")
                assert_same(outcome, expected)

    asyncio.run(run())


@pytest.mark.parametrize("event", ["drain", "loss"])
def test_a_move_changes_nothing(folder, runners, alone, guessing, event):
    gated = Gated(runners[0])

    async def run():
        async with workers(folder, {"decode-0": gated}) as cluster:
            outcome = asyncio.create_task(reply(cluster, EVERYTHING))
            try:
                await eventually(lambda: gated.at_gate)
                await cluster.add("decode-1", runners[1], tokenizer=str(folder))
                await cluster.connected()
                if event == "drain":
                    cluster.router.drain("decode-0")
                    await eventually(lambda: all(s.parks for s in cluster.schedulers["decode-0"].runnable()))
                else:
                    await cluster.stop("decode-0")
                    gated.give_back()
            finally:
                gated.gate.set()
            return await outcome

    outcome = asyncio.run(run())
    assert outcome[2].decode_worker == "decode-1"
    assert_same(outcome, alone[-1])


def test_preemption_changes_nothing(folder, runners, alone, guessing, monkeypatch):
    preempted, requeue = [], Roster.requeue
    monkeypatch.setattr(Roster, "requeue", lambda *arguments: preempted.append(requeue(*arguments)))
    gated = Gated(runners[1])

    async def run():
        async with workers(folder, {"decode-0": gated}) as cluster:
            outcomes = asyncio.gather(*(reply(cluster, replace(EVERYTHING, tenant=name)) for name in "ab"))
            try:
                await eventually(lambda: len(cluster.schedulers["decode-0"].runnable()) == 2)
            finally:
                gated.gate.set()
            return await outcomes

    for outcome in asyncio.run(run()):
        assert_same(outcome, alone[-1])
    assert preempted


def test_a_finished_grammar_stops_despite_min_tokens_and_bias(folder, runners):
    sampling = Sampling(logit_bias=tuple((token, -100.0) for token in STOP_TOKENS))

    async def run():
        async with workers(folder, {"decode-0": runners[0]}) as cluster:
            return await reply(
                cluster, replace(EVERYTHING, sampling=sampling, min_tokens=88, grammar='start: "hi"')
            )

    tokens, _, last = asyncio.run(run())
    assert (len(tokens), last.finish) == (2, "stop")


def test_a_bad_grammar_or_a_failed_matcher_ends_that_request_alone(folder, runners, alone):
    causes = {
        "start: nothing": "nothing",
        # The only token that this grammar allows is a stop token, which it does not allow there.
        'start: "hi" <[2]> "ho"': "grammar cannot be followed at token 2 of the reply: no token",
        'start: "hi" /[0-9]/ never\nnever: never "x"': "of the reply: no token",
        'start: "hi" /[0-9]/ endless\nendless: "x" endless': "of the reply: parser error: Too many items",
    }
    bad = [replace(EVERYTHING, grammar=grammar) for grammar in causes]

    async def run():
        async with workers(folder, {"decode-0": runners[0]}) as cluster:
            return await asyncio.gather(
                *(reply(cluster, job) for job in [EVERYTHING, *bad]), return_exceptions=True
            )

    good, *errors = asyncio.run(run())
    assert_same(good, alone[-1])
    for error, cause in zip(errors, causes.values(), strict=True):
        assert isinstance(error, JobError)
        assert error.kind == "invalid"
        assert cause in str(error)


def test_a_timed_worker_follows_grammars_and_gives_logprobs(folder, runners):
    timed = TimedRunner(runners[0].info, COSTS.scaled(0.01).step, [StepShape(32, 2), StepShape(16, 2, True)])

    async def run():
        async with workers(folder, {"decode-0": timed}) as cluster:
            return await reply(cluster, EVERYTHING)

    outcome = asyncio.run(run())
    assert_valid(folder, outcome)
    assert np.shape(outcome[1]) == (len(outcome[0]), 4)
