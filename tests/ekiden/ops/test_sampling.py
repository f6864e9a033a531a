from functools import partial

import jax
import numpy as np
import pytest

from ekiden.core.step import NOT_FINITE
from ekiden.ops import sampling
from ekiden.ops.sampling import Draws, sample

ROWS = 8192
LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)


@pytest.fixture(scope="module", params=["row by row", "all at once"])
def draw(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "_GROUP", 6)  # seven groups, the last of them not full
        patch.setattr(sampling, "on_cpu", lambda: request.param == "row by row")
        yield partial(draw_with, jax.jit(partial(sample)))  # a new function, so that it is traced anew


def draw_with(
    compiled,
    logits=LOGITS,
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    min_p=0.0,
    seed=(7, 7),
    position=None,
    rows=ROWS,
):
    draws = Draws(
        np.full(rows, temperature, np.float32),
        np.full(rows, top_p, np.float32),
        np.full(rows, top_k, np.int32),
        np.full(rows, min_p, np.float32),
        np.full((rows, 2), seed, np.uint32),
        np.arange(rows, dtype=np.int32) if position is None else position,
    )
    with jax.numpy_rank_promotion("raise"):
        return np.asarray(compiled(np.full((rows, len(LOGITS)), logits), draws))


def by_sorting(temperature, top_p, top_k, min_p):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp((LOGITS[order] - LOGITS.max()).astype(float) / temperature)
    weights *= weights >= min_p
    weights[1:] *= np.cumsum(weights)[:-1] <= top_p * weights.sum()
    return np.bincount(order, weights / weights.sum(), len(LOGITS))


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        (1, 1, 0, 0),
        (0.5, 1, 0, 0),
        (1, 0.7, 0, 0),
        (2, 1, 30, 0),
        (2, 0.6, 8, 0),
        (1, 1, 1, 0),
        (1, 0, 0, 0),
        (1e-30, 0.5, 0, 0),
        (1e30, 1, 3, 0),
        (1, 1, 1000, 0),
        (2, 1, 0, 0.3),
        (1.5, 0.7, 20, 0.25),
        (1, 1, 0, 1),
    ],
)
def test_draws_follow_the_filtered_distribution(draw, temperature, top_p, top_k, min_p):
    expected = by_sorting(temperature, top_p, top_k, min_p)
    seen = np.bincount(draw(LOGITS, temperature, top_p, top_k, min_p), minlength=len(LOGITS)) / ROWS
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / ROWS)).all()


def test_a_draw_depends_on_seed_and_position_alone(draw):
    alone = draw(top_p=0.9)
    mixed = draw(
        temperature=[0, 1, 3, 1],
        top_p=[1, 0.9, 0.1, 0.9],
        top_k=[0, 0, 5, 0],
        position=np.array([0, 900, 1, 17], np.int32),
        rows=4,
    )
    assert mixed[[0, 1, 3]].tolist() == [LOGITS.argmax(), alone[900], alone[17]]
    assert (draw(top_p=0.9, seed=(8, 7)) != alone).mean() > 0.5
    assert (draw(top_p=0.9, seed=(7, 8)) != alone).mean() > 0.5


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(draw, temperature):
    logits = np.tile(LOGITS, (4, 1))
    logits[:3, 5] = np.nan, np.inf, -np.inf
    tokens = draw(logits, temperature, top_p=0.5, top_k=4, rows=4)
    assert tokens.tolist() == [NOT_FINITE] * 3 + [draw(LOGITS, temperature, 0.5, 4)[3]]


def test_rounding_in_the_logits_seldom_changes_a_draw(draw):
    rounded = LOGITS + np.random.default_rng(1).normal(0, 1e-3, len(LOGITS)).astype(np.float32)
    assert (draw(rounded, top_p=0.9) != draw(top_p=0.9)).mean() < 0.005


def test_tokens_that_tie_are_kept_together_and_greedy_takes_the_first(draw):
    logits = np.where(np.isin(np.arange(len(LOGITS)), [9, 10, 39]), 9, LOGITS)
    assert set(draw(logits, top_k=2)) == set(draw(logits, top_p=0.1)) == {9, 10, 39}
    assert set(draw(logits, temperature=0)) == {9}
