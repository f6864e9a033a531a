import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from ekiden.core.request import Sampling
from ekiden.core.step import Span, StepPlan
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.references import REAL_MODEL, chat_references, tiny_reference
from tests.support.runners import DEVICES, GREEDY, logits_after, small_runner, span

# The models have two KV heads, so four devices share them.
MESHES = {1: DEVICES[:1], 2: DEVICES[1:3], 4: DEVICES[4:]}
PAGES = [list(range(first, 64, 4))[::-1] for first in range(4)]  # four sequences', interleaved
CLOSE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    @functools.cache
    def build(family, devices):
        folder = write_checkpoint(family, tmp_path_factory.mktemp(family))
        # Qwen3's checkpoint is bfloat16, so its lone stream reads the narrow matrices.
        decoding = {("qwen2", 1): [(1, 1), (4, 4)], ("qwen3", 1): [(1, 1)]}.get((family, devices), [])
        return small_runner(folder, MESHES[devices], [*decoding, (256, 4)])

    return build


@pytest.fixture
def runner(runners):
    return runners("qwen2", 1)


def reference(family="qwen2"):
    saved = tiny_reference(family)
    return saved.prompt + saved.continuation, saved.logits


def fill_with_nan(runner, pages):
    layout = runner.info.identity.layout
    for page in pages:
        runner.write_pages(
            [page], np.full(layout.frame_shape(1), np.nan, layout.dtype).view(layout.frame_dtype)
        )


@pytest.mark.parametrize(
    ("family", "devices"),
    [("llama", 1), ("qwen2", 1), ("qwen2", 2), ("qwen2", 4), ("qwen3", 1), ("qwen3", 4)],
)
def test_logits_match_transformers_among_nan_pages(runners, family, devices):
    runner, (tokens, expected) = runners(family, devices), reference(family)
    fill_with_nan(runner, range(64))

    def check(*parts):
        spans = [span(tokens, start, end, PAGES[slot], slot) for slot, start, end in parts]
        np.testing.assert_allclose(
            logits_after(runner, *spans), expected[[end - 1 for *_, end in parts]], **CLOSE
        )

    check((0, 0, len(tokens)))
    # Chunks that end before, on and after a page's edge; then one-token spans, first and not.
    check((1, 0, 15), (2, 0, 16), (3, 0, 17))
    check((1, 15, 16), (2, 16, 17), (3, 17, 65))
    check((3, 65, 66), (1, 16, len(tokens) - 2), (2, 17, 18))
    check((1, len(tokens) - 2, len(tokens) - 1), (2, 18, 19), (3, 66, 67))
    check((1, len(tokens) - 1, len(tokens)))


def test_a_nan_stays_in_its_sequence_and_may_be_fed_back(runner):
    tokens, expected = reference()
    logits_after(runner, *(span(tokens, 0, 20, PAGES[slot], slot) for slot in range(4)))
    fill_with_nan(runner, [PAGES[0][0], PAGES[3][0]])
    ends = [21, 21, 30, 30]
    result = runner.submit(StepPlan([span(tokens, 20, ends[slot], PAGES[slot], slot) for slot in range(4)]))()
    assert result.tokens == [[-1], [expected[20].argmax()], [expected[29].argmax()], [-1]]
    fed_back = logits_after(runner, Span(0, 21, 1, None, PAGES[0], GREEDY), span(tokens, 21, 22, PAGES[1], 1))
    np.testing.assert_allclose(fed_back[1], expected[21], **CLOSE)


def test_a_short_chunk_passes_over_the_shapes_for_decoding(runner):
    tokens, expected = reference()
    np.testing.assert_allclose(logits_after(runner, span(tokens, 0, 3, [7]))[0], expected[2], **CLOSE)


def test_padding_writes_nowhere(runner):
    fill_with_nan(runner, [0, runner.info.pages - 1])
    logits_after(runner, span(reference()[0], 0, 9, [5]))
    assert np.isnan(runner.read_pages([0, runner.info.pages - 1]).view(np.float32)).all()


def test_steps_chain_on_the_device_and_nothing_compiles(runner):
    saved, before = tiny_reference("qwen2"), runner.compilations
    prompt, length = saved.prompt, len(saved.prompt)
    warm = Sampling(temperature=0.9, top_p=0.9, top_k=50, seed=2**64 - 1)
    plans = [
        StepPlan([span(prompt, 0, length, PAGES[0], slot=3), span(prompt, 0, 9, PAGES[1], 1, sampling=None)]),
        StepPlan([Span(3, length, 1, None, PAGES[0], GREEDY), span(prompt, 9, length, PAGES[1], 1, warm)]),
        StepPlan(
            [Span(1, length, 1, None, PAGES[1], warm), Span(3, length + 1, 1, None, PAGES[0], GREEDY)], 4
        ),
        StepPlan([span(prompt, 0, length, PAGES[2], 0, warm)]),
        StepPlan([Span(0, length, 1, None, PAGES[2], warm)], 4),
    ]
    first, second, third, alone, alone_later = (wait().tokens for wait in [*map(runner.submit, plans)])
    assert not first[1]
    assert first[0] + second[0] + third[1] == saved.continuation[:6]
    assert second[1] + third[0] == alone[0] + alone_later[0] != saved.continuation[:5]
    for size in runner.info.identity.layout.frame_sizes:
        runner.write_pages(range(size), runner.read_pages(range(size)))()
    assert runner.compilations == before
    jax.jit(lambda x: x + 1)(1)
    assert runner.compilations == before + 1


@pytest.mark.parametrize("move", [np.asarray, lambda frame: frame], ids=["host", "device"])
@pytest.mark.parametrize(("source", "target"), [(1, 4), (4, 1), (2, 4), (4, 2), (1, 2)])
def test_pages_move_between_meshes(runners, source, target, move):
    source, target, (tokens, expected) = runners("qwen2", source), runners("qwen2", target), reference()
    assert source.info.identity == target.info.identity
    before = target.compilations
    fill_with_nan(target, PAGES[1])
    logits_after(source, span(tokens, 0, 61, PAGES[0]))
    target.write_pages(PAGES[1][:4], move(source.read_pages(PAGES[0][:4])))
    np.testing.assert_allclose(logits_after(target, span(tokens, 61, 62, PAGES[1]))[0], expected[61], **CLOSE)
    assert target.compilations == before


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tokens": [VOCAB_SIZE]}, "token id"),
        ({"tokens": [-1]}, "token id"),
        ({"tokens": [1, 2]}, "number of tokens"),
        ({"slot": 4}, "slot id"),
        ({"pages": [10**6]}, "page id"),
        ({"pages": [2**40]}, "page id"),
        ({"pages": [-1]}, "page id"),
        ({"start": 16}, "need 2 pages"),
        ({"start": 512}, "positions"),
        ({"length": 257}, "No compiled shape"),
    ],
)
def test_a_bad_span_is_refused_on_the_host(runner, change, complaint):
    with pytest.raises(ValueError, match=complaint):
        runner.submit(StepPlan([replace(Span(0, 0, 1, [1], [0], GREEDY), **change)]))


def test_a_bad_frame_is_refused_on_the_host(runner):
    with pytest.raises(ValueError, match="page id"):
        runner.read_pages([runner.info.pages])
    with pytest.raises(ValueError, match="not 3"):
        runner.read_pages([0, 1, 2])
    with pytest.raises(ValueError, match="is not 1 pages"):
        runner.write_pages([0], runner.read_pages([0, 1]))


def test_the_real_model_gives_transformers_greedy_tokens():
    runner = small_runner(REAL_MODEL, shapes=[(1, 1), (4, 4), (256, 4)], page_size=64, kv_cache_gib=0.2)
    chats = chat_references()[-4:]
    decodes, firsts = [], []
    for slot, chat in enumerate(chats):
        length = len(chat.prompt)
        for start in range(0, length, 256):
            chunk = span(chat.prompt, start, min(start + 256, length), PAGES[slot], slot)
            wait = runner.submit(StepPlan([chunk]))
        firsts += wait().tokens
        decodes.append(Span(slot, length, 1, None, PAGES[slot], GREEDY))
    steps = min(len(chat.continuation) for chat in chats) - 1
    rests = runner.submit(StepPlan(decodes, steps))().tokens
    for chat, first, rest in zip(chats, firsts, rests, strict=True):
        assert first + rest == chat.continuation[: steps + 1]
    alone = runner.submit(StepPlan([replace(decodes[0], tokens=firsts[0])], steps))().tokens
    assert alone == rests[:1]
