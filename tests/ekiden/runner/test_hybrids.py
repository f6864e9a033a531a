"""Recurrent state, experts and ranks through real runners, against transformers' logits."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.step import Midway, Span, StepPlan
from ekiden.runner.snapshot_check import check_snapshots
from tests.support.checkpoints import write_checkpoint
from tests.support.references import tiny_reference
from tests.support.runners import DEVICES, GREEDY, logits_after, small_runner, span

CLOSE = {"atol": 3e-4, "rtol": 0}
SLOTS = 3  # of a rank
# A family, then tensor_parallel, data_parallel and expert_parallel. The models have two KV heads.
ALONE, TP8, DP8 = ("qwen3_5_moe", 1, 1), ("qwen3_5_moe", 8, 1), ("qwen3_5_moe", 1, 8)
MIXED = ("qwen3_5_moe", 4, 2, 2)
DENSE, FP8 = ("qwen3_5", 2, 2), ("qwen3_5_moe_fp8", 4, 2, 2)
NARROW = {"dtype": "bfloat16", "kv_dtype": "fp8", "quantization": "fp8"}


class Bench:
    """A runner, with sequences spread over its ranks. Each has its own slot and pages."""

    def __init__(self, folder, family, tensor, ranks, experts=None, **settings):
        shapes = [(SLOTS, SLOTS)] * (tensor == 1) + [(128, SLOTS)]
        settings = {"max_sequences": SLOTS * ranks, "max_context": 128, "page_size": 8} | settings
        self.runner = small_runner(
            write_checkpoint(family, folder),
            DEVICES[: tensor * ranks],
            shapes,
            data_parallel=ranks,
            expert_parallel=experts,
            **settings,
        )
        self.ranks, self.layout = ranks, self.runner.info.identity.layout
        reference = tiny_reference(family)
        self.tokens, self.expected = reference.prompt + reference.continuation, reference.logits

    def place(self, sequence):
        """Sequences 0 and 1 share the last rank, and 2 is on the first. Gives a slot and its pages."""
        rank, own = 0 if sequence == 2 else self.ranks - 1, self.runner.info.rank_pages
        return rank * SLOTS + sequence, list(range(rank * own + sequence, (rank + 1) * own, SLOTS))[::-1]

    def snapshot(self, sequence):
        return self.place(sequence)[1][-self.layout.snapshot_pages :] if self.layout.state else []

    def span(self, sequence, start, end, **fields):
        slot, pages = self.place(sequence)
        return replace(span(self.tokens, start, end, pages, slot), **fields)

    def check(self, *spans):
        wanted = self.expected[[one.start + one.length - 1 for one in spans]]
        np.testing.assert_allclose(logits_after(self.runner, *spans), wanted, **CLOSE)

    def spoil(self):
        """All ones are NaN in every type: first in the pages, and from them in the slots."""
        frame = ~np.zeros(self.layout.frame_shape(1), self.layout.frame_dtype)
        for page in (page for sequence in range(3) for page in self.place(sequence)[1]):
            self.runner.write_pages([page], frame)
        logits_after(self.runner, *(self.span(n, 1, 2, restore=self.snapshot(n)) for n in range(3)))

    def read(self, pages):
        return np.concatenate(
            [self.runner.read_pages(pages[frame]) for frame in self.layout.frames(len(pages))]
        )

    def write(self, pages, bits):
        for frame in self.layout.frames(len(bits)):
            self.runner.write_pages(pages[frame], bits[frame])


@pytest.fixture(scope="module")
def bench_of(tmp_path_factory):
    @functools.cache
    def build(*layout, **settings):
        return Bench(tmp_path_factory.mktemp("model"), *layout, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ekiden.core.layout._MAX_FRAME_PAGES", 2)  # fewer programs to compile
        yield build


def name(layout):
    return "-".join(map(str, layout))


@pytest.mark.parametrize("layout", [ALONE, TP8, DP8, MIXED, DENSE, FP8, ("qwen3_moe", 2, 2)], ids=name)
def test_logits_match_transformers_whole_and_in_chunks(bench_of, layout):
    bench = bench_of(*layout)
    bench.spoil()
    compilations, end = bench.runner.compilations, len(bench.tokens)
    bench.check(bench.span(0, 0, end))
    for parts in (
        [(0, 0, 1), (1, 0, 2), (2, 0, 33)],  # 0 starts again, as after a preemption
        [(2, 33, 34), (0, 1, 3), (1, 2, 67)],
        [(2, 34, 35), (1, 67, 68), (0, 3, 4)],
        [(1, 68, 69)],
        [(0, 4, end), (2, 35, 36), (1, 69, end - 1)],
    ):
        bench.check(*(bench.span(*part) for part in parts))
    assert bench.runner.compilations == compilations


@pytest.mark.parametrize("layout", [ALONE, TP8, MIXED, DENSE], ids=name)
def test_a_snapshot_resumes_a_prefix_and_its_branches(bench_of, layout):
    bench = bench_of(*layout)
    bench.spoil()
    bench.check(*(bench.span(n, 0, at, save=bench.snapshot(n)) for n, at in [(0, 40), (1, 16), (2, 24)]))
    logits_after(bench.runner, *(bench.span(n, at, at + 3, tokens=[9] * 3) for n, at in [(0, 40), (2, 24)]))

    shared = bench.place(0)[1][:5] + bench.place(1)[1][5:]
    branch = bench.span(1, 40, 41, pages=shared, restore=bench.snapshot(0))
    bench.check(branch, *(bench.span(n, at, 70, restore=bench.snapshot(n)) for n, at in [(0, 40), (2, 24)]))
    assert not np.allclose(
        logits_after(bench.runner, replace(branch, restore=())), bench.expected[40], atol=0.1
    )


@pytest.mark.parametrize(
    ("source", "target"), [(ALONE, TP8), (TP8, DP8), (DP8, MIXED), (MIXED, ALONE)], ids=name
)
def test_a_hand_off_between_shardings_keeps_every_bit(bench_of, source, target):
    source, target = bench_of(*source), bench_of(*target)
    assert source.runner.info.identity == target.runner.info.identity
    target.spoil()
    source.check(source.span(0, 0, 61, save=source.snapshot(0)))
    bits = source.read(source.place(0)[1][:8] + source.snapshot(0))
    for sequence in (1, 2):
        target.write(target.place(sequence)[1][:8] + target.snapshot(sequence), bits)
    target.check(*(target.span(n, 61, 60 + 2 * n, restore=target.snapshot(n)) for n in (1, 2)))

    [step] = target.runner.packer.pack(
        StepPlan([target.span(1, 61, 62, restore=target.snapshot(1), save=target.snapshot(0))])
    )
    target.runner.forward(step._replace(batch=target.runner.packer.idle(step.shape).batch))
    np.testing.assert_array_equal(target.read(target.snapshot(0)), bits[8:])


@pytest.mark.parametrize("layout", [ALONE, MIXED], ids=name)
@pytest.mark.parametrize("cuts", [(33, 48, 69), (63, 34, 65)])
def test_snapshots_inside_spans_resume_as_those_at_their_ends(bench_of, layout, cuts):
    bench = bench_of(*layout)
    bench.spoil()
    bench.check(*(bench.span(n, 0, 32) for n in range(3)))
    bench.check(*(bench.span(n, 32, 70, midway=Midway(at, bench.snapshot(n))) for n, at in enumerate(cuts)))
    bench.check(*(bench.span(n, 70, 71) for n in range(3)))
    bench.check(*(bench.span(n, at, at + 1, restore=bench.snapshot(n)) for n, at in enumerate(cuts)))


def test_a_frame_may_mix_ranks(bench_of):
    bench = bench_of(*DP8)
    pages = [bench.place(sequence)[1][0] for sequence in (0, 2)]
    bits = np.random.default_rng(0).integers(1 << 32, size=bench.layout.frame_shape(2), dtype=np.uint32)
    bench.write(pages, bits)
    np.testing.assert_array_equal(bench.read(pages[::-1]), bits[::-1])


def test_ranks_chain_their_steps_on_the_device(bench_of):
    bench, wanted = bench_of(*DP8), tiny_reference("qwen3_5_moe").continuation
    first = bench.runner.submit(StepPlan([bench.span(0, 0, 70), bench.span(2, 0, 73)]))
    streams = [
        Span(bench.place(n)[0], at, 1, None, bench.place(n)[1], GREEDY) for n, at in [(0, 70), (2, 73)]
    ]
    assert bench.runner.submit(StepPlan(streams, 4))().tokens == [wanted[1:5], wanted[4:8]]
    assert first().tokens == [wanted[:1], wanted[3:4]]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"pages": [0]}, "page id"),
        ({"save": [0]}, "A snapshot has"),
        ({"restore": [0] * 4}, "page id"),
        ({"midway": Midway(1, [])}, "inside its span"),
    ],
)
def test_foreign_pages_and_bad_snapshots_are_refused_on_the_host(bench_of, change, complaint):
    bench = bench_of(*DP8)
    with pytest.raises(ValueError, match=complaint):
        bench.runner.submit(StepPlan([bench.span(0, 0, 1, **change)]))


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (("qwen3_5_moe", 2, 2), NARROW),
        (("qwen3_5", 2, 1), {"state_dtype": "bfloat16", "quantization": "int8"}),
    ],
)
def test_narrow_types_stay_close_and_their_snapshots_exact(bench_of, layout, settings):
    bench = bench_of(*layout, **settings)
    check_snapshots(bench.runner)
    bench.spoil()
    logits_after(bench.runner, bench.span(0, 0, 40, save=bench.snapshot(0)))
    [onward] = logits_after(bench.runner, bench.span(0, 40, 60))
    [resumed] = logits_after(bench.runner, bench.span(0, 40, 60, restore=bench.snapshot(0)))
    np.testing.assert_array_equal(onward, resumed)
    assert 0.9 < np.corrcoef(onward, bench.expected[59])[0, 1] < 0.99999


def test_pages_of_two_computations_of_a_snapshot_give_numbers_of_one_or_the_other(bench_of):
    """As when a snapshot is partly evicted, and taken again by a prompt that is cut into other chunks."""
    bench = bench_of("qwen3_5_moe", 2, 2, **NARROW)
    runner, (slot, pages) = bench.runner, bench.place(2)
    size = bench.layout.snapshot_pages
    one, other = pages[-size:], pages[-2 * size : -size]
    logits_after(runner, bench.span(2, 0, 40, save=one))
    logits_after(runner, bench.span(2, 0, 40, tokens=[9] * 40, save=other))

    def restored(snapshot):
        [step] = runner.packer.pack(StepPlan([bench.span(2, 40, 41, restore=snapshot)]))
        runner.forward(runner.packer.idle(step.shape)._replace(restores=step.restores))
        return np.concatenate(
            [np.ravel(array[slot]).astype(float) for array in jax.tree.leaves(runner._states)]
        )

    first, second = restored(one), restored(other)
    mixed = restored([pair[at % 2] for at, pair in enumerate(zip(one, other, strict=True))])
    assert np.all((mixed == first) | (mixed == second))
    assert np.any(mixed != first)
    assert np.any(mixed != second)


def test_the_start_up_check_notices_a_changed_bit(bench_of, monkeypatch):
    runner = bench_of(*ALONE).runner
    check_snapshots(runner)
    monkeypatch.setattr(
        runner, "read_pages", lambda pages, read=runner.read_pages: jax.device_get(read(pages)) | 1
    )
    with pytest.raises(EkidenError, match="Recurrent state changes"):
        check_snapshots(runner)
