"""Tools, reasoning, schemas and log-probabilities in chat completions, through OpenAI's client."""

import json

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.agent_scripts import (
    ARGUMENTS,
    CHAT_TOOLS,
    CUT_CALL,
    THOUGHT,
    TWO_CALLS,
    Forecast,
    call,
    writes,
)
from tests.support.scripted_api import HANG, HELLO, MODEL, events_of, says, scored

NAMED = {"type": "function", "function": {"name": "weather"}}


def streamed(api, **options):
    with api.openai.chat.completions.stream(model=MODEL, messages=HELLO, **options) as stream:
        return stream.until_done().current_completion_snapshot


def both_ways(api, **options):
    return api.chat(**options), streamed(api, stream_options={"include_usage": True}, **options)


@pytest.mark.parametrize("batch", [1, 4, 1000])
def test_reasoning_content_and_parallel_calls_are_kept_apart(agent, batch):
    agent.backend.play(writes(TWO_CALLS, batch=batch))
    for reply in both_ways(agent, tools=CHAT_TOOLS):
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls
        assert (message.reasoning, message.reasoning_content) == ("Two places.", "Two places.")
        assert (message.content, reply.choices[0].finish_reason) == ("Let me look.", "tool_calls")
        assert [(one.function.name, json.loads(one.function.arguments)) for one in calls] == [
            ("weather", arguments) for arguments in ARGUMENTS
        ]
        assert calls[0].id != calls[1].id
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 10


def test_replies_fit_the_clients_types(agent):
    agent.backend.play(scored(writes(call(ARGUMENTS[0]))))
    options = {"tools": CHAT_TOOLS, "logprobs": True, "top_logprobs": 2}
    assert ChatCompletion.model_validate(agent.post_chat(**options).json()).choices[0].message.content is None
    chunks = [
        ChatCompletionChunk.model_validate(one) for one in events_of(agent.post_chat(stream=True, **options))
    ]
    assert len([chunk for chunk in chunks if chunk.choices[0].delta.tool_calls]) > 3  # arguments are streamed


def test_a_cut_call_ends_with_length_and_is_accepted_as_history(agent):
    agent.backend.play(writes(CUT_CALL, finish="length"))
    for reply in both_ways(agent, tools=CHAT_TOOLS):
        (choice,) = reply.choices
        assert choice.finish_reason == "length"
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Bad JSON"}
        agent.chat([*HELLO, choice.message.to_dict(), result], tools=CHAT_TOOLS)
        assert "Hakone" in agent.last_prompt()


def test_a_stop_string_cuts_neither_reasoning_nor_arguments(agent):
    agent.backend.play(writes(TWO_CALLS))
    (choice,) = agent.chat(tools=CHAT_TOOLS, stop=["places", "Tokyo", "look.!"]).choices
    assert (choice.message.reasoning, choice.message.content) == ("Two places.", "Let me look.")
    assert json.loads(choice.message.tool_calls[1].function.arguments) == ARGUMENTS[1]


def test_each_tool_choice_gives_its_own_grammar(agent):
    tools = [*CHAT_TOOLS, {"type": "function", "function": {"name": "clock"}}]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    for choice in ("auto", "none", "required", NAMED, only):
        agent.chat(tools=tools, tool_choice=choice)
    agent.chat(tools=tools, tool_choice="required", parallel_tool_calls=False)
    auto, _, required, named, allowed, single = grammars = [job.grammar for job in agent.backend.jobs]
    assert not auto
    assert len(set(grammars[2:])) == 4
    assert ["clock" in grammar for grammar in (required, named, allowed, single)] == [
        True,
        False,
        False,
        True,
    ]


def test_reasoning_is_read_under_both_names(agent):
    for name in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", name: "Hmm.", "tool_calls": [{"function": {"name": "weather"}}]}
        agent.chat([*HELLO, turn, {"role": "tool", "content": "Rain"}], tools=CHAT_TOOLS)
        assert "Hmm." in agent.last_prompt()


def test_thinking_can_be_turned_off_in_either_way(agent):
    agent.chat()
    agent.chat(reasoning_effort="high")
    agent.chat(reasoning_effort="none")
    agent.chat(reasoning_effort="high", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    default, high, none, off = (job.prompt for job in agent.backend.jobs)
    assert default == high != none == off


def test_the_last_message_can_be_continued(agent):
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    agent.chat([*HELLO, {"role": "assistant", "content": "Good mor"}], extra_body=flags)
    assert agent.last_prompt().endswith("Good mor")


def test_a_schema_becomes_a_grammar_and_the_client_parses_the_reply(agent):
    agent.backend.play(writes(THOUGHT + '{"zone": "Hakone", "days": 2}'))
    whole = agent.openai.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Forecast)
    with agent.openai.chat.completions.stream(
        model=MODEL, messages=HELLO, response_format=Forecast
    ) as stream:
        for reply in (whole, stream.get_final_completion()):
            assert reply.choices[0].message.parsed == Forecast(zone="Hakone", days=2)
    agent.chat(response_format={"type": "json_object"})
    assert ["zone" in job.grammar for job in agent.backend.jobs if job.grammar] == [True, True, False]


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 5}])
def test_a_reply_cannot_be_made_to_outlast_its_schema(api, option):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.chat(response_format={"type": "json_object"}, extra_body=option)
    assert refusal.value.param in option


@pytest.mark.parametrize("batch", [1, 3, 100])
@pytest.mark.parametrize(("stop", "text"), [(None, "To 箱根 and back"), (" and b", "To 箱根")])
def test_logprobs_spell_the_reply_and_nothing_else(api, batch, stop, text):
    api.backend.play(scored(says("To 箱根 and back", batch=batch)))
    for reply in both_ways(api, logprobs=True, top_logprobs=2, stop=stop):
        positions = reply.choices[0].logprobs.content
        assert b"".join(bytes(one.bytes) for one in positions).decode() == text
        assert [one.logprob for one in positions] == [-at for at in range(len(positions))]
        assert {tuple(top.token for top in one.top_logprobs) for one in positions} == {("A", "B")}
    assert api.backend.jobs[0].sampling.top_logprobs == 2


@pytest.mark.parametrize("batch", [1, 100])
def test_the_clients_stream_helper_counts_each_choices_logprobs_once(api, batch):
    api.backend.play(scored(says("one two", batch=batch)))
    for reply in both_ways(api, n=3, logprobs=True):
        assert [[one.token for one in each.logprobs.content] for each in reply.choices] == [
            ["one", " two"]
        ] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_choices_may_not_come_to_more_logprobs_than_the_router_will_hold(api, stream):
    options = {"n": 32, "logprobs": True, "top_logprobs": 20, "stream": stream}
    assert api.post_chat(**options).json()["error"]["param"] == "logprobs"
    assert not api.backend.jobs
    api.post_chat(**options, max_tokens=1000).raise_for_status()
    api.backend.max_context = 2**20
    api.post_chat(**options | {"n": 1}).raise_for_status()


def test_a_null_template_argument_is_absent(agent):
    agent.post_chat(reasoning_effort="none", chat_template_kwargs={"enable_thinking": None})
    assert agent.last_prompt().endswith("</think>\n\n")


def test_legacy_logprobs_have_offsets_and_the_chosen_token(api):
    api.backend.play(scored(says("one é two")))
    whole = api.complete(logprobs=2).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["one", " é", " two"], [0, 3, 5])
    assert (whole.token_logprobs[2], whole.top_logprobs[2]) == (-2, {"A": -0.5, "B": -1.5, " two": -2})
    parts = [chunk.choices[0].logprobs for chunk in api.complete(logprobs=0, stream=True)]
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset
    assert [job.sampling.top_logprobs for job in api.backend.jobs] == [2, 0]


def test_choices_open_in_order_whichever_speaks_first(api):
    api.backend.play([HANG], says("second"))
    with api.chat(stream=True, n=2) as stream:
        first, second = next(stream).choices[0], next(stream).choices[0]
    assert (first.index, first.delta.role, first.delta.content) == (0, "assistant", "")
    assert (second.index, second.delta.role, second.delta.content) == (1, "assistant", "second")


@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_runs_a_tool_loop(agent, streaming, use_responses_api):
    @tool
    def weather(zone: str, days: int = 1) -> str:
        """Looks at the sky."""
        return f"{days} wet days in {zone}"

    agent.backend.play(writes(TWO_CALLS), writes(f"{THOUGHT}Take a coat."))
    model = ChatOpenAI(
        model=MODEL,
        base_url=f"{agent.url}/v1",
        api_key="unused",
        streaming=streaming,
        use_responses_api=use_responses_api,
    ).bind_tools([weather])
    history = [HumanMessage("Will it rain?")]
    while (reply := model.invoke(history)).tool_calls:
        history += [reply, *map(weather.invoke, reply.tool_calls)]
    assert reply.text == "Take a coat."
    assert "2 wet days in 箱根" in agent.last_prompt()
    assert "1 wet days in Tokyo" in agent.last_prompt()
