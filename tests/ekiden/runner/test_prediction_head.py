"""The prediction head through real runners, against a plain implementation of it."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from decode_worker.role import DecodeRole
from ekiden.core.messages import Start
from ekiden.core.request import Request, Sampling, token_array
from ekiden.core.step import Span, StepPlan
from ekiden.cost.model import StepCosts
from ekiden.scheduler.scheduler import Scheduler
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.prediction_head import PlainHead
from tests.support.runners import DEVICES, GREEDY, small_runner

SLOTS, PAGE, PROMPT = 2, 8, 70  # slots of a rank; the reply starts at PROMPT
ANY_TOKEN = b"\xff" * (VOCAB_SIZE // 8)
# A family, then tensor_parallel and data_parallel.
DENSE, EXPERTS = ("qwen3_5", 1, 1), ("qwen3_5_moe_fp8", 2, 2)
SHAPES = {
    DENSE: [(SLOTS, SLOTS), (80, SLOTS), (16, SLOTS, True)],
    EXPERTS: [(80, SLOTS), (16, SLOTS, True)],
}


class Bench:
    """Sequences 0 and 1 share the last rank, and any third is on the first. All follow the reference text."""

    def __init__(self, folder, layout):
        family, tensor, self.ranks = layout
        self.head = PlainHead(family)
        self.text, self.sequences = self.head.text, range(min(3, SLOTS * self.ranks))
        sizes = {"max_sequences": SLOTS * self.ranks, "max_context": 128, "max_step_tokens": 80}
        self.runner = small_runner(
            self.head.write(folder),
            DEVICES[: tensor * self.ranks],
            SHAPES[layout],
            data_parallel=self.ranks,
            page_size=PAGE,
            **sizes,
        )
        self.layout = self.runner.info.identity.layout

    def pages(self, sequence):
        rank, own = 0 if sequence == 2 else self.ranks - 1, self.runner.info.rank_pages
        return list(range(rank * own + sequence % 2, (rank + 1) * own, 2))[::-1]

    def span(self, sequence, start, end, **fields):
        """It samples if it ends where the reference's greedy reply goes on."""
        slot = 1 if sequence == 2 else (self.ranks - 1) * SLOTS + sequence
        sampling, following = (GREEDY, -1) if end >= PROMPT else (None, self.text[end])
        span = Span(slot, start, end - start, self.text[start:end], self.pages(sequence), sampling)
        return replace(span, **{"next_token": following} | fields)

    def spoil(self):
        nans = ~np.zeros(self.layout.frame_shape(1), self.layout.frame_dtype)
        for page in (page for sequence in self.sequences for page in self.pages(sequence)[:16]):
            self.runner.write_pages([page], nans)

    def cached(self, pages, length):
        """The head's keys and values, as `PlainHead.guess` gives them."""
        own = [np.asarray(self.runner.read_pages([page]))[0, -1] for page in pages[: -(-length // PAGE)]]
        return np.concatenate(own, axis=2)[:, :, :length].view(np.float32)

    def run(self, *spans, depth=0, changed=None):
        """Checks draws, guesses and the head's cache. `changed` has tokens that it saw off the text."""
        pending = self.runner.submit(StepPlan(spans, head_guesses=depth))
        if masks := {span.slot: ANY_TOKEN * (1 + span.guesses) for span in spans if span.constrained}:
            self.runner.constrain(masks)
        result, text = pending(), [(changed or {}).get(at, token) for at, token in enumerate(self.text)]
        for index, (span, drawn) in enumerate(zip(spans, result.tokens, strict=True)):
            end = span.start + (len(drawn) if span.guesses else span.length)
            assert list(drawn) == self.text[end + 1 - len(drawn) : end + 1]
            guesses, cached = self.head.guess(text[1 : end + 1], depth)
            assert (result.guesses[index] if depth else list(result.guesses)) == guesses
            np.testing.assert_allclose(self.cached(span.pages, cached.shape[2]), cached, atol=1e-3)
        return result


@pytest.fixture(scope="module")
def bench_of(tmp_path_factory):
    @functools.cache
    def build(layout):
        return Bench(tmp_path_factory.mktemp("model"), layout)

    def spoilt(layout):
        build(layout).spoil()
        return build(layout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ekiden.core.layout._MAX_FRAME_PAGES", 1)  # fewer programs to compile
        yield spoilt


def layouts(*some):
    return pytest.mark.parametrize("layout", some, ids=lambda layout: "-".join(map(str, layout)))


@layouts(DENSE, EXPERTS)
def test_it_matches_the_plain_head_whole_in_chunks_and_token_by_token(bench_of, layout):
    bench = bench_of(layout)
    compilations = bench.runner.compilations
    bench.run(bench.span(0, 0, 71), depth=3)  # its guesses reach into a new page
    bench.spoil()
    for parts in ([(0, 0, 1), (1, 0, 33), (2, 0, 64)], [(1, 33, 34), (2, 64, 69), (0, 1, 70)]):
        bench.run(*(bench.span(*part) for part in parts if part[0] in bench.sequences))
    last = [(0, 70, 71), (2, 69, 73), (1, 34, 72)]
    bench.run(*(bench.span(*part) for part in last if part[0] in bench.sequences), depth=2)
    for step, depth in enumerate([3, 0, 1, 3]):
        streams = [bench.span(n, 71 + n + step, 72 + n + step, tokens=None) for n in bench.sequences]
        bench.run(*streams, depth=depth)
    assert bench.runner.compilations == compilations


def test_a_plan_of_several_steps_fills_its_cache_at_each(bench_of):
    bench = bench_of(DENSE)
    bench.run(bench.span(0, 0, 70))
    bench.runner.submit(StepPlan([bench.span(0, 70, 71)], steps=5))
    bench.run(bench.span(0, 75, 76), depth=3)


@layouts(DENSE, EXPERTS)
@pytest.mark.parametrize("same_next_token", [True, False])
def test_after_a_prefix_hit_it_has_the_entry_that_the_first_request_left(bench_of, layout, same_next_token):
    """The last shared position was paired with that request's next token."""
    bench = bench_of(layout)
    snapshot = bench.pages(0)[-bench.layout.snapshot_pages :]
    changed = {40: bench.text[40] if same_next_token else 9}
    bench.run(bench.span(0, 0, 40, save=snapshot, next_token=changed[40]), changed=changed)
    shared = bench.pages(0)[:5] + bench.pages(1)[5:]
    bench.run(bench.span(1, 40, 75, pages=shared, restore=snapshot), depth=3, changed=changed)


@layouts(DENSE, EXPERTS)
def test_rejected_guesses_leave_no_trace(bench_of, layout):
    bench, rng, seen = bench_of(layout), np.random.default_rng(1), set()
    computed = dict.fromkeys(bench.sequences, PROMPT)
    for sequence in computed:
        bench.run(bench.span(sequence, 0, PROMPT))
    while max(computed.values()) < len(bench.text) - 6:
        spans, kept = {}, {}
        for sequence, start in computed.items():
            length = int(rng.integers(1, 6))
            kept[sequence] = int(rng.integers(1, length + 1))
            span = bench.span(sequence, start, start + length, guesses=length - 1, constrained=sequence == 1)
            spans[sequence] = replace(
                span, tokens=[t ^ (at == kept[sequence]) for at, t in enumerate(span.tokens)]
            )
            seen.add((kept[sequence] > 1, kept[sequence] == length))
        order = sorted(spans, key=lambda sequence: spans[sequence].length > 1)
        result = bench.run(*map(spans.get, order), depth=3)
        for sequence, drawn in zip(order, result.tokens, strict=True):
            assert len(drawn) == kept[sequence]
            computed[sequence] += len(drawn)
    assert len(seen) == 4


def test_pages_can_be_read_and_reused_while_a_plan_waits_for_masks(bench_of):
    bench = bench_of(DENSE)
    runner, span = bench.runner, bench.span(0, 0, 70, constrained=True)
    plan, (_, expected) = StepPlan([span], head_guesses=3), bench.head.guess(bench.text[1:71], 0)

    pending = runner.submit(plan)
    early = bench.cached(span.pages, 70)
    runner.constrain({span.slot: ANY_TOKEN})
    assert (pending().tokens, pending().guesses) == ([[bench.text[70]]], ())
    np.testing.assert_allclose(early[:, :, :69], expected[:, :, :69], atol=1e-3)
    assert np.isfinite(early).all()

    bits = np.ones(bench.layout.frame_shape(1), bench.layout.frame_dtype)
    for page, guessed in [(span.pages[8], False), (bench.pages(1)[0], True)]:
        pending = runner.submit(plan)
        runner.write_pages([page], bits)
        runner.constrain({span.slot: ANY_TOKEN})
        assert bool(pending().guesses) == guessed
        np.testing.assert_array_equal(runner.read_pages([page]), bits)


@pytest.mark.parametrize(
    ("end", "change", "depth", "complaint"),
    [
        (70, {}, 4, "up to 3 guesses"),
        (9, {}, 1, "every span samples"),
        (9, {"next_token": -1}, 0, "next token id"),
        (71, {"pages": range(9)}, 3, "tokens need 10 pages"),
        (70, {"start": 57}, 3, "positions 0 to 127"),
    ],
)
def test_a_plan_that_the_head_cannot_follow_is_refused_on_the_host(bench_of, end, change, depth, complaint):
    bench = bench_of(DENSE)
    with pytest.raises(ValueError, match=complaint):
        bench.runner.submit(StepPlan([replace(bench.span(0, 0, end), **change)], head_guesses=depth))


class FewShapes(DecodeRole):
    def __init__(self, shapes):
        self.shapes = lambda limits: shapes


def serve(runner, shapes, prompt, length, sampling):
    """Gives the reply, and for each step that verified the head's guesses, how many were kept."""
    costs = StepCosts(0.01, 0, 1e-5, 1e-5, 0, 0, 1)
    scheduler, now = Scheduler(runner.info, [FewShapes(shapes)], costs, 10), 0.0
    scheduler.handle(Start(Request("a", token_array(prompt), length, sampling, frozenset(), b"")), now)
    reply, offered, kept = [], [], []
    while scheduler.holds("a"):
        scheduler.tick(now)
        [span] = (plan := scheduler.plan(now)).spans
        result, now = runner.submit(plan)(), now + costs.fixed_s
        scheduler.apply(result, now)
        if span.guesses and span.tokens[1:] == offered[: span.guesses]:
            kept.append(len(result.tokens[0]) - 1)
        offered = result.guesses[0] if result.guesses else []
        reply += [token for output in scheduler.take_outputs() for token in output.tokens]
    return reply, kept


@layouts(DENSE, EXPERTS)
def test_the_scheduler_verifies_its_guesses_and_the_reply_is_unchanged(bench_of, layout):
    bench = bench_of(layout)
    shapes, prompt, length = bench.runner.packer.shapes, bench.text[:PROMPT], len(bench.text)
    reply, kept = serve(bench.runner, shapes, prompt, length, GREEDY)
    assert reply == bench.text[PROMPT:]
    assert 0 in kept
    assert max(kept) > 1

    sampling = Sampling(temperature=1, seed=3, frequency_penalty=0.2)
    sampled, kept = serve(bench.runner, shapes, prompt, length, sampling)
    assert kept
    assert reply != sampled
    assert serve(bench.runner, [s for s in shapes if not s.verifies], prompt, length, sampling) == (
        sampled,
        [],
    )
