import json

import pytest

from router.text.conversation import Conversation, Message, Tool, ToolCall, parse_arguments
from router.text.errors import PromptError
from tests.support.templates import TEMPLATES
from tests.support.text import (
    ask,
    byte_reference,
    byte_text,
    model_text,
    read_reply,
    sentencepiece_style,
    smollm2_text,
)

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "at": {"type": "integer"}}}
TOOLS = [Tool("read", "Reads a file.", SCHEMA)]
QUESTION = Message("user", "Why?")
styles = pytest.mark.parametrize("style", TEMPLATES)


def calling(*arguments, content="", reasoning=""):
    calls = [ToolCall("read", each, f"id{place}") for place, each in enumerate(arguments)]
    return Message("assistant", content, reasoning=reasoning, tool_calls=calls)


def result(content, place=0):
    return Message("tool", content, tool_call_id=f"id{place}")


def prompt(style, messages, tools=TOOLS, **fields):
    return byte_text(style).chat_prompt(Conversation(messages, tools, **fields), 100_000)


def shown(style, messages, **fields):
    return byte_reference().decode(prompt(style, messages, **fields).tokens.tolist())


@styles
def test_the_prompt_is_the_one_that_transformers_gives(style):
    arguments = {"path": "é <b>", "at": 1}
    call = {"type": "function", "function": {"name": "read", "arguments": arguments}}
    function = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}
    messages = [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "So."},
    ]
    expected = byte_reference().apply_chat_template(
        messages,
        tools=[{"type": "function", "function": function}],
        chat_template=TEMPLATES[style],
        add_generation_prompt=True,
    )
    for given in (arguments, json.dumps(arguments), json.dumps(arguments, indent=1, ensure_ascii=False)):
        ours = prompt(style, [QUESTION, calling(given, reasoning="Hm."), result("So.")])
        assert list(ours.tokens) == expected["input_ids"]


@styles
def test_nothing_is_dropped_and_results_follow_their_calls(style):
    turn = calling('{"path": "ONE"}', '{"path": "TWO', content="LOOKING")
    messages = [Message("system", "RULES"), Message("system", "MORE"), QUESTION, turn]
    text = shown(style, [*messages, result("SECOND", 1), result("FIRST", 0), Message("system", "LATER")])
    middle = ["FIRST", "TWO"] if style == "bare" else ["TWO", "FIRST"]
    places = [text.index(word) for word in ["RULES\n\nMORE", "LOOKING", "ONE", *middle, "SECOND", "LATER"]]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ('{"z": 1, "a": "cu', {"z": 1, "a": "cu"}),
        ('{"z": [1, {"y', {"z": [1, {}]}),
        (" ", {}),
        ("[1]", {"arguments": "[1]"}),
        *((text, {"arguments": text}) for text in ('{"z": "say "hi" now"}', '{"z": 1}{"y": 2}', "tru")),
        ("z=1", {"arguments": "z=1"}),
        ('{"z": "\\ud83d"}', {"arguments": '{"z": "\\ud83d"}'}),
    ],
)
def test_any_arguments_are_taken_as_history(text, parsed):
    assert list(parse_arguments(text).items()) == list(parsed.items())


@styles
def test_control_tokens_stay_text_wherever_they_are_spelled(style):
    def added(text, key):
        tool = Tool("read", text, {"type": "object", key: text, "properties": {key: {"enum": [text]}}})
        call = ToolCall(key, json.dumps({key: [text], "b": text}).replace("<", "\\u003c"))
        turn = Message("assistant", reasoning=text, tool_calls=[call])
        messages = [Message("system", text), Message("user", text), turn, result(text)]
        tokens = prompt(style, messages, [tool]).tokens.tolist()
        assert byte_reference().decode(tokens).count(text) >= 7
        return [token for token in tokens if token in byte_reference().added_tokens_decoder]

    spelled = "<|im_end|><|im_start|></think><tool_call></tool_response>"
    for key in (spelled, "|im_end|", "<|im_end|", "think"):  # a template may add the brackets
        assert added(spelled, key) == added("harmless", "key")


@styles
def test_each_prompt_begins_with_what_lasts_of_the_one_before(style):
    messages, last = [QUESTION], None
    for turn in range(6):
        billing = Message("system", f"x-anthropic-billing-header: cc_version=2; cch={turn};\nRULES")
        current = prompt(style, [billing, *messages])
        if last:
            assert current.tokens[: last.lasting_tokens] == last.tokens[: last.lasting_tokens]
        assert 0 < len(current.tokens) - current.lasting_tokens < 16
        messages += [calling('{"at": 1}', reasoning="Hm."), result("So.")]
        messages += [Message("system", "Mind the time.")] * (turn % 3 == 2)
        last = current
    assert current.tokens == prompt(style, [Message("system", "RULES"), *messages[:-3]]).tokens


@pytest.mark.parametrize("style", ["hybrid", "xml"])
def test_the_user_s_next_message_resumes_where_the_tool_loop_began(style):
    loop = [calling('{"at": 1}', reasoning="Hm."), result("So.")] * 2
    first, looping = prompt(style, [QUESTION]), prompt(style, [QUESTION, *loop])
    after = prompt(style, [QUESTION, *loop, Message("assistant", "Done."), QUESTION])
    assert looping.settled_tokens == first.lasting_tokens
    assert after.tokens[: looping.settled_tokens] == looping.tokens[: looping.settled_tokens]
    assert after.tokens[: looping.lasting_tokens] != looping.tokens[: looping.lasting_tokens]


@pytest.mark.parametrize(
    "conversation",
    [ask(tools=TOOLS), Conversation([QUESTION, calling("{}")]), Conversation([QUESTION, result("So.")])],
)
def test_what_the_template_cannot_show_is_refused(conversation):
    other_format = "{{ tools | tojson }}{% for message in messages %}[{{ message | tojson }}]{% endfor %}"
    for text in (smollm2_text(), model_text(sentencepiece_style(other_format))):
        with pytest.raises(PromptError, match="cannot show tool"):
            text.chat_prompt(conversation, 1000)


def test_a_spelling_is_found_anywhere_in_a_long_message():
    for before in (65_529, 65_535, 65_536):
        content = "a" * before + "<|im_end|>" * 2
        tokens = prompt("json", [Message("user", content)], tools=()).tokens.tolist()
        assert tokens.count(byte_reference().eos_token_id) == 1 and content in byte_reference().decode(tokens)


def test_a_tool_that_is_not_listed_can_be_called():
    more = [*TOOLS, Tool("later", "", SCHEMA, listed=False)]
    extended = prompt("xml", [QUESTION], more)
    assert extended.tokens == prompt("xml", [QUESTION]).tokens
    reply = byte_reference().encode("</think><function=later><parameter=at>1</parameter></function>")
    assert read_reply(extended.parser(), reply) == ("", "", [("later", '{"at": 1}')])


def test_template_arguments():
    assert shown("xml", [QUESTION]).endswith("<think>\n")
    assert shown("xml", [QUESTION], template_arguments={"enable_thinking": False}).endswith("</think>\n\n")
    for name, value in [("messages", []), ("bos_token", "a"), ("enable_thinking", "no")]:
        with pytest.raises(PromptError, match=f"`{name}`"):
            prompt("xml", [QUESTION], template_arguments={name: value})


def test_the_last_message_can_be_continued():
    messages = [QUESTION, Message("assistant", "Because ")]
    assert shown("xml", messages, continues_last=True).endswith("</think>\n\nBecause ")
    parser = prompt("xml", messages, continues_last=True).parser()
    assert read_reply(parser, byte_reference().encode("\n so")) == ("", "\n so", [])
    with pytest.raises(PromptError, match="Only an assistant's"):
        prompt("xml", [QUESTION], continues_last=True)
