"""OpenAI's Responses API, through OpenAI's client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from router.generation import JobError
from tests.support.agent_scripts import (
    ARGUMENTS,
    CUT_CALL,
    RESPONSES_TOOLS,
    THOUGHT,
    TWO_CALLS,
    Forecast,
    call,
    writes,
)
from tests.support.scripted_api import EOS, HELLO, MODEL, events_of, step
from tests.support.text import encode

ASK = {"model": MODEL, "input": "Hello"}
EVENTS = TypeAdapter(list[ResponseStreamEvent])


def both_ways(api, **options):
    with api.openai.responses.stream(**ASK | options) as stream:
        *_, last = stream
    return last.response, api.openai.responses.create(**ASK | options)


def checked_events(api, **options):
    events = EVENTS.validate_python(
        events_of(api.http.post("/v1/responses", json=ASK | options | {"stream": True}))
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


@pytest.mark.parametrize("batch", [1, 4, 1000])
def test_reasoning_text_and_calls_are_items(agent, batch):
    agent.backend.play(writes(TWO_CALLS, batch=batch))
    for response in both_ways(agent, tools=RESPONSES_TOOLS):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Two places.", "Let me look.")
        assert [(one.name, json.loads(one.arguments)) for one in calls] == [("weather", x) for x in ARGUMENTS]
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10
        assert (response.tools[0].name, response.tool_choice) == ("weather", "auto")


def test_events_come_in_order_and_fit_the_clients_types(agent):
    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    agent.backend.play(writes(TWO_CALLS, batch=1000))
    Response.model_validate(agent.http.post("/v1/responses", json=ASK).json())
    events = checked_events(agent, tools=RESPONSES_TOOLS)
    calls = item("function_call_arguments.delta", "function_call_arguments.done") * 2
    expected = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *calls, "completed"]
    assert [event.type.removeprefix("response.") for event in events] == expected
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert all(
        output[event.output_index].id == event.item_id for event in events if hasattr(event, "item_id")
    )


def test_input_tokens_include_those_from_the_cache(api):
    api.backend.play([step(encode("Hi"), None, 16), step([EOS], "stop", 16)])
    for response in both_ways(api):
        usage, prompt_tokens = response.usage, len(api.backend.jobs[0].prompt)
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (prompt_tokens, 16)
        assert (usage.output_tokens, usage.total_tokens) == (2, prompt_tokens + 2)


def test_a_cut_call_is_incomplete_and_is_accepted_as_history(agent):
    agent.backend.play(writes(CUT_CALL, finish="length"))
    for response in both_ways(agent, tools=RESPONSES_TOOLS, max_output_tokens=30):
        (cut,) = response.output
        assert (response.status, cut.status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        result = {"type": "function_call_output", "call_id": cut.call_id, "output": "Bad JSON"}
        agent.openai.responses.create(input=[*HELLO, cut, result], tools=RESPONSES_TOOLS)
        assert "Hakone" in agent.last_prompt()
    assert agent.backend.jobs[0].max_tokens == 30
    assert checked_events(agent)[-1].type == "response.incomplete"


def test_a_failed_stream_says_so_and_makes_the_client_raise(api):
    api.backend.play([step(encode("Hi")), JobError("failed", "The worker died.")])
    *_, failed, error = checked_events(api)
    assert (failed.type, failed.response.status, error.type) == ("response.failed", "failed", "error")
    assert (failed.response.error.message, failed.response.output[0].status) == (error.message, "incomplete")
    with pytest.raises(openai.APIError, match="The worker died"):
        both_ways(api)


def test_a_text_format_is_enforced_and_parsed(agent):
    agent.backend.play(writes(THOUGHT + '{"zone": "Hakone", "days": 2}'))
    with agent.openai.responses.stream(**ASK, text_format=Forecast) as stream:
        response = stream.get_final_response()
    assert response.output_parsed == Forecast(zone="Hakone", days=2)
    assert (response.text.format.name, "zone" in agent.backend.jobs[0].grammar) == ("Forecast", True)


def test_codexs_namespaces_and_free_text_tools_go_round(agent):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    options = {
        "tools": [
            {"type": "namespace", "name": "sky", "description": "", "tools": RESPONSES_TOOLS},
            {"type": "custom", "name": "apply_patch", "format": grammar},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "01a2",
    }
    said = [("developer", "You are an agent."), ("developer", "The sandbox is on."), ("user", "Go.")]
    history = [
        {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": words}]}
        for role, words in said
    ]
    calls = [call(ARGUMENTS[1], "sky.weather"), call({"input": "*** Begin\n+a"}, "apply_patch")]
    agent.backend.play(writes(THOUGHT + "\n".join(calls)))
    events = checked_events(agent, input=history, **options)
    _, looked, patched = output = events[-1].response.output
    assert (looked.type, looked.namespace, looked.name) == ("function_call", "sky", "weather")
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "apply_patch", "*** Begin\n+a")
    assert [one.delta for one in events if one.type == "response.custom_tool_call_input.delta"] == [
        patched.input
    ]

    results = [{"type": f"{one.type}_output", "call_id": one.call_id, "output": "Done"} for one in output[1:]]
    agent.openai.responses.create(input=[*history, *output, *results], **options)
    for words in (*(words for _, words in said), "start: ", "Two places.", *calls):
        assert words in agent.last_prompt()
