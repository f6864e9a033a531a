import json
import random
import re
from itertools import pairwise

import pytest

from router.text.conversation import Tool
from router.text.detokenizer import Detokenizer
from router.text.markup import Markup
from router.text.reply import ReplyForm, ReplyParser
from tests.support.text import ask, byte_reference, byte_text, read_reply

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/o"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "number"]},
}
TOOLS = [Tool("f", "", {"properties": PROPERTIES, "$defs": {"o": {"type": "object"}}})]
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "a"}}\n</tool_call>'
F = ("f", '{"s": "a"}')


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def parser(style, *, tags=True, tools=TOOLS, **arguments):
    return (
        byte_text(style, tags=tags).chat_prompt(ask(tools=tools, template_arguments=arguments), 9999).parser()
    )


REPLIES = [
    ("json", " Just text. \n", "", " Just text. \n", []),
    ("json", f"Look:\n{CALL}\n{CALL}\n", "", "Look:", [F, F]),
    ("json", f"{CALL}\nDone.", "", "Done.", [F]),
    ("json", "<think>no</think>", "", "<think>no</think>", []),
    ("json", "A <tool_call> tag.", "", "A <tool_call> tag.", []),
    ("json", '<tool_call>{"name":"g","arguments":{}}</tool_call>', "", "", [("g", "{}")]),
    ("json", '<tool_call>{"arguments": {"s": 1}, "name": "f"}</tool_call>', "", "", [("f", '{"s":1}')]),
    ("json", '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", "", [("f", "{}")]),
    ("json", '<tool_call>{"name": "f"}</tool_call>', "", "", [("f", "{}")]),
    ("json", '<tool_call>{"name": 1}</tool_call>', "", '<tool_call>{"name": 1}</tool_call>', []),
    ("json", CALL.replace('"a"', r'"}\"</tool_call>"'), "", "", [("f", r'{"s": "}\"</tool_call>"}')]),
    ("json", CALL.replace("}}", "}") + CALL.replace("}}", "}}}"), "", "", [F, F]),
    ("json", CALL.replace("}}\n", "") + CALL, "", "", [("f", '{"s": "a"'), F]),
    ("json", CALL[:-16], "", "", [("f", '{"s": "a')]),
    ("json", '<tool_call>\n{"name": "f', "", '<tool_call>\n{"name": "f', []),
    ("hybrid", f"<think>\nSay {CALL}?\n</think>\n\n{CALL}", f"Say {CALL}?", "", [F]),
    ("hybrid", "<think>\n\n</think>\n\n  東京\n", "", "  東京\n", []),
    ("hybrid", "<think>\nCut", "Cut", "", []),
    ("hybrid", "No <think>", "", "No <think>", []),
    ("xml", f"Hm.\n</think>\n\nLook:\n\n{xml(s='a')}\n{xml()}", "Hm.", "Look:", [F, ("f", "{}")]),
    ("xml", "</think>" + xml(s="a").removeprefix("<tool_call>"), "", "", [F]),
    ("xml", "</think>A <function=g> or <tool_call>.", "", "A <function=g> or <tool_call>.", []),
    ("xml", "</think>" + xml(s="a").replace("</parameter>\n", ""), "", "", [F]),
    ("xml", "</think>" + xml(s="a").replace("\n", ""), "", "", [F]),
    ("xml", "</think><tool_call>\n<function=f>\n<parameter=s>\na\n</para", "", "", [("f", '{"s": "a')]),
    ("xml", "</think><tool_call><function=f>what", "", "what", [("f", "{")]),
    ("bare", '{"name": "f", "parameters": {"s": "a"}}; {"name": "f"}', "", "", [F, ("f", "{}")]),
    ("bare", 'So: <|python_tag|>{"type": "function", "name": "f", "parameters": {"s": "a"}}', "", "So:", [F]),
    ("bare", '{"name": "Ann", "parameters": {}} ', "", '{"name": "Ann", "parameters": {}} ', []),
    ("bare", '{"a": 1}', "", '{"a": 1}', []),
]


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize(("style", "reply", "reasoning", "content", "calls"), REPLIES)
def test_replies(tags, style, reply, reasoning, content, calls):
    tokens = byte_reference(tags=tags).encode(reply)
    assert read_reply(parser(style, tags=tags), tokens) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "12", "12"),
        ("s", "", ""),
        ("s", '\n "\\ </parameter>, </tool_call>\n', '\n "\\ </parameter>, </tool_call>\n'),
        ("n", "12", 12),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("b", "True", True),
        ("o", '{"z": ["</think>"], "a": null}', {"z": ["</think>"], "a": None}),
        ("maybe", "None", None),
        ("maybe", "null and void", "null and void"),
        ("either", "1.5", 1.5),
        ("either", "true", "true"),
        ("unknown", "1", "1"),
    ],
)
def test_an_xml_value_has_its_schemas_type(key, written, value):
    tokens = byte_reference().encode(xml(**{key: written, "last": "x"}))
    _, _, [(_, arguments)] = read_reply(parser("xml", enable_thinking=False), tokens)
    assert arguments == json.dumps({key: value, "last": "x"})


def test_a_tag_that_the_model_only_spells_is_text():
    spelled = byte_reference(tags=False).encode(f"</think>{CALL}")
    opened, closed = byte_reference().encode("<think></think>")
    reply = read_reply(parser("hybrid"), [opened, *spelled, closed, *spelled])
    assert reply == (f"</think>{CALL}", f"</think>{CALL}", [])


def test_reasoning_is_counted_and_calls_need_tools():
    reading = parser("xml", tools=())
    assert read_reply(reading, byte_reference().encode(f"abc</think>\n{CALL}")) == ("abc", CALL, [])
    assert reading.reasoning_tokens == 4


@pytest.mark.parametrize(("style", "start"), [("json", CALL[:-16]), ("xml", "</think>" + xml(s="a")[:-38])])
def test_a_long_value_is_streamed_as_it_comes(style, start):
    reading, (token,) = parser(style), byte_reference().encode("b")
    for each in byte_reference().encode(start):
        reading.push(each)
    assert [reading.push(token) for _ in range(500)] == [[("arguments", "b")]] * 500


@pytest.mark.parametrize("style", ["json", "xml", "bare"])
def test_every_split_of_a_reply_gives_the_same_result(style):
    rng = random.Random(0)
    markup = Markup.of(byte_reference(tags=False).backend_tokenizer, style)
    replies = [reply for _, reply, *_ in REPLIES] + [xml(maybe="null", n=1, o="{}", s="</parameter>")]
    words = sorted({word for reply in replies for word in re.findall(r"</?\w+[=>]|\w+|\W", reply)})
    for _ in range(400):
        parts = re.findall(r"</?\w+[=>]|\w+|\W", "".join(rng.choices(replies, k=2)))
        for _ in range(rng.randrange(3)):
            parts[rng.randrange(len(parts))] = rng.choice([*words, " " * 70, "\\"])
        data = "".join(parts).encode()[: rng.choice([None, rng.randrange(200)])]
        thinking = rng.choice(["open", "optional", "no", "no"])
        form = ReplyForm(markup, thinking, {"f": TOOLS[0].parameters}, rng.choice([None, {"f"}]))
        results = []
        for chance in (0, 0.1, 0.5, 1):
            cuts = [0, *(at for at in range(1, len(data)) if rng.random() < chance), len(data)]
            table = [data[start:end] for start, end in pairwise(cuts)]
            results.append(read_reply(ReplyParser(Detokenizer(table), form), range(len(table))))
        assert results == results[:1] * 4, data
