"""The sampler over logits that the tests choose, against plain NumPy."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from ekiden.core.request import MAX_BIASED_TOKENS, MAX_STOP_TOKENS, Sampling, token_array
from ekiden.core.step import NONE_ALLOWED, NOT_FINITE, History, Span, StepPlan, StepShape
from ekiden.models.sharding import RANK_AXIS, make_mesh
from ekiden.runner.compiler import Compiler, count_compilations
from ekiden.runner.lowering import Lowering
from ekiden.runner.sampling.programs import SamplingPrograms
from ekiden.runner.sampling.sampler import Sampler
from tests.support.runners import DEVICES
from tests.support.tpu import tpu_mesh

VOCAB = 2900  # fills neither its last word of a mask nor its last group of log-probabilities
SLOTS = 8
VERIFYING_ROWS = 32
COMMON = 12  # tokens that are far likelier than the rest, so that replies repeat themselves


class InBlocks(SamplingPrograms):
    """As on an accelerator, where a rank has several rows in a block."""

    _block_rows = 6


class Bench:
    def __init__(self, ranks):
        mesh = make_mesh(DEVICES[: ranks * ranks], ranks)
        axis = RANK_AXIS if ranks > 1 else None
        programs = (InBlocks if axis else SamplingPrograms)(Lowering(mesh), VOCAB, SLOTS, axis)
        shapes = [StepShape(64, SLOTS // ranks), StepShape(VERIFYING_ROWS // ranks, SLOTS // ranks, True)]
        with jax.numpy_rank_promotion("raise"):
            self.executables = programs.compile(Compiler(0, lambda _: None), shapes)
        self.ranks = ranks
        self.sharding = NamedSharding(mesh, PartitionSpec(axis))

    def start(self):
        self.sampler = Sampler(SLOTS, VOCAB, self.executables)
        return self

    def submit(self, spans, logits):
        """`logits` are [steps, spans, vocab]. Each span gets another row of its slot's rank."""
        rows = [span.slot ^ 3 for span in spans]
        padded = np.full((len(logits), SLOTS, VOCAB), np.nan, np.float32)
        padded[:, rows] = logits
        plan = StepPlan(spans, len(logits))
        return self.sampler.submit(plan, rows, lambda step: jax.device_put(padded[step], self.sharding))

    def verify(self, spans, logits):
        """`logits` are [tokens, vocab] for each span. Rows are side by side in each rank."""
        padded, rows = np.full((VERIFYING_ROWS, VOCAB), np.nan, np.float32), []
        free = list(range(0, VERIFYING_ROWS, VERIFYING_ROWS // self.ranks))
        for one, own in zip(spans, logits, strict=True):
            rank = one.slot * self.ranks // SLOTS
            rows.append(free[rank])
            free[rank] += one.length
            padded[rows[-1] : free[rank]] = own
        self.followed = []
        placed = jax.device_put(padded, self.sharding)
        return self.sampler.submit(
            StepPlan(spans),
            rows,
            lambda _: placed,
            lambda: self.followed.append((self.sampler.kept, self.sampler.last_tokens)),
        )

    def draw(self, sampling, logits, allowed=None):
        result = self.submit([span(5, sampling, constrained=allowed is not None)], logits[None, None])
        if allowed is not None:
            self.sampler.constrain({5: mask(allowed)})
        return result().tokens[0][0]


@pytest.fixture(params=[1, 2], ids=["one device", "two ranks"])
def bench(request):
    return compiled(request.param).start()


compiled = cache(Bench)


def span(slot, sampling, position=1, **fields):
    return Span(slot, position - 1, 1, None, (), sampling, **fields)


def mask(allowed):
    bits = np.zeros(-(-VOCAB // 32) * 32, bool)
    bits[allowed] = True
    return np.packbits(bits, bitorder="little").tobytes()


def random_logits(rng, *shape):
    logits = rng.normal(0, 1, (*shape, VOCAB)).astype(np.float32)
    logits[..., :COMMON] += 8
    return logits - rng.choice([0, 9, 20], (*shape, 1)).astype(np.float32)  # the sign matters to a penalty


def steered(logits, sampling, prompt, generated, allowed=range(VOCAB)):
    logits = logits.astype(float)
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    for token in {*prompt, *generated}:
        logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, times in Counter(generated).items():
        logits[token] -= sampling.presence_penalty + times * sampling.frequency_penalty
    return np.where(np.isin(np.arange(VOCAB), allowed), logits, -np.inf)


def random_sampling(rng):
    entries = rng.choice([3, 70, MAX_BIASED_TOKENS + MAX_STOP_TOKENS])
    tokens = [*range(COMMON, VOCAB)][: entries - 3] + rng.choice(COMMON, 3, replace=False).tolist()
    options = {
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-0.3, 2),
        "repetition_penalty": rng.uniform(0.7, 1.6),
        "logit_bias": tuple(zip(tokens, [*rng.uniform(-3, 3, entries - 1), -math.inf], strict=True)),
        "top_logprobs": int(rng.choice([0, 3, 20])),
    }
    return Sampling(**{name: value for name, value in options.items() if rng.random() < 0.35})


def test_any_mix_of_options_matches_numpy(bench):
    """Slots change hands, sit out steps and come back, and no result is read until every plan is launched."""
    rng, launched, samplings, compilations = np.random.default_rng(0), [], {}, count_compilations()
    for _ in range(60):
        spans, steps = [], rng.choice([1, 1, 3])
        for slot in rng.permutation(SLOTS)[: rng.integers(1, SLOTS + 1)].tolist():
            history = None
            if rng.random() < 0.1:
                spans.append(span(slot, None))
                continue
            if slot not in samplings or rng.random() < 0.15:
                samplings[slot] = random_sampling(rng)
                if samplings[slot].penalises:
                    history = History(token_array(rng.integers(0, COMMON, 9).tolist()), rng.integers(1, 10))
            constrained = steps == 1 and rng.random() < 0.3
            spans.append(span(slot, samplings[slot], history=history, constrained=constrained))
        logits = random_logits(rng, steps, len(spans))
        result = bench.submit(spans, logits)
        allowed = {one.slot: np.flatnonzero(rng.random(VOCAB) < 0.3) for one in spans if one.constrained}
        if allowed:
            bench.sampler.constrain({slot: mask(tokens) for slot, tokens in allowed.items()})
        launched.append((spans, logits, allowed, result))

    seen, last = {}, {}
    for spans, logits, allowed, pending in launched:
        result = pending()
        for index, one in enumerate(spans):
            if one.history:
                tokens, prompt_length = one.history
                seen[one.slot] = tokens[:prompt_length], tokens[prompt_length:]
            assert len(result.tokens[index]) == (len(logits) if one.sampling else 0)
            assert (index in result.logprobs) == bool(one.sampling and one.sampling.top_logprobs is not None)
            for step, token in enumerate(result.tokens[index]):
                row, (prompt, generated) = logits[step, index], seen.get(one.slot, ([], []))
                tokens = allowed.get(one.slot, range(VOCAB))
                assert token == steered(row, one.sampling, prompt, generated, tokens).argmax()
                generated.append(token)
                last[one.slot] = token
                if index in result.logprobs:
                    check_logprobs(result.logprobs[index][step], row, token, one.sampling.top_logprobs)
    assert np.asarray(bench.sampler.last_tokens).tolist() == [last[slot] for slot in range(SLOTS)]
    assert count_compilations() == compilations


def check_logprobs(logprobs, logits, token, wanted):
    expected = logits - np.logaddexp.reduce(logits.astype(float))
    order = np.argsort(-expected)[:wanted]
    assert logprobs.top_tokens == order.tolist()
    np.testing.assert_allclose([logprobs.chosen, *logprobs.top], expected[[token, *order]], atol=1e-4)


def test_guesses_change_no_draw_and_wrong_ones_leave_no_trace(bench):
    rng, length = np.random.default_rng(5), 40
    samplings = [random_sampling(rng) if slot % 4 > 1 else Sampling() for slot in range(SLOTS)]
    samplings[3] = samplings[7] = Sampling(frequency_penalty=1.5, top_logprobs=2)
    samplings = [
        replace(one, temperature=slot % 2, top_p=0.9, seed=slot) for slot, one in enumerate(samplings)
    ]
    logits = random_logits(rng, SLOTS, length)
    masks = {slot: [mask(np.flatnonzero(rng.random(VOCAB) < 0.5)) for _ in range(length)] for slot in (2, 7)}

    def at(slot, position, tokens=(0,)):
        history = History(token_array([1, 2]), 2) if position == 0 else None
        fields = {"history": history, "constrained": slot in masks, "guesses": len(tokens) - 1}
        return Span(slot, position, len(tokens), tokens, (), samplings[slot], **fields)

    one_by_one = []
    for position in range(length):
        result = bench.submit([at(slot, position) for slot in range(SLOTS)], logits[None, :, position])
        bench.sampler.constrain({slot: own[position] for slot, own in masks.items()})
        one_by_one.append(result())
    truth = [[result.tokens[slot][0] for result in one_by_one] for slot in range(SLOTS)]

    positions, seen, compilations = [0] * SLOTS, set(), count_compilations()
    while max(positions) < length - 4:
        guesses = [
            truth[slot][first : first + rng.integers(slot == 0, 4)] for slot, first in enumerate(positions)
        ]
        wrong = [rng.integers(0, 5) for _ in guesses]  # the guesses after it are right again
        given = [
            [0, *(token ^ (at == bad) for at, token in enumerate(own))]
            for own, bad in zip(guesses, wrong, strict=True)
        ]
        parts = [slice(first, first + len(own)) for first, own in zip(positions, given, strict=True)]
        spans = [at(slot, positions[slot], given[slot]) for slot in range(SLOTS)]
        pending = bench.verify(spans, [logits[slot, part] for slot, part in enumerate(parts)])
        assert not bench.followed
        bench.sampler.constrain({slot: b"".join(own[parts[slot]]) for slot, own in masks.items()})
        result, [(kept, last_tokens)] = pending(), np.array(bench.followed)
        for slot, first in enumerate(positions):
            positions[slot] = end = first + 1 + min(wrong[slot], len(guesses[slot]))
            assert result.tokens[slot] == truth[slot][first:end]
            assert (kept[slot], last_tokens[slot]) == (end - first, truth[slot][end - 1])
            if samplings[slot].top_logprobs is not None:
                assert result.logprobs[slot] == [one.logprobs[slot][0] for one in one_by_one[first:end]]
            seen.add(end - first)
    assert seen == {1, 2, 3, 4}
    assert count_compilations() == compilations


def test_random_draws_follow_the_steered_distribution():
    bench, logits = compiled(1).start(), random_logits(np.random.default_rng(1))
    sampling = Sampling(1.3, 1, 50, 7, 0.1, 0.5, 0.4, 1.1, ((1, 1.5), (2, -math.inf)))
    history, allowed, counts = History(token_array([3, 4, 5, 5, 6]), 2), range(1, 10), np.zeros(VOCAB)
    for first in range(1, 2000, SLOTS):
        spans = [
            span(slot, sampling, first + slot, history=history, constrained=True) for slot in range(SLOTS)
        ]
        result = bench.submit(spans, np.tile(logits, (1, SLOTS, 1)))
        bench.sampler.constrain(dict.fromkeys(range(SLOTS), mask(allowed)))
        np.add.at(counts, np.ravel(result().tokens), 1)
    scores = steered(logits, sampling, [3, 4], [5, 5, 6], allowed) / 1.3
    weights = np.exp(scores - scores.max())
    expected = weights * (weights >= 0.1) / weights[weights >= 0.1].sum()
    assert 2 < np.count_nonzero(expected) < np.count_nonzero(weights)
    assert (np.abs(counts / 2000 - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / 2000)).all()


def test_options_that_change_no_logit_change_no_draw(bench):
    logits, drawn = random_logits(np.random.default_rng(2)), set()
    for seed in range(20):
        plain = Sampling(1.5, 0.9, 40, seed, 0.01)
        drawn.add(token := bench.draw(plain, logits))
        assert bench.draw(replace(plain, top_logprobs=2), logits) == token
        assert bench.draw(plain, logits, range(VOCAB)) == token
    assert len(drawn) > 3


@pytest.mark.parametrize("temperature", [0, 1, 1e300])
def test_a_mask_overrules_a_ban_only_if_it_leaves_nothing_else(bench, temperature):
    logits = random_logits(np.random.default_rng(3))
    for seed in range(8):
        banning = Sampling(temperature, 0.9, 5, seed, logit_bias=((2, -math.inf), (7, 100)))
        assert bench.draw(banning, logits, [2]) == 2
        assert bench.draw(banning, logits, [2, VOCAB - 1]) == VOCAB - 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_empty_mask_or_a_broken_row_fails_that_span_alone(bench, temperature):
    logits, sampling = random_logits(np.random.default_rng(4), 1, 3), Sampling(temperature, 0.9, 5)
    logits[0, 1, 50] = np.nan
    result = bench.submit([span(slot, sampling, constrained=True) for slot in range(3)], logits)
    bench.sampler.constrain({0: mask([]), 1: mask([4]), 2: mask([4])})
    assert result().tokens == [[NONE_ALLOWED], [NOT_FINITE], [4]]


def test_misuse_is_refused():
    bench, logits = compiled(1).start(), np.zeros((1, 1, VOCAB))
    for bad, message in [
        (span(0, Sampling(logit_bias=((VOCAB, 1),))), "logit bias"),
        (span(0, Sampling(top_logprobs=21)), "top_logprobs"),
        (span(0, Sampling(presence_penalty=1), history=History(token_array([-1]), 1)), "token id"),
    ]:
        with pytest.raises(ValueError, match=message):
            bench.submit([bad], logits)
    constrained = [span(0, Sampling(), constrained=True)]
    with pytest.raises(ValueError, match="several steps"):
        bench.submit(constrained, np.zeros((2, 1, VOCAB)))
    result = bench.submit(constrained, logits)
    with pytest.raises(ValueError, match="waits for its masks"):
        bench.submit(constrained, logits)
    with pytest.raises(ValueError, match="for each constrained span"):
        bench.sampler.constrain({1: mask([4])})
    with pytest.raises(ValueError, match="bytes"):
        bench.sampler.constrain({0: b"\xff"})
    bench.sampler.constrain({0: mask([4])})
    assert result().tokens == [[4]]


def test_steering_lowers_for_a_tpu_with_its_counts_in_place():
    mesh = tpu_mesh("v7", 8, ranks=4)
    programs = SamplingPrograms(Lowering(mesh), 248_320, 256, RANK_AXIS)
    with jax.sharding.use_abstract_mesh(mesh):
        assert programs.take_block(256).out_info.shape == (64, 248_320)
        for program in programs.draw_steered(), programs.store_counts():
            assert [one.shape for one in program.args_info[0] if one.donated] == [(256, 248_320)]
