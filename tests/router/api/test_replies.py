"""What a good request gets back, as the official client sees it."""

import pytest

from tests.support.scripted_api import EOS, HELLO, MODEL, says, step, wait_until
from tests.support.text import encode

TEXT = "Tokyo 東京 to Hakone 🏃‍♀️, then back"


def test_a_whole_chat_reply(api):
    api.backend.play([step(encode("Hi"), cached_tokens=16), step([*encode(" there"), EOS], "stop", 16)])
    reply = api.chat()
    (choice,) = reply.choices
    assert (reply.object, reply.model) == ("chat.completion", MODEL)
    assert (choice.message.role, choice.message.content) == ("assistant", "Hi there")
    assert choice.finish_reason == "stop"
    prompt_tokens = len(api.backend.jobs[0].prompt)
    assert reply.usage.to_dict() == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 3,
        "total_tokens": prompt_tokens + 3,
        "prompt_tokens_details": {"cached_tokens": 16},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }


@pytest.mark.parametrize("batch", [1, 3, 100])
def test_streamed_and_whole_replies_agree(api, batch):
    api.backend.play(says(TEXT, batch=batch, finish="length"))
    chunks = list(api.chat(stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert len({chunk.id for chunk in chunks}) == 1
    assert "".join(chunk.choices[0].text for chunk in api.complete(stream=True)) == TEXT
    assert api.chat().choices[0].message.content == api.complete().choices[0].text == TEXT


def test_usage_comes_in_a_last_chunk_without_choices(api):
    *chunks, last = api.complete(stream=True, stream_options={"include_usage": True})
    assert all(chunk.usage is None and chunk.choices for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], 3)


def test_the_clients_stream_helper_rebuilds_every_choice(api):
    api.backend.play(says("one two three"), says("four"))
    with api.openai.chat.completions.stream(model=MODEL, messages=HELLO, n=2) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["one two three", "four"]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_name_their_workers(api, stream):
    response = api.post_chat(stream=stream)
    assert response.headers["x-ekiden-prefill-worker"] == "prefill-0"
    assert response.headers["x-ekiden-decode-worker"] == "decode-0"
    assert response.text.endswith("data: [DONE]\n\n") == stream


@pytest.mark.parametrize("batch", [1, 2, 3, 100])
def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(api, batch):
    api.backend.play(says("one two three four five", batch=batch, finish="length"))
    reply = api.complete(stop=["five", "wo thr"])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("one t", "stop")
    assert reply.usage.completion_tokens == 3
    assert "".join(chunk.choices[0].text for chunk in api.complete(stop="wo thr", stream=True)) == "one t"


def test_no_stop_string_counts_before_min_tokens(api):
    api.backend.play(says("one. two. three."))
    assert api.complete(stop=".", extra_body={"min_tokens": 2}).choices[0].text == "one. two"


def test_what_was_held_back_is_released_at_the_end(api):
    api.backend.play([step(encode("one tw") + encode("🏃")[:1], "length")])
    assert api.complete(stop="tw\ufffdo").choices[0].text == "one tw\ufffd"


def test_the_stop_token_is_counted_but_not_shown(api):
    api.backend.play([step(encode(" ordinary"), "stop")])
    reply = api.chat()
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("", 1)


def test_choices_are_ordered_by_prompt_and_each_prompt_counts_once(api):
    api.backend.play(
        says("a a a a"), [step(encode("b"), "length", 2)], *[[step(encode(x), "length", 1)] for x in "cd"]
    )
    reply = api.complete([[5, 6, 7], [8, 9]], n=2)
    assert [list(job.prompt) for job in api.backend.jobs] == [[5, 6, 7], [5, 6, 7], [8, 9], [8, 9]]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["a a a a", *"bcd"]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 8)
    assert reply.usage.prompt_tokens_details.cached_tokens == 1


def test_metrics_count_requests_tokens_and_latencies(api):
    names = ["prompt_tokens_total", "completion_tokens_total"]
    names += ["ttft_seconds_count", "tpot_seconds_count"]

    def read():
        requests = api.metric("ekiden_requests_total", api="completions", outcome="ok")
        return [
            requests,
            api.metric("ekiden_cached_tokens_total", tier="host"),
            *(api.metric(f"ekiden_{name}") for name in names),
        ]

    before = read()
    api.backend.play([step([9], None, 2), step([9, 9], "length", 2)])
    api.complete([5, 6, 7, 8])
    wait_until(lambda: api.metric("ekiden_requests_in_flight") == 0)
    assert [after - was for after, was in zip(read(), before, strict=True)] == [1, 2, 4, 3, 1, 1]
    assert "ekiden_ttft_seconds_bucket" in api.http.get("/metrics").text
