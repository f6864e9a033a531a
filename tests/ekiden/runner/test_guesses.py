"""Steps with guesses through real runners, against transformers' greedy reply and logits."""

import json

import numpy as np
import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.request import Sampling
from ekiden.core.step import Span, StepPlan
from tests.support.checkpoints import write_checkpoint
from tests.support.prediction_head import declaring_a_head
from tests.support.references import tiny_reference
from tests.support.runners import DEVICES, small_runner


@pytest.fixture
def fine_tuned(tmp_path):
    """As transformers saves a model: config.json declares a prediction head, and its tensors are gone."""
    (write_checkpoint("qwen3_5", tmp_path) / "config.json").write_text(
        json.dumps(declaring_a_head("qwen3_5"))
    )
    return tmp_path


def test_mtp_insists_on_the_heads_tensors(fine_tuned):
    with pytest.raises(EkidenError, match=r"lacks the tensor mtp\."):
        small_runner(fine_tuned, speculation="mtp")


def test_wrong_guesses_leave_no_trace_in_pages_or_state(fine_tuned):
    """Three streams, of which the first two share the last rank."""
    family, tensor, ranks = "qwen3_5", 2, 2
    sizes = {"max_sequences": 2 * ranks, "max_context": 128, "page_size": 8, "data_parallel": ranks}
    shapes = [(80, 2), (16, 2, True)]
    runner = small_runner(fine_tuned, DEVICES[: tensor * ranks], shapes, **sizes)
    limits, layout = runner.info.limits, runner.info.identity.layout
    assert (limits.max_guesses, limits.head_guesses, layout.layers) == (15, 0, 1)
    reference, rng, compilations = tiny_reference(family), np.random.default_rng(0), runner.compilations
    text, own = reference.prompt + reference.continuation, runner.info.rank_pages
    pages = {3: range(own, own + 16), 2: range(own + 16, own + 32), 1: range(16)}
    samplings = {3: Sampling(), 2: Sampling(top_logprobs=1), 1: Sampling()}
    computed = dict.fromkeys(pages, len(reference.prompt))

    def span(slot, start, tokens, guesses=0):
        return Span(slot, start, len(tokens), tokens, pages[slot], samplings[slot], guesses=guesses)

    for slot in pages:
        runner.submit(StepPlan([span(slot, 0, reference.prompt)]))
    seen = set()
    while live := [slot for slot in pages if computed[slot] < len(text) - 1]:
        spans, kept = [], {}
        for slot in live:
            tokens = text[computed[slot] : len(text) - 1][: rng.integers(1, 7)]
            kept[slot] = rng.integers(1, len(tokens) + 1)
            given = [token ^ (at == kept[slot]) for at, token in enumerate(tokens)]
            spans.append(span(slot, computed[slot], [int(token) for token in given], len(tokens) - 1))
            seen.add((len(tokens) > 1, kept[slot] > 1, kept[slot] == len(tokens)))
        spans.sort(key=lambda one: one.length > 1)
        result = runner.submit(StepPlan(spans))()
        for index, one in enumerate(spans):
            computed[one.slot] += kept[one.slot]
            assert result.tokens[index] == text[one.start + 1 : computed[one.slot] + 1]
            if index in result.logprobs:
                logits = reference.logits[one.start : computed[one.slot]]
                expected = logits.max(1) - np.logaddexp.reduce(logits, 1)
                np.testing.assert_allclose(
                    [each.chosen for each in result.logprobs[index]], expected, atol=1e-3
                )
    assert len(seen) == 4
    assert runner.compilations == compilations
