"""Requests that end early: the cluster fails, or the client leaves."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from router.generation import JobError
from tests.support.scripted_api import HANG, HELLO, says, serve, step, wait_until
from tests.support.text import encode, smollm2_text

HI = step(encode("Hi"))


def send_chat(api, *, bytes_missing=0, **fields):
    body = json.dumps({"messages": HELLO, **fields})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body) + bytes_missing}"
    connection = socket.create_connection(api.address, timeout=20)
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def cancelled(api):
    return api.metric("ekiden_requests_total", api="chat", outcome="cancelled")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "status"), [("invalid", 400), ("overloaded", 429), ("unavailable", 503), ("failed", 500)]
)
def test_a_failure_before_the_first_token_sets_the_status(api, kind, status, stream):
    error = JobError(kind, "the cause")
    for script in (error, [error]):
        api.backend.play(script)
        response = api.post_chat(stream=stream)
        assert (response.status_code, response.json()["error"]["message"]) == (status, "the cause")
        assert ("retry-after" in response.headers) == (status in (429, 503))


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    ("error", "cause"), [(JobError("failed", "the worker died"), "the worker died"), (KeyError(), "KeyError")]
)
def test_a_later_failure_makes_the_client_raise(api, error, cause, n):
    api.backend.play([HI, error], [HANG])
    stream = api.chat(stream=True, n=n)
    assert next(stream).choices[0].delta.content == "Hi"
    with pytest.raises(openai.APIError, match=cause):
        next(stream)
    api.backend.play([HI, error], [HANG])
    with pytest.raises(openai.InternalServerError, match=cause):
        api.chat(n=n)


def test_a_refused_sample_stops_the_others(api):
    api.backend.play([HANG], JobError("overloaded", "full"))
    assert api.post_chat(n=2).status_code == 429
    assert [generation.closed for generation in api.backend.generations] == [True]


def test_a_sample_that_meets_a_stop_string_stops_while_the_others_run(api):
    api.backend.play([HI, HANG], [HANG])
    with api.chat(stream=True, n=2, stop="i") as stream:
        assert next(stream).choices[0].finish_reason == "stop"
        assert [generation.closed for generation in api.backend.generations] == [True, False]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[HANG], [HI, HANG]], ids=["before the first token", "after it"])
def test_a_client_that_leaves_stops_its_work(api, script, stream, n):
    before = cancelled(api)
    api.backend.play(script)
    with send_chat(api, stream=stream, n=n):
        wait_until(lambda: len(api.backend.generations) == n)
        api.http.get("/health")  # by now, the script has reached its wait
        assert not any(generation.closed for generation in api.backend.generations)
    wait_until(api.backend.all_closed)
    wait_until(lambda: cancelled(api) == before + 1)


def test_a_client_may_leave_halfway_through_its_body(api):
    before = cancelled(api)
    send_chat(api, bytes_missing=5).close()
    wait_until(lambda: cancelled(api) == before + 1)
    assert not api.backend.jobs


def test_nothing_is_sent_before_the_first_token(api):
    api.backend.play([HANG])
    with send_chat(api, stream=True) as connection:
        wait_until(lambda: api.backend.generations)
        api.http.get("/health")
        connection.setblocking(False)
        with pytest.raises(BlockingIOError):
            connection.recv(1)


def test_a_long_tokenisation_holds_up_no_other_request(api, monkeypatch):
    text = smollm2_text()
    text_prompt, begun, may_end = text.text_prompt, threading.Event(), threading.Event()

    def slow(*args):
        begun.set()
        may_end.wait(30)
        return text_prompt(*args)

    monkeypatch.setattr(text, "text_prompt", slow)
    api.backend.play(says("short"), says("long"))
    with ThreadPoolExecutor() as pool:
        long = pool.submit(api.complete, "word " * 2000)
        assert begun.wait(20)
        assert api.chat().choices[0].message.content == "short"
        may_end.set()
        assert long.result().choices[0].text == "long"


def test_what_outlasts_the_grace_period_ends_with_an_error():
    with serve({}, shutdown_grace_s=0) as api:
        api.backend.play([*says("Hi", finish=None), HANG])
        stream = api.chat(stream=True)
        asyncio.run_coroutine_threadsafe(api.service.wind_down(), api.loop).result()
        api.loop.call_soon_threadsafe(api.service.cut_off)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        wait_until(api.backend.all_closed)
