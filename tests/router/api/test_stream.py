"""Signs of life on silent streams."""

import anthropic
import openai
import pytest

from router.api import stream
from router.generation import JobError
from tests.support.scripted_api import ADMIT, ASKS, HELLO, MODEL, Gate, says

SIGNS = {path: "event: ping" if path == "/v1/messages" else ": keep-alive" for path in ASKS}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stream, "KEEP_ALIVE_S", 0.002)


@pytest.mark.parametrize("path", ASKS)
def test_an_admitted_request_gets_signs_of_life_but_no_chunk_before_its_first_token(api, path):
    prefill, pause = Gate(), Gate()
    first, *rest = says("Hi there")
    api.backend.play([ADMIT, prefill, first, pause, *rest])
    with api.http.stream("POST", path, json=ASKS[path] | {"stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines) == SIGNS[path]
        prefill.open()
        assert any('"Hi"' in line for line in lines)
        assert SIGNS[path] in lines
        pause.open()
        assert any('" there"' in line for line in lines)


@pytest.mark.parametrize("path", ASKS)
def test_a_request_that_waits_for_admission_can_still_be_refused_by_status(api, path):
    api.backend.play([Gate(after_s=0.05), JobError("overloaded", "Busy.")])
    assert api.post(path, stream=True).status_code == 429


def test_the_clients_skip_them_and_raise_at_a_failure_that_follows(api):
    def chat():
        with api.openai.chat.completions.stream(model=MODEL, messages=HELLO) as events:
            return events.get_final_completion().choices[0].message.content

    def responses():
        with api.openai.responses.stream(model=MODEL, input=HELLO) as events:
            return events.get_final_response().output_text

    def messages():
        with api.anthropic.messages.stream(model=MODEL, messages=HELLO, max_tokens=9) as events:
            return events.get_final_text()

    silence, (first, *rest) = Gate(after_s=0.03), says("Hi there")
    for ask in (chat, responses, messages):
        api.backend.play(
            [ADMIT, silence, first, silence, *rest], [ADMIT, silence, JobError("failed", "It died.")]
        )
        assert ask() == "Hi there"
        with pytest.raises((openai.APIError, anthropic.APIError), match="It died"):
            ask()
