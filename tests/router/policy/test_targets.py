"""The policy's promises, on the real router and schedulers under a virtual clock."""

from functools import partial
from itertools import pairwise

import pytest

from decode_worker.role import DecodeRole
from prefill_worker.role import PrefillRole
from router.generation import Targets
from tests.support.paper import PaperCluster

SLO = {"ttft_ms": 2000, "tpot_ms": 10}


@pytest.fixture
def cluster(tmp_path):
    return partial(PaperCluster, tmp_path, slo=SLO)


def served(calls):
    return [call for call in calls if call.progress and call.progress.finish]


def share_attained(calls):
    return sum(call.ttft_s <= 2 and call.tpot_s <= 0.01 for call in calls) / len(calls)


def test_a_short_append_stays_with_its_history_and_a_large_one_goes_to_prefill(cluster):
    one = cluster(decode=2)
    first = one.ask(60_000, 100, conversation=5)
    one.wait(10)
    neighbours = [one.ask(1000, 3000), one.ask(1000, 3000)]
    one.wait(2)
    short = one.ask(60_500, 100, conversation=5)
    one.wait(3)
    large = one.ask(90_000, 100, conversation=5)
    one.wait(40)
    home = first.progress.decode_worker
    assert (first.progress.prefill_worker, large.progress.prefill_worker) == ("prefill-0", "prefill-0")
    assert (short.progress.prefill_worker, short.progress.decode_worker) == (home, home)
    assert large.progress.cached_tokens > 59_000
    assert max(call.longest_gap_s for call in neighbours) < 0.1


@pytest.mark.parametrize("link_bytes_per_s", [4.5e9, 1e6])
def test_a_prefix_is_pulled_only_if_that_beats_computing_it(cluster, link_bytes_per_s):
    one = cluster(prefill=0, decode=2, profile={"dcn_bytes_per_s": link_bytes_per_s})
    first = one.ask(30_000, 2, conversation=5)
    one.wait(5)
    one.fleet.workers[first.progress.decode_worker].state = "draining"
    second = one.ask(30_100, 2, conversation=5)
    one.wait(5)
    assert second.progress.cached_tokens == (29_952 if link_bytes_per_s > 1e9 else 0)


def test_prompts_on_a_decode_worker_take_only_its_streams_slack(cluster):
    one = cluster(prefill=0)
    streams = [one.ask(500, length) for length in (150, 400, 800)]
    one.wait(0.3)
    prompt = one.ask(40_000, 2, targets=Targets(ttft_s=60))
    one.wait(30)
    assert all(0.008 < stream.tpot_s <= 0.01 for stream in streams[:2])  # 6.6 ms if nothing else ran
    assert max(stream.longest_gap_s for stream in streams) < 0.12
    assert served([prompt])


@pytest.mark.parametrize("slo", [SLO, {}])
def test_short_prompts_pass_a_huge_one_which_still_finishes(cluster, slo):
    one = cluster(slo=slo, prefill=0)
    huge = one.ask(200_000, 1)
    shorts = one.ask_steadily(6, 10, 300, 1)
    one.ask_steadily(24, 10, 300, 1)
    assert max(call.ttft_s for call in shorts) < 1.2  # a chunk takes up to 0.45 s
    assert huge.ttft_s < 12  # 8.2 s alone


def test_a_tight_deadline_passes_a_smaller_prompt_with_a_loose_one(cluster):
    one = cluster(prefill=0)
    loose = [one.ask(20_000, 1, targets=Targets(ttft_s=60)) for _ in range(1)]
    one.wait(0.01)
    tight = one.ask(40_000, 1, targets=Targets(ttft_s=2.3))
    loose += [one.ask(20_000, 1, targets=Targets(ttft_s=60)) for _ in range(3)]
    one.wait(10)
    assert tight.ttft_s <= 2.3
    assert len(served(loose)) == 4


def test_overload_is_refused_quickly_while_the_admitted_attain_and_it_recovers_alone(cluster):
    one = cluster()
    calls = one.ask_steadily(60, 12, 2000, 400)  # three times what one decode worker can take
    one.wait(40)
    refused = [call for call in calls if call.error]
    assert len(refused) > len(calls) / 2
    assert {call.error.kind for call in refused} == {"overloaded"}
    assert all(1 <= call.error.retry_after_s <= 60 for call in refused)
    assert sum(call.last_s == call.sent_s for call in refused) > 0.75 * len(refused)
    assert max(call.last_s - call.sent_s for call in refused) < 8
    assert share_attained(served(calls)) >= 0.95
    assert len(served(calls)) > 150

    calm = one.ask_steadily(10, 1, 2000, 400)
    one.wait(10)
    assert share_attained(calm) == 1


def test_an_idle_cluster_serves_whatever_the_targets(cluster):
    one = cluster(slo={"ttft_ms": 1, "tpot_ms": 0.1})
    for prompt_tokens in (1, 250_000):
        call = one.ask(prompt_tokens, 50)
        one.wait(30)
        assert call.tokens == 50


@pytest.mark.parametrize("lengths", [(2000, 400), (20_000, 2)], ids=["decode is full", "prefill is full"])
def test_a_flooding_tenant_leaves_a_modest_one_its_share(cluster, lengths):
    one, modest = cluster(), []
    for round_ in range(60):
        one.ask_steadily(2, 10, lengths[0], lengths[1] * (2 + round_ % 3) // 3, tenant="flood")
        modest.append(one.ask(*lengths, tenant="modest"))
    one.wait(20)
    assert len(served(modest)) >= 0.9 * len(modest)


def tight_among_loose(one, loose_per_s):
    """The last requests of a tenant with the default targets, which joins one that has looser ones."""
    tight, loose = [], {"tenant": "loose", "targets": Targets(5, 0.05)}
    one.ask_steadily(10, loose_per_s, 2000, 400, **loose)
    for _ in range(25):
        one.ask_steadily(1, loose_per_s, 2000, 400, **loose)
        tight.append(one.ask(2000, 200, tenant="tight"))
    one.wait(10)
    return tight[-15:]


def test_a_loose_class_on_every_worker_does_not_lock_a_tight_one_out(cluster):
    tight = tight_among_loose(cluster(decode=2), 20)
    assert served(tight) == tight


def test_a_worker_that_was_held_back_for_a_tight_class_is_let_go(cluster):
    one = cluster(decode=2)

    def imbalance_of_loose_streams():
        one.ask_steadily(8, 10, 2000, 800, targets=Targets(5, 0.05))
        first, second = (worker.load.streams for worker in one.fleet.ready("decode"))
        return abs(first - second)

    imbalance_of_loose_streams()
    one.ask(2000, 200)
    one.wait(30)
    assert imbalance_of_loose_streams() > 20
    one.wait(40)
    assert imbalance_of_loose_streams() < 5


def test_the_ease_of_a_loose_class_does_not_make_a_tight_one_miss(cluster):
    assert share_attained(tight_among_loose(cluster(decode=2), 10)) >= 0.9


def test_batch_requests_fill_an_idle_cluster_and_give_way(cluster):
    one = cluster()
    batch = [one.ask(2000, 1500, targets=Targets(batch=True)) for _ in range(200)]
    one.wait(15)
    assert sum(call.tokens > 0 for call in batch) > 100  # about 14 streams fit the interactive target
    interactive = one.ask_steadily(10, 2, 2000, 200)
    one.wait(200)
    assert share_attained(interactive) == 1
    assert len(served(batch)) == 200


@pytest.mark.parametrize("targets", [Targets(batch=True), Targets(tpot_s=0.01)], ids=["batch", "TPOT alone"])
def test_requests_with_no_deadline_leave_the_router_in_the_order_that_they_came(cluster, targets):
    one = cluster(prefill=0, decode={"workers": 1, "max_sequences": 2})
    calls = one.ask_steadily(0.2, 100, 500, 100, targets=targets)
    one.wait(20)
    starts_s = [call.first_s for call in calls]
    assert starts_s == sorted(starts_s)


def test_streams_move_off_a_worker_that_would_miss_its_target(cluster):
    one = cluster(prefill=0, decode=2)
    calls = one.ask_steadily(3, 4, 1000, 6000)
    slowed = one.workers["decode-0"]
    slowed._truth = slowed._truth.scaled(1.5)  # its six streams would get 11.5 ms
    one.wait(40)
    assert 0 < one.fleet.workers["decode-0"].load.streams <= 3  # which get 9.8 ms
    one.wait(40)
    assert sum(len(call.workers) == 2 for call in calls) >= 3
    assert {call.tokens for call in calls} == {6000}


def test_an_agents_history_outlives_newer_prompts_that_came_only_once(cluster):
    one = cluster(prefill=0, decode={"kv_cache_gib": 8, "host_cache_gib": 0}, slo={})  # about 110,000 tokens
    for length in (40_000, 40_500):
        one.ask(length, 2, conversation=5)
        one.wait(3)
    one.ask_steadily(30, 0.3, 30_000, 2)
    back = one.ask(41_000, 2, conversation=5)
    one.wait(3)
    assert back.progress.cached_tokens == 40_448


def test_the_split_follows_the_load_and_loses_no_stream(cluster):
    pool = {"workers": 2, "min_workers": 1, "max_workers": 3}
    slo = {"ttft_ms": 5000, "tpot_ms": 10}
    one = cluster(prefill=pool, decode=pool, slo=slo, autoscale={"roles_only": True})
    one.start_balancing()
    calls = one.ask_steadily(100, 3, 500, 1000)
    assert len(one.fleet.ready("prefill")) == 1
    calls += one.ask_steadily(200, 4, 20_000, 50)
    assert len(one.fleet.ready("prefill")) == 3
    one.wait(30)
    assert all(call.tokens in (50, 1000) for call in calls if call.progress)
    assert {call.error.kind for call in calls if call.error} <= {"overloaded"}


def test_a_request_does_not_wait_for_a_batch_prompt_that_shares_its_prefix(cluster):
    one, batch = cluster(prefill=0), Targets(batch=True)
    for _ in range(10):
        one.ask(50_000, 1, targets=batch)
    one.ask(3000, 1, conversation=5, targets=batch)
    one.wait(0.5)
    call = one.ask(3100, 2, conversation=5)
    one.wait(40)
    assert call.ttft_s < 1


def test_batch_requests_give_up_their_slots(cluster):
    one = cluster(prefill=0, decode={"max_sequences": 32}, slo={"ttft_ms": 2000})
    for _ in range(16):
        one.ask(100, 5000, targets=Targets(batch=True))
    one.wait(2)
    calls = [one.ask(100, 2000) for _ in range(30)]
    one.wait(3)
    assert max(call.ttft_s for call in calls) < 2


def test_a_waiting_request_with_a_tight_tpot_holds_up_no_other(cluster):
    one = cluster(slo={"ttft_ms": 2000, "tpot_ms": 30})
    for _ in range(12):
        one.ask(500, 8000, tenant="busy")
    one.wait(1)
    one.ask(500, 100, tenant="strict", targets=Targets(tpot_s=0.008))
    calls = one.ask_steadily(10, 2, 500, 100, tenant="busy")
    one.wait(5)
    assert len(served(calls)) == 20


def test_an_idle_cluster_serves_every_choice_of_one_request(cluster):
    one = cluster()
    calls = [one.ask(8000, 50, follows=choice > 0) for choice in range(32)]
    one.wait(60)
    assert len(served(calls)) == 32


def test_with_only_a_ttft_target_the_admitted_meet_it_in_an_overload(cluster):
    one = cluster(prefill=0, slo={"ttft_ms": 2000})
    calls = one.ask_steadily(60, 10, 8000, 100)
    one.wait(30)
    assert sum(call.ttft_s <= 2 for call in served(calls)) >= 0.95 * len(served(calls)) > 150


def test_tenants_share_fairly_with_no_targets(cluster):
    one = cluster(decode={"max_sequences": 8}, slo={})
    for _ in range(100):
        one.ask(500, 300, tenant="flood")
    call = one.ask(500, 300, tenant="modest")
    one.wait(10)
    assert call.ttft_s < 4


def test_long_prompts_wait_their_turn_and_make_nobody_else_late(cluster):
    one = cluster(decode=2)
    longs = [one.ask(100_000, 300) for _ in range(5)]  # 3.3 s each
    others = one.ask_steadily(40, 1.5, 10_000, 300)
    one.wait(20)
    assert len(served(longs)) == 5
    assert max(call.ttft_s for call in longs) < 30
    assert share_attained(others) == 1


def test_overdue_prompts_take_turns_and_hold_up_no_short_one(cluster):
    one = cluster(remote_prefill="always")
    longs = [one.ask(150_000, 1) for _ in range(2)]  # 5.6 s each
    shorts = one.ask_steadily(60, 3.5, 8000, 1)  # three quarters of the prefill worker's time
    assert served(longs) == longs
    one.wait(5)
    assert served(shorts) == shorts
    assert max(call.ttft_s for call in shorts) < 1.2


@pytest.mark.parametrize(
    ("role", "keys"), [(PrefillRole, {"remote_prefill": "always"}), (DecodeRole, {"prefill": 0})]
)
def test_an_overdue_prompt_gets_no_two_steps_in_a_row_while_others_wait(cluster, monkeypatch, role, keys):
    fill, turns = role.fill, []

    def watched(self, draft, runnable):
        fill(self, draft, runnable)
        others_wait = any(prompt.overdue_s is None for prompt in runnable)
        turns.append(others_wait and all(prompt.length == 250_000 for prompt, _ in draft.grants))

    monkeypatch.setattr(role, "fill", watched)
    one = cluster(**keys)
    one.ask(250_000, 1)
    one.ask_steadily(100, 4.2, 8000, 1)
    assert sum(turns) > 2
    assert (True, True) not in pairwise(turns)


def test_an_overdue_prompt_is_served_though_short_ones_would_fill_the_worker(cluster):
    one = cluster(remote_prefill="always")
    one.ask_steadily(1, 8, 8000, 1)
    long = one.ask(100_000, 1)
    one.ask_steadily(45, 8, 8000, 1)
    assert served([long])


def test_prompts_that_are_late_anyway_leave_a_busy_workers_slack_alone(cluster):
    one = cluster()
    for _ in range(7):
        one.ask(1000, 6000)
    one.wait(1)
    calls = [one.ask(20_000, 2, follows=True) for _ in range(8)]  # which are never refused
    one.wait(20)
    assert {call.progress.prefill_worker for call in calls} == {"prefill-0"}


def test_idle_decode_workers_share_a_burst_of_long_prompts(cluster):
    one = cluster(decode=3)
    longs = [one.ask(100_000, 2) for _ in range(8)]
    one.wait(40)
    assert len({call.progress.prefill_worker for call in served(longs)}) == 4


def test_more_long_prompts_than_can_be_served_are_refused_at_once(cluster):
    one = cluster()
    longs = [one.ask(100_000, 2) for _ in range(30)]
    one.wait(120)
    refused = [call for call in longs if call.error]
    assert 5 <= len(served(longs)) == 30 - len(refused) < 15
    assert all(call.last_s == call.sent_s for call in refused)


def test_a_hand_off_stays_within_its_ici_group(cluster):
    one = cluster(prefill=2, decode=2, kv_transfer="ici")
    calls = one.ask_steadily(20, 3, 8000, 300)
    one.wait(10)
    pairs = {(call.progress.prefill_worker, call.progress.decode_worker) for call in calls}
    assert pairs == {("prefill-0", "decode-0"), ("prefill-1", "decode-1")}


def test_a_history_that_has_moved_on_is_evicted_before_an_older_one_that_has_not(cluster):
    small = {"workers": 2, "kv_cache_gib": 8, "host_cache_gib": 0}  # about 110,000 tokens each
    one = cluster(prefill=0, decode=small, slo={})

    def ask_of(name, length, conversation):
        for worker in one.fleet.workers.values():
            worker.state = "ready" if worker.id == name else "draining"
        call = one.ask(length, 2, conversation=conversation)
        one.wait(5)
        return call.progress.cached_tokens

    ask_of("decode-0", 40_000, 5)
    ask_of("decode-0", 40_000, 6)
    assert ask_of("decode-1", 40_100, 6) == 39_936
    ask_of("decode-0", 60_000, 7)
    assert ask_of("decode-0", 40_100, 5) == 39_936


def test_a_long_prompt_is_served_by_a_colocated_worker_that_is_never_idle(cluster):
    one = cluster(prefill=0)
    one.ask_steadily(10, 2.5, 300, 400)
    long = one.ask(100_000, 2)
    one.ask_steadily(60, 2.5, 300, 400)
    assert served([long])
