import heapq
import json
from collections import Counter
from random import Random

import numpy as np
import pytest

from ekiden.core.errors import EkidenError
from ekidenctl.load.replay import ReplaySettings
from ekidenctl.load.script import Run, Shape, TimedRequest, Turn
from ekidenctl.load.tokens import Namespace
from ekidenctl.load.traces import Trace
from ekidenctl.load.workload import Workload, open_workload


@pytest.fixture(scope="module")
def agentic():
    workload = open_workload(name="agentic")
    return Workload("some", Trace(workload.trace.conversations[:200]), workload.ttft_s)


def settings(load=1, **fields):
    return ReplaySettings(**{"load": load, "until_s": 100, "vocab_size": 50_000} | fields)


def play(replay, until_s, service_s=1.0):
    """The arrivals at a server that takes the same time over each."""
    due = [(at_s, call.id, call) for at_s, call in replay.begin()]
    arrivals = []
    while due and due[0][0] < until_s:
        at_s, _, call = heapq.heappop(due)
        arrivals.append((at_s, call))
        for later_s, following in replay.after(call, at_s + service_s):
            heapq.heappush(due, (later_s, following.id, following))
    return arrivals


def growing(tokens, think_s=10, subagents=()):
    return Turn(Shape(tokens, 10, (Run(tokens, 0),)), think_s, subagents)


def of(*conversations):
    return Workload("test", Trace(list(conversations)), 2)


def shared_tokens(one, other):
    length = min(len(one), len(other))
    differences = np.flatnonzero(np.asarray(one[:length]) != np.asarray(other[:length]))
    return differences[0] if len(differences) else length


@pytest.mark.parametrize("scale", [1, 0.3, 1 / 64])
@pytest.mark.parametrize("seed", range(3))
def test_prompts_share_just_what_their_blocks_do(tmp_path, seed, scale):
    random, ids, paths = Random(seed), {}, [()]
    for _ in range(30):
        base = random.choice(paths)
        paths.append(
            base[: random.randint(0, len(base))] + tuple(random.choices("ab", k=random.randint(1, 5)))
        )
    blocks = [[ids.setdefault(path[: end + 1], len(ids)) for end in range(len(path))] for path in paths[1:]]
    rows = [
        {"timestamp": 1000 * at, "input_length": 512 * len(each), "output_length": 64, "hash_ids": each}
        for at, each in enumerate(blocks)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    replay = open_workload(tmp_path / "t.jsonl").replay(settings(until_s=30, scale=scale))
    calls = [call for _, call in replay.begin()]
    prompts = [call.prompt() for call in calls]
    for at, (call, prompt) in enumerate(zip(calls, prompts, strict=True)):
        assert len(prompt) == call.prompt_tokens == int(512 * len(blocks[at]) * scale)
        assert call.output_tokens == round(64 * scale)
        assert min(prompt) >= 300 and max(prompt) < 49_000
        shared = [shared_tokens(prompt, other) for other in prompts[:at]]
        assert shared == [int(512 * shared_tokens(blocks[at], other) * scale) for other in blocks[:at]]
        assert call.reusable_tokens == max(shared, default=0)


def test_ten_thousand_agents_on_one_conversation_share_nothing():
    replay = of((growing(8),)).replay(settings(10_000))
    assert len({call.prompt().tobytes() for _, call in replay.begin()}) == 10_000


def test_a_prompt_can_be_longer_than_the_ring_of_tokens():
    assert len(Namespace(320, 0).expand(Shape(1_200_000, 1), 0)) == 1_200_000


def test_agents_start_midway_with_their_history_warm():
    replay = of(tuple(growing(100 * number) for number in range(1, 21))).replay(settings(200))
    histories = {call.conversation: call for call in replay.warm_up()}
    assert {call.prompt_tokens for _, call in replay.begin()} == set(range(600, 1601, 100))
    for _, call in replay.begin():
        history = histories[call.conversation]
        assert history.output_tokens == 1 and call.retries
        assert (
            call.reusable_tokens == call.prompt_tokens - 100 == shared_tokens(call.prompt(), history.prompt())
        )


def test_first_arrivals_come_at_the_steady_rate():
    conversation = tuple(growing(100, think_s=290 if number % 10 == 5 else 5) for number in range(100))
    arrivals = play(of(conversation).replay(settings(1000)), 60, service_s=0.2)
    steady = 1000 * 10 / (0.9 * 5 + 0.1 * 290 + 0.2)
    per_10_s = Counter(int(at_s / 10) for at_s, _ in arrivals)
    assert all(0.7 * steady < per_10_s[each] < 1.3 * steady for each in range(6)), per_10_s


def test_pauses_subagents_long_requests_and_replacement():
    subagent = (growing(30, think_s=2), growing(40, think_s=3))
    turns = (growing(100, 0, (subagent,)), growing(256_001), growing(200, think_s=9999))
    replay = of(turns).replay(settings())
    arrivals = play(replay, 1000)
    start_s = next(at_s for at_s, call in arrivals if call.prompt_tokens == 100)
    seen = [(round(at_s - start_s), call.prompt_tokens, call.reusable_tokens) for at_s, call in arrivals[1:6]]
    assert seen == [(0, 100, 0), (3, 30, 30), (7, 40, 40), (301, 200, 100), (302, 100, 0)]
    assert replay.left_out == 1
    assert of(turns).replay(settings(max_context=209)).left_out == 2
    assert of(turns).replay(settings(max_context=210, scale=0.0005)).left_out == 1


def test_an_agent_plays_the_same_conversations_at_any_load_and_speed(agentic):
    def agent_3(service_s, load, **fields):
        arrivals = play(agentic.replay(settings(load, scale=0.001, **fields)), 30_000, service_s)
        calls = [call for _, call in arrivals if call.conversation.startswith("3.")][:300]
        assert len(calls) == 300 and len({call.conversation for call in calls}) > 1
        return [call.output_tokens for call in calls], [call.prompt() for call in calls]

    lengths, prompts = agent_3(1, load=4)
    assert agent_3(9, load=7) == (lengths, prompts)
    assert agent_3(1, load=4, seed=1)[0] != lengths
    again_lengths, again_prompts = agent_3(1, load=4, nonce=1)
    assert again_lengths == lengths and again_prompts[0] != prompts[0]


def test_a_timed_trace_keeps_its_times_and_repeats_with_new_tokens():
    shape = Shape(50, 5, (Run(40, 0),))
    workload = Workload("test", Trace(requests=[TimedRequest(at_s, shape) for at_s in (100, 101, 104)]), 5)
    arrivals = play(workload.replay(settings(2, until_s=4)), 99, service_s=50)
    assert [(at_s, call.reusable_tokens) for at_s, call in arrivals] == [
        (0, 0),
        (0.5, 40),
        (2, 40),
        (3, 0),
        (3.5, 40),
    ]
    first, *others = (call.prompt() for _, call in arrivals)
    assert [shared_tokens(first, other) for other in others] == [40, 40, 0, 0]
    assert not any(call.retries for _, call in arrivals)


def test_a_rate_that_would_fill_the_memory_is_refused():
    requests = [TimedRequest(at_s, Shape(50, 5)) for at_s in (0, 1)]
    with pytest.raises(EkidenError, match=r"multiple of the recorded rate. .* 1e\+08 requests"):
        Workload("test", Trace(requests=requests), 5).replay(settings(1e6, until_s=100))


def test_halves_keep_conversations_whole():
    requests = [TimedRequest(at_s, Shape(1, 1), each) for at_s, each in enumerate([8, 6, None, 6, 8, None])]
    timed = Workload("test", Trace(requests=requests), 5)
    assert [each.at_s for each in timed.half("even").trace.requests] == [0, 2, 4]
    assert [each.at_s for each in timed.half("odd").trace.requests] == [1, 3, 5]
    three = [(growing(tokens),) for tokens in (1, 2, 3)]
    assert of(*three).half("odd").trace.conversations == [three[1]]


def test_8k1k_is_a_closed_loop_that_shares_nothing():
    workload = open_workload(name="8k1k")
    replay = workload.replay(settings(8))
    calls = [call for _, call in play(replay, 100)]
    assert workload.ttft_s == 5 and not replay.warm_up() and 8 * 80 < len(calls) <= 8 * 100
    assert all(6554 <= call.prompt_tokens <= 8192 and 820 <= call.output_tokens <= 1024 for call in calls)
    assert len({call.prompt()[:4].tobytes() for call in calls}) == len(calls)
    assert not any(call.reusable_tokens for call in calls)


def test_agentic_has_the_statistics_of_recorded_agents():
    workload = open_workload(name="agentic")
    rows = []
    for conversation in workload.trace.conversations:
        cache = Namespace(50_000, 0)
        rows += [(turn.shape.prompt_tokens, cache.remember(turn.shape)) for turn in conversation]
    prompts, reusable = np.array(rows).T
    new = np.sort(prompts - reusable)
    assert workload.ttft_s == 2
    assert np.median(prompts) == pytest.approx(100_000, rel=0.1)
    assert np.median(new) == pytest.approx(700, rel=0.1)
    assert reusable.sum() / prompts.sum() == pytest.approx(0.96, abs=0.005)
    assert new[-len(new) // 25 :].sum() / new.sum() == pytest.approx(2 / 3, rel=0.1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"load": 2.5}, "whole number"), ({"load": 0}, "above 0"), ({"max_context": 99}, "--scale")],
)
def test_settings_that_cannot_work_are_refused(agentic, fields, message):
    with pytest.raises(EkidenError, match=message):
        agentic.replay(settings(**fields))
