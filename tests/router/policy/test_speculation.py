"""Guessing, through the real policies: when it is done, and that it changes no token."""

import random

import pytest

from ekiden.core.request import token_array
from ekiden.scheduler.guessers import LONGEST_MATCH, Lookup, Odds
from tests.support.checksum_runner import COPYING, COSTS, continuation
from tests.support.toy_cluster import ToyCluster, prompt_of


class PacedCluster(ToyCluster):
    """A plain step takes what the cost model first says, and a verifying one `verifying_cost` times that."""

    def __init__(self, verifying_cost, plan_s=0, **options):
        super().__init__(random.Random(0), 0, 1, pages=400, **options)
        self.worker = worker = self.workers["decode-0"]
        self.verifying_steps = 0
        finish = worker.finish_step

        def finish_in_time():
            self.verifying_steps += worker.scheduler._verifying
            steps = verifying_cost if worker.scheduler._verifying else worker.scheduler.pacer._plans[0].steps
            self.now += COSTS.step.decode_s(1, 0) * steps
            finish()
            self.steps = worker.scheduler.pacer.steps_within(plan_s)

        worker.finish_step = finish_in_time

    def reply(self, seed, tokens=300):
        assert self.complete(prompt_of(20), tokens, seed=seed)[0] == continuation(prompt_of(20), tokens, seed)
        return self.worker.runner


@pytest.mark.parametrize("snapshot_pages", [0, 2])
def test_lookup_serves_most_of_a_reply_that_repeats_itself(snapshot_pages):
    runner = PacedCluster(1.2, max_guesses=7, snapshot_pages=snapshot_pages).reply(COPYING)
    assert runner.right_guesses > 120
    assert runner.wrong_guesses


def test_plans_of_several_steps_give_way_to_guesses():
    cluster = PacedCluster(1.2, plan_s=60, max_guesses=7)
    cluster.reply(0)
    assert cluster.steps == 4
    assert cluster.reply(COPYING).right_guesses > 120


def test_the_head_serves_a_reply_that_does_not():
    assert PacedCluster(1.2, max_guesses=7, head_guesses=3).reply(0).right_guesses > 180


def test_text_that_cannot_be_guessed_is_soon_left_alone():
    cluster = PacedCluster(1.5, max_guesses=7)
    cluster.reply(0, tokens=1000)
    assert cluster.verifying_steps < 10


@pytest.mark.parametrize("head_guesses", [0, 3])
def test_good_guesses_are_left_alone_where_verifying_proves_too_slow(head_guesses):
    cluster = PacedCluster(12, max_guesses=7, head_guesses=head_guesses)
    cluster.reply(COPYING, tokens=1000)
    assert 0 < cluster.verifying_steps < 40


@pytest.mark.parametrize("seed", range(30))
def test_lookup_goes_on_from_the_latest_of_the_longest_matches(seed):
    rng = random.Random(seed)
    tokens = [rng.randrange(rng.choice([1, 2, 6])) for _ in range(rng.randint(1, 60))]
    lookup = Lookup(token_array(tokens))
    lookup.search()
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, min(end, LONGEST_MATCH) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = (tokens[max(matches)[1] :] * 5)[:5] if matches else []
    assert list(lookup.propose(5, Odds([0.5])).tokens) == expected
