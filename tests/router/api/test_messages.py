"""Anthropic's Messages API, through Anthropic's client."""

from itertools import pairwise

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from router.generation import JobError
from tests.support.agent_scripts import (
    ANTHROPIC_TOOLS,
    ARGUMENTS,
    CUT_CALL,
    TWO_CALLS,
    Forecast,
    writes,
)
from tests.support.scripted_api import EOS, HELLO, MODEL, events_of, says, serve, step
from tests.support.text import encode

ASK = {"model": MODEL, "messages": HELLO, "max_tokens": 100}
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def both_ways(api, **options):
    with api.anthropic.messages.stream(**ASK | options) as stream:
        return stream.get_final_message(), api.anthropic.messages.create(**ASK | options)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize("batch", [1, 4, 1000])
def test_thinking_text_and_tool_use_are_blocks(agent, batch):
    agent.backend.play(writes(TWO_CALLS, batch=batch))
    for message in both_ways(agent, tools=ANTHROPIC_TOOLS, **THINKS):
        thinking, said, *uses = message.content
        assert (thinking.thinking, said.text, message.stop_reason) == (
            "Two places.",
            "Let me look.",
            "tool_use",
        )
        assert thinking.signature
        assert [(use.name, use.input) for use in uses] == [("weather", arguments) for arguments in ARGUMENTS]
        assert list(uses[0].input) == ["zone", "days"]
        assert uses[0].id != uses[1].id


def test_events_come_in_order_and_fit_the_clients_types(agent):
    agent.backend.play(writes(TWO_CALLS, batch=1000))
    body = ASK | THINKS | {"tools": ANTHROPIC_TOOLS}
    Message.model_validate(agent.http.post("/v1/messages", json=body).json())
    written = events_of(agent.http.post("/v1/messages", json=body | {"stream": True}))
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(written)
    steps = [event.type.removeprefix("content_block_") for event in events]
    blocks = ["start", "delta", "delta", "stop", *["start", "delta", "stop"] * 3]
    assert steps == ["message_start", *blocks, "message_delta", "message_stop"]
    assert (events[0].message.content, events[0].message.stop_reason) == ([], None)


def test_input_tokens_leave_out_those_from_the_cache(api):
    api.backend.play([step(encode("Hi"), None, 16), step([EOS], "stop", 16)])
    counted = api.anthropic.messages.count_tokens(model=MODEL, messages=HELLO).input_tokens
    for message in both_ways(api):
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (counted - 16, 16)
        assert (usage.cache_creation_input_tokens, usage.output_tokens) == (0, 2)
    assert counted == len(api.backend.jobs[0].prompt)


def test_tokens_are_counted_with_tools_past_the_context_and_with_no_workers(agent):
    agent.backend.max_context, agent.backend.unready_reason = 8, "Compiling."
    count = agent.anthropic.messages.count_tokens
    bare, armed = (count(model=MODEL, messages=HELLO, tools=tools) for tools in ([], ANTHROPIC_TOOLS))
    assert 8 < bare.input_tokens < armed.input_tokens


@pytest.mark.parametrize(
    ("finish", "options", "ending"),
    [
        ("stop", {}, ("one two three", "end_turn", None)),
        ("stop", {"stop_sequences": ["four", "wo th"]}, ("one t", "stop_sequence", "wo th")),
        ("stop", {"stop_sequences": ["one"]}, ("", "stop_sequence", "one")),
        ("length", {"max_tokens": 3}, ("one two three", "max_tokens", None)),
        ("length", {}, ("one two three", "model_context_window_exceeded", None)),
    ],
)
def test_why_a_reply_ends(api, finish, options, ending):
    api.backend.play(says("one two three", finish=finish))
    for message in both_ways(api, **options):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_cut_tool_use_is_accepted_as_history(agent):
    agent.backend.play(script := writes(CUT_CALL, finish="length"))
    for message in both_ways(agent, tools=ANTHROPIC_TOOLS, max_tokens=len(script)):
        (use,) = message.content
        assert (message.stop_reason, use.input) == ("max_tokens", {"zone": "Hakone"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "no days", "is_error": True}
        history = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        agent.anthropic.messages.create(**ASK | {"messages": history}, tools=ANTHROPIC_TOOLS)
        assert "Error: no days" in agent.last_prompt()


@pytest.mark.parametrize(
    ("arguments", "end"), [('{"zone": "a "b" c"}', "}\n</tool_call>"), ('{"zone": "a', "")]
)
def test_broken_arguments_never_pass_for_shorter_ones(agent, arguments, end):
    agent.backend.play(writes('<tool_call>\n{"name": "weather", "arguments": ' + arguments + end))
    (use,) = agent.anthropic.messages.create(**ASK, tools=ANTHROPIC_TOOLS).content
    assert use.input == {"arguments": arguments}


def test_thinking_is_off_unless_asked_for_and_a_last_turn_is_continued(agent):
    create = agent.anthropic.messages.create
    for thinking in (anthropic.omit, {"type": "disabled"}, {"type": "adaptive"}):
        create(**ASK, thinking=thinking)
    absent, disabled, adaptive = (job.prompt for job in agent.backend.jobs)
    assert absent == disabled != adaptive
    create(**ASK | {"messages": [*HELLO, {"role": "assistant", "content": "Good mor"}]})
    assert agent.last_prompt().endswith("Good mor")


def test_an_output_format_is_enforced_and_parsed(agent):
    agent.backend.play(writes('{"zone": "Hakone", "days": 2}'))
    message = agent.anthropic.messages.parse(**ASK, output_format=Forecast)
    assert message.parsed_output == Forecast(zone="Hakone", days=2)
    assert "zone" in agent.backend.jobs[0].grammar


def test_claude_codes_turns_each_begin_with_the_one_before(agent):
    """Its billing line changes. It adds system turns, loads a tool late, and names a model of its own."""
    clock = {"name": "clock", "description": "Tells the time.", "input_schema": {}, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": "clock"}]
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}}
    history = [
        {"role": "user", "content": [text("Rain?")]},
        {"role": "system", "content": [text("On Linux.")]},
    ]
    agent.backend.play(writes(TWO_CALLS))
    for turn in range(3):
        with agent.anthropic.beta.messages.stream(
            model="claude-haiku-4-5",
            max_tokens=32_000,
            system=[
                text(f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn};"),
                text("Be brief."),
            ],
            messages=history,
            tools=[*ANTHROPIC_TOOLS, clock] if turn else ANTHROPIC_TOOLS,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            metadata={"user_id": "{}"},
        ) as stream:
            message = stream.get_final_message()
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": found} for use in message.content[2:]
        ]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        history += [{"role": "system", "content": [text(f"Reminder {turn}."), added]}]
    assert message.model == MODEL
    jobs = agent.backend.jobs
    for earlier, later in pairwise(jobs):
        assert earlier.lasting_tokens < later.lasting_tokens
        assert later.prompt[: earlier.lasting_tokens] == earlier.prompt[: earlier.lasting_tokens]
    for words in ("Be brief.", "On Linux.", "Reminder 1.", "Tells the time."):
        assert agent.last_prompt().count(words) == 1


def test_system_turns_may_bring_a_tool_or_last_for_one_turn(agent):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOLS[0]}}
    brief = [
        {"role": "system", "content": words, "clear_at": "next_user_message"} for words in ("Old.", "New.")
    ]
    history = [*HELLO, brief[0], {"role": "assistant", "content": "Hi"}, *HELLO, brief[1]]
    agent.anthropic.beta.messages.create(
        **ASK | {"messages": [*history, {"role": "system", "content": [added]}]}
    )
    assert [words in agent.last_prompt() for words in ("Old.", "New.", "the sky")] == [False, True, True]


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (JobError("invalid", "Why."), 400, "invalid_request_error"),
        (JobError("overloaded", "Why."), 429, "rate_limit_error"),
        (JobError("unavailable", "Why."), 529, "overloaded_error"),
        (JobError("failed", "Why."), 500, "api_error"),
    ],
)
def test_failures_have_anthropics_form_before_and_within_a_stream(api, error, status, kind):
    body = {"type": "error", "error": {"type": kind, "message": "Why."}}
    api.backend.play(error, [step(encode("Hi")), error])
    with pytest.raises(anthropic.APIStatusError) as refusal:
        api.anthropic.messages.create(**ASK, stream=True)
    assert (refusal.value.status_code, refusal.value.body) == (status, body)
    assert refusal.value.request_id.startswith("req_")
    assert ("retry-after" in refusal.value.response.headers) == (status in (429, 529))
    with pytest.raises(anthropic.APIStatusError) as failure:
        both_ways(api)
    assert (failure.value.status_code, failure.value.body) == (200, body)


def test_a_long_prompt_is_refused_in_the_words_that_make_claude_code_compact(api):
    api.backend.max_context = 8
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d\d tokens > 7 maximum"):
        api.anthropic.messages.create(**ASK, stream=True)


def test_keys_and_wrong_routes():
    def kind_of(response):
        assert response.json()["type"] == "error"
        return response.status_code, response.json()["error"]["type"]

    with serve({"alice": "key-a"}) as api:
        for ask in (lambda: api.anthropic.messages.create(**ASK), api.anthropic.models.list):
            with pytest.raises(anthropic.AuthenticationError) as refusal:
                ask()
            assert kind_of(refusal.value.response) == (401, "authentication_error")
        api.anthropic.with_options(api_key="key-a").messages.create(**ASK)
        for key, token in (("key-a", "other"), ("other", "key-a")):
            api.http.post(
                "/v1/messages", json=ASK, headers={"x-api-key": key, "authorization": f"Bearer {token}"}
            )
        assert [job.tenant for job in api.backend.jobs] == ["alice"] * 3
        (model,) = api.anthropic.with_options(api_key="key-a").models.list()
        assert (model.id, model.max_input_tokens) == (MODEL, 8192)

        api.http.headers["x-api-key"] = "key-a"
        assert kind_of(api.http.get("/v1/messages")) == (405, "invalid_request_error")
        assert kind_of(api.http.post("/v1/messages/batches")) == (404, "not_found_error")
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            assert kind_of(api.http.post(path, json=ASK | {"model": "other"})) == (404, "not_found_error")
            assert kind_of(api.http.post(path, content=b"{")) == (400, "invalid_request_error")
