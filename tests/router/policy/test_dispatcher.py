import pytest

from tests.support.checksum_runner import POISON, VOCAB_SIZE, continuation
from tests.support.toy_cluster import TIMEOUT_S, computed, prompt_of

PAGE = 4


@pytest.mark.parametrize("length", [1, 3, 4, 5, 15, 16, 17, 32, 33])
def test_a_hand_off_replays_no_token_at_any_page_or_chunk_boundary(toy, length):
    cluster, prompt = toy(), prompt_of(length)
    tokens, cold = cluster.complete(prompt, 6)
    assert tokens == continuation(prompt, 6)
    assert computed(cluster) == {"prefill-0": length, "decode-0": 5}
    assert (cold.prefill_worker, cold.decode_worker, cold.cached_tokens) == ("prefill-0", "decode-0", 0)

    again, warm = cluster.complete(prompt, 6)
    assert again == tokens
    assert warm.cached_tokens == (length - 1) // PAGE * PAGE


@pytest.mark.parametrize("ending", ["limit", "stop token"])
def test_a_first_token_that_ends_the_request_leaves_nothing_to_decode(toy, ending):
    cluster, prompt = toy(), prompt_of(21)
    first = continuation(prompt, 1)
    tokens, last = cluster.complete(
        prompt, *([1] if ending == "limit" else [9]), stop_tokens=first * (ending != "limit")
    )
    assert (tokens, last.finish) == (first, "length" if ending == "limit" else "stop")
    assert computed(cluster)["decode-0"] == 0


def test_a_follow_up_turn_computes_and_moves_only_what_is_new(toy):
    cluster, prompt = toy(), prompt_of(40)
    reply, _ = cluster.complete(prompt, 13)
    prefill, decode = cluster.workers.values()
    turn = prompt + reply + prompt_of(7, first=50)
    tokens, last = cluster.complete(turn, 3)
    assert tokens == continuation(turn, 3)
    assert last.cached_tokens == 52
    assert prefill.pulled_pages == {"decode-0": 3}  # the reply's pages
    assert prefill.runner.computed_tokens == 40 + 8
    assert decode.pulled_pages == {"prefill-0": 10 + 2}


def test_pages_are_pulled_while_later_chunks_are_still_to_compute(toy):
    cluster = toy()
    cluster.submit(prompt_of(200), 2)
    prefill, decode = cluster.workers.values()
    cluster.run(until=lambda: decode.pulled_pages)
    assert prefill.runner.computed_tokens < 200


def test_one_tenant_gets_no_hit_on_the_prompt_of_another(toy):
    cluster, prompt = toy(pages=16, host_pages=64), prompt_of(41)
    hits = [cluster.complete(prompt, 2, tenant=tenant)[1].cached_tokens for tenant in "abcaa"]
    assert hits == [0, 0, 0, 40, 40]


def test_a_prefix_that_left_the_device_comes_back_from_the_host_tier(toy):
    cluster = toy(prefill=0, pages=16, host_pages=32)
    for first in (0, 1, 2):
        cluster.complete(prompt_of(49, first), 2)
    before = computed(cluster)["decode-0"]
    tokens, last = cluster.complete(prompt_of(49), 2)
    assert (tokens, last.cached_tokens) == (continuation(prompt_of(49), 2), 48)
    assert computed(cluster)["decode-0"] == before + 2
    assert cluster.workers["decode-0"].pulled_pages["host"] == 12


@pytest.mark.parametrize("pools", [{"prefill": 0, "decode": 1}, {"prefill": 1, "decode": 2}])
def test_a_cold_burst_computes_its_shared_prefix_once(toy, pools):
    cluster = toy(**pools)
    prompts = [prompt_of(80) + [tail] * 2 for tail in range(6)]
    keys = [cluster.submit(prompt, 3) for prompt in prompts]
    cluster.run()
    assert [cluster.tokens(key) for key in keys] == [continuation(prompt, 3) for prompt in prompts]
    assert sum(computed(cluster).values()) == 80 + 6 * (2 + 2)
    assert len({cluster.news[key][-1].decode_worker for key in keys}) == pools["decode"]


def test_a_request_goes_to_the_worker_that_has_its_prefix(toy):
    cluster = toy(prefill=0, decode=3)
    keys = [cluster.submit(prompt_of(30, first), 4) for first in range(3)]
    cluster.run()
    homes = [cluster.news[key][-1].decode_worker for key in keys]
    assert len(set(homes)) == 3
    assert [cluster.complete(prompt_of(35, first), 2)[1].decode_worker for first in (2, 0, 1)] == [
        homes[2],
        homes[0],
        homes[1],
    ]


def test_streams_that_outgrow_the_pool_are_preempted_and_finish(toy):
    cluster = toy(prefill=0, pages=12)
    keys = [cluster.submit(prompt_of(3, first), 40) for first in range(4)]
    cluster.run()
    assert [cluster.tokens(key) for key in keys] == [continuation(prompt_of(3, f), 40) for f in range(4)]
    assert computed(cluster)["decode-0"] > 4 * 42


def test_an_expired_lease_leads_to_recomputing(toy):
    cluster, prompt = toy(), prompt_of(30)
    key = cluster.submit(prompt, 5)
    cluster.run(until=lambda: cluster.workers["decode-0"].pulls)
    cluster.now += TIMEOUT_S
    cluster.settle()
    cluster.run()
    assert cluster.tokens(key) == continuation(prompt, 5)
    assert computed(cluster)["decode-0"] == 30 + 4


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "kind", "cause"),
    [
        ([1, VOCAB_SIZE], 2, "invalid", "token ids must be from 0 to 199"),
        ([1, -1], 2, "invalid", "token ids"),
        ([1, 2], 255, "invalid", "context of 256"),
        ([POISON, 2], 2, "failed", "not finite"),
    ],
)
def test_a_bad_request_fails_alone(toy, prompt, max_tokens, kind, cause):
    cluster = toy(prefill=0)
    good, bad = cluster.submit(prompt_of(9), 20), cluster.submit(prompt, max_tokens)
    cluster.run()
    [error] = cluster.news[bad]
    assert error.kind == kind
    assert cause in str(error)
    assert cluster.tokens(good) == continuation(prompt_of(9), 20)


@pytest.mark.parametrize(
    ("difference", "problem"),
    [
        ({"weights": "other"}, "its weights digest is other where the cluster's is checksum"),
        ({"page_size": 8}, "its page_size is 8 where the cluster's is 4"),
    ],
)
def test_a_worker_with_another_model_is_never_paired(toy, difference, problem):
    cluster = toy(prefill=0)
    odd = cluster.add("prefill", **difference)
    assert (odd.view.state, odd.view.problem) == ("incompatible", problem)
    assert cluster.complete(prompt_of(9), 3)[0] == continuation(prompt_of(9), 3)
    assert odd.runner.computed_tokens == 0


def test_a_full_queue_refuses_until_it_drains(toy):
    cluster = toy(max_queue=2)
    cluster.submit([1], 2), cluster.submit([2], 2)
    [refusal] = cluster.news[cluster.submit([3], 2)]
    assert (refusal.kind, str(refusal)) == ("overloaded", "The queue is full: 2 requests are waiting.")
    cluster.run()
    assert cluster.complete([3], 2)[0] == continuation([3], 2)
