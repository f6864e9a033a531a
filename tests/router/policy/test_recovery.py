"""Lost and draining workers, under seeded orders of events and under the simulator's clock."""

import math

import pytest

from router.generation import JobError
from router.policy import recovery
from tests.support.checksum_runner import continuation
from tests.support.paper import PaperCluster
from tests.support.toy_cluster import computed, prompt_of

DEADLY = 150


def run_with_crashes(cluster, crashes):
    """Replaces each worker that has a sequence for which `crashes` is true. Gives how many."""

    def victims():
        return [one for one in cluster.workers.values() if any(map(crashes, one.scheduler.runnable()))]

    count = 0
    cluster.run(until=victims)
    while victims():
        victim, count = victims()[0], count + 1
        cluster.kill(victim.name)
        cluster.add(victim.view.role)
        cluster.settle()
        cluster.run(until=victims)
    return count


@pytest.mark.parametrize("after_tokens", [0, 30])
@pytest.mark.parametrize("pools", [{"prefill": 0}, {"prefill": 1}, {"prefill": 0, "decode": 2}])
def test_a_request_that_crashes_workers_fails_alone_and_its_retry_is_refused(toy, pools, after_tokens):
    cluster = toy(pages=256, **pools)
    neighbours = {cluster.submit(prompt_of(9, first), 90): prompt_of(9, first) for first in range(2)}
    deadly = cluster.submit([DEADLY] * 9, 90)
    neighbours |= {cluster.submit(prompt_of(9, first), 90): prompt_of(9, first) for first in range(2, 5)}
    crashes = run_with_crashes(cluster, lambda one: one.tokens[0] == DEADLY and one.length > 9 + after_tokens)
    assert f"{crashes} workers died" in str(cluster.news[deadly][-1])
    assert crashes <= 4  # tokens that it was never credited with may pass for progress once
    assert all(cluster.tokens(key) == continuation(prompt, 90) for key, prompt in neighbours.items())

    assert "refused for now" in str(cluster.complete([DEADLY] * 9, 1)[1])
    cluster.now += 601
    assert cluster.complete([DEADLY] * 9, 1)[0] == continuation([DEADLY] * 9, 1)


@pytest.mark.parametrize(("losses", "survives"), [(7, True), (8, False)])
def test_a_stream_that_gets_further_each_time_outlives_more_workers(toy, losses, survives):
    cluster = toy(prefill=0, pages=256)
    key = cluster.submit(prompt_of(5), 1000)
    for number in range(losses):
        goal = len(cluster.tokens(key)) + 10
        cluster.run(until=lambda goal=goal: len(cluster.tokens(key)) >= goal)
        cluster.add("decode")
        cluster.kill(f"decode-{number}")
    cluster.run(until=lambda: len(cluster.tokens(key)) > 100)
    assert isinstance(cluster.news[key][-1], JobError) != survives
    assert cluster.tokens(key) == continuation(prompt_of(5), len(cluster.tokens(key)))
    assert cluster.journeys[key].recoveries == losses
    cluster.dispatcher.cancel(key)
    cluster.settle()


@pytest.mark.parametrize(("outage_s", "served"), [(119, True), (121, False)])
def test_with_no_worker_left_accepted_requests_wait_for_a_while(toy, outage_s, served):
    cluster = toy(prefill=0, max_sequences=1)
    keys = [cluster.submit(prompt_of(5, first), 60, tenant="a") for first in range(2)]
    cluster.run(until=lambda: cluster.tokens(keys[0]))
    assert cluster.dispatcher.waiting == 1
    cluster.kill("decode-0")
    assert cluster.complete([1], 1)[1].kind == "unavailable"
    cluster.now += outage_s
    cluster.settle()
    cluster.add("decode")
    cluster.settle()
    cluster.run()
    for first, key in enumerate(keys):
        if served:
            assert cluster.tokens(key) == continuation(prompt_of(5, first), 60)
        else:
            assert "No worker is left" in str(cluster.news[key][-1])


def test_a_drained_workers_stream_moves_with_its_kv(toy):
    cluster, prompt = toy(prefill=0), prompt_of(10)
    key = cluster.submit(prompt, 200)
    cluster.run(until=lambda: cluster.tokens(key))
    cluster.add("decode")
    cluster.drain("decode-0")
    cluster.run()
    assert cluster.tokens(key) == continuation(prompt, 200)
    assert cluster.news[key][-1].decode_worker == "decode-1"
    assert sum(computed(cluster).values()) == 10 + 199
    assert (cluster.journeys[key].moves, cluster.journeys[key].recoveries) == (1, 0)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_prompt_leaves_a_drained_worker_and_none_of_it_is_computed_twice(toy, role):
    cluster, prompt = toy(pages=256), prompt_of(800)
    key = cluster.submit(prompt, 5)
    cluster.run(until=lambda: computed(cluster)["prefill-0"] > 100)
    cluster.add(role)
    cluster.drain(f"{role}-0")
    cluster.run()
    assert cluster.tokens(key) == continuation(prompt, 5)
    assert computed(cluster)[f"{role}-0"] < (800 if role == "prefill" else 1)
    assert sum(computed(cluster).values()) <= 800 + 4 + 4  # but for a part-full page
    assert cluster.news[key][-1].cached_tokens == 0


def test_the_last_decode_worker_finishes_its_streams_though_it_drains(toy):
    cluster = toy()
    key = cluster.submit(prompt_of(30), 50)
    cluster.drain("decode-0")
    cluster.run()
    assert cluster.tokens(key) == continuation(prompt_of(30), 50)
    assert computed(cluster) == {"prefill-0": 30, "decode-0": 49}


def test_a_new_worker_gets_its_share_of_a_burst_and_no_more(tmp_path):
    one = PaperCluster(tmp_path, prefill=0, decode=3)
    one.kill("decode-2")
    one.ask_steadily(6, 2, 2000, 5000)
    new = one.fleet.add("decode-2", one.workers["decode-2"].hello)
    for _ in range(48):
        one.ask(2000, 100)
    assert 14 <= new.sequences <= 24  # of 60, on three workers


def test_a_journey_has_each_stage_and_each_tier(toy):
    cluster, prompt = toy(pages=16, host_pages=64), prompt_of(40)
    reply, _ = cluster.complete(prompt, 13)
    cluster.complete(prompt + reply + [7], 2)
    for first in (1, 2):
        cluster.complete(prompt_of(60, first), 1)
    cluster.complete([*prompt, 7], 1)
    cold, follow_up, *_, spilt = cluster.journeys.values()
    assert cold.queued_s == 0 < min(cold.prefill_s, cold.hand_off_s)
    assert follow_up.cached_tokens == {"device": 40, "host": 0, "peer": 12}
    assert spilt.cached_tokens == {"device": 0, "host": 40, "peer": 0}


def attainment_after_a_loss(folder):
    """Of short requests, for 40 s after one of three workers dies with a third of 24 long streams."""
    one = PaperCluster(folder, slo={"ttft_ms": 2000, "tpot_ms": 20}, prefill=0, decode=3)
    streams = one.ask_steadily(96, 0.25, 40_000, 30_000)
    one.wait(5)
    one.kill("decode-0")
    others = one.ask_steadily(40, 3, 2000, 200)
    one.wait(5)
    assert all(len(stream.workers - {"decode-0"}) and not stream.error for stream in streams)
    return sum(not call.error and call.ttft_s <= 2 and call.tpot_s <= 0.02 for call in others) / len(others)


def test_recomputing_many_long_streams_leaves_others_their_targets(tmp_path, monkeypatch):
    paced = attainment_after_a_loss(tmp_path)
    monkeypatch.setattr(recovery, "_BACKLOG_S", math.inf)
    assert attainment_after_a_loss(tmp_path) < paced >= 0.95
