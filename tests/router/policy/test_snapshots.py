"""Recurrent state and ranks, through the real policies. A page holds 4 tokens; a snapshot takes 3 pages."""

import random

import pytest

from ekiden.core.messages import Start
from ekiden.core.request import Request, Sampling, token_array
from tests.support.checksum_runner import continuation
from tests.support.toy_cluster import ToyCluster, computed, prompt_of


def hybrid(prefill=0, decode=1, **options):
    return ToyCluster(random.Random(0), prefill, decode, snapshot_pages=3, **options)


def reused(cluster, prompt, **options):
    tokens, last = cluster.complete(prompt, 5, **options)
    assert tokens == continuation(prompt, 5)
    cluster.check_at_rest()
    return last.cached_tokens


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_turn_resumes_before_the_part_that_its_template_rewrites(prefill):
    cluster, history = hybrid(prefill), prompt_of(90)
    assert reused(cluster, [*history[:30], 1, 1, 1, 1, 1, 1], lasting_tokens=30) == 0
    assert reused(cluster, [*history[:61], 1, 1, 1, 1, 1, 1], lasting_tokens=61) == 28
    assert reused(cluster, history) == 60


def test_after_a_hand_off_the_decode_worker_can_resume_the_next_turn_alone():
    cluster = hybrid(prefill=1)
    reused(cluster, prompt_of(43), lasting_tokens=38)
    assert computed(cluster) == {"prefill-0": 43, "decode-0": 4}
    cluster.kill("prefill-0")
    assert reused(cluster, prompt_of(50)) == 36


def test_a_branch_point_gets_a_snapshot_that_outlasts_its_conversations():
    cluster, system = hybrid(pages=48), prompt_of(21)
    found = [reused(cluster, system + prompt_of(40, first)) for first in range(1, 9)]
    assert found == [0, 12, *[20] * 6]  # 12 is on the first one's way


def test_a_conversation_s_old_snapshots_go_before_another_s_pages():
    cluster = hybrid(pages=56)
    reused(cluster, prompt_of(40, first=1), lasting_tokens=40)
    for length in range(8, 100, 8):  # their twelve snapshots and their pages would fill the pool
        assert reused(cluster, prompt_of(length), lasting_tokens=length) == length - 8
    assert reused(cluster, prompt_of(50, first=1)) == 40


def test_an_edit_deep_in_a_long_prompt_resumes_from_a_snapshot_on_the_way():
    cluster = hybrid(pages=100)
    reused(cluster, prompt_of(200))
    assert reused(cluster, [*prompt_of(110), 1, 1]) == 96


def test_the_start_of_a_tool_loop_stays_cached_for_the_user_s_next_message():
    cluster = hybrid(pages=64)
    for length in range(100, 181, 8):
        reused(cluster, prompt_of(length), lasting_tokens=length, settled_tokens=100)
    assert reused(cluster, prompt_of(101) + [1] * 20) == 100


@pytest.mark.parametrize("snapshot_pages", [0, 3])
def test_a_short_prompt_does_not_wait_for_a_far_longer_one_that_begins_alike(snapshot_pages):
    cluster = ToyCluster(random.Random(0), 0, 1, pages=200, snapshot_pages=snapshot_pages)
    scheduler = cluster.workers["decode-0"].scheduler
    for length in (400, 90):
        request = Request(str(length), token_array(prompt_of(length)), 500, Sampling(), frozenset(), b"")
        scheduler.handle(Start(request), 0)
    scheduler.tick(0)
    assert len(scheduler.runnable()) == 2


def test_a_snapshot_comes_back_from_the_host_tier():
    cluster = hybrid(pages=24, host_pages=100)
    for first in range(4):
        reused(cluster, prompt_of(50, first), lasting_tokens=48)
    assert reused(cluster, prompt_of(60)) == 48
    assert cluster.workers["decode-0"].pulled_pages["host"] == 12 + 3


def test_a_snapshot_comes_from_a_peer():
    cluster = hybrid(decode=1)
    reused(cluster, prompt_of(50), lasting_tokens=48)
    cluster.drain("decode-0")
    newcomer = cluster.add("decode")
    assert reused(cluster, prompt_of(60)) == 48
    assert newcomer.pulled_pages["decode-0"] == 12 + 3


def test_the_router_counts_what_can_be_resumed_and_not_what_matches():
    cluster = hybrid()
    reused(cluster, prompt_of(50), lasting_tokens=20)
    worker = cluster.workers["decode-0"]
    cluster.submit(prompt_of(60), 1)
    [flight] = cluster.dispatcher._flights.values()
    assert worker.scheduler.cache.tiers.count(flight.hashes(60)) == 12
    assert worker.view.index.match(flight.hashes(60)).held == 5


def test_a_cold_burst_computes_its_prefix_once():
    cluster, prefix = hybrid(pages=200), prompt_of(162)
    keys = {cluster.submit([*prefix, last, last], 2): [*prefix, last, last] for last in range(5)}
    cluster.run()
    assert all(cluster.tokens(key) == continuation(prompt, 2) for key, prompt in keys.items())
    assert computed(cluster) == {"decode-0": 160 + 5 * (4 + 1)}


def test_a_moved_stream_takes_its_state_along():
    cluster = hybrid()
    key = cluster.submit(prompt_of(30), 60)
    cluster.run(until=lambda: len(cluster.tokens(key)) > 5)
    cluster.add("decode")
    cluster.drain("decode-0")
    cluster.run()
    assert cluster.tokens(key) == continuation(prompt_of(30), 60)
    assert cluster.journeys[key].moves == 1
    assert sum(computed(cluster).values()) == 30 + 59


def test_a_hand_off_whose_state_is_lost_is_computed_again():
    cluster = hybrid(prefill=1)
    key, decoder = cluster.submit(prompt_of(30), 5), cluster.workers["decode-0"]
    cluster.run(until=lambda: decoder.pulled_pages["prefill-0"] >= 8)
    decoder.break_pull(*decoder.pulls)
    cluster.run()
    assert cluster.tokens(key) == continuation(prompt_of(30), 5)
    assert computed(cluster)["decode-0"] == 30 + 4
    cluster.check_at_rest()


@pytest.mark.parametrize("tight", ["prefill", "decode"])
@pytest.mark.parametrize("length", [3, 5, 8])
def test_hand_offs_into_a_full_pool_wait_for_room_for_their_state(tight, length):
    cluster = hybrid(0, 0, max_step_tokens=32, max_sequences=12)
    for role in ("prefill", "decode"):
        cluster.add(role, pages=20 if role == tight else 200, max_context=40)
    keys = [cluster.submit(prompt_of(length, first), 3, lasting_tokens=length) for first in range(24)]
    cluster.run()
    assert [cluster.tokens(key) for key in keys] == [continuation(prompt_of(length, key), 3) for key in keys]
    assert computed(cluster) == {"prefill-0": 24 * length, "decode-0": 24 * 2}
    cluster.check_at_rest()


def test_a_turn_goes_to_another_rank_if_its_own_has_its_prefix_but_no_room():
    cluster = ToyCluster(random.Random(0), 0, 1, ranks=2, pages=100, max_sequences=8)
    reused(cluster, prompt_of(241))
    first = cluster.submit(prompt_of(20, 1), 200)
    cluster.run(until=lambda: cluster.tokens(first))
    second = cluster.submit(prompt_of(122, 2), 200)
    cluster.run(until=lambda: cluster.tokens(second))
    turn = cluster.submit(prompt_of(300), 1)
    cluster.run(until=lambda: cluster.tokens(turn))
    assert cluster.news[turn][-1].cached_tokens == 240
    assert max(len(cluster.tokens(key)) for key in (first, second)) < 200


@pytest.mark.parametrize("snapshot_pages", [0, 3])
def test_streams_spread_over_ranks_and_a_turn_returns_to_its_own(snapshot_pages):
    cluster = ToyCluster(random.Random(0), 0, 1, ranks=3, snapshot_pages=snapshot_pages)
    worker = cluster.workers["decode-0"]
    for first in range(3):
        cluster.submit(prompt_of(41, first), 20, lasting_tokens=40)
    cluster.run()
    assert [len(pages) for pages in worker.view.index._ranks] == [15 + 3 * snapshot_pages] * 3
    assert [reused(cluster, prompt_of(50, first)) for first in (2, 0, 1)] == [40] * 3
    assert not worker.pulled_pages


def test_a_shared_prefix_is_copied_between_ranks():
    cluster = hybrid(ranks=3)
    worker = cluster.workers["decode-0"]
    reused(cluster, prompt_of(41), lasting_tokens=40)
    keys = [cluster.submit([*prompt_of(41), last], 30) for last in range(3)]
    cluster.run()
    assert [cluster.news[key][-1].cached_tokens for key in keys] == [40] * 3
    assert worker.pulled_pages["host"] == 2 * (10 + 3)
