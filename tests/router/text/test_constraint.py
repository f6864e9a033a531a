"""Replies are drawn at random from what the worker's matcher allows, and read by the router's parser."""

import json
import random
from functools import cache, reduce

import jsonschema
import numpy as np
import pytest
from llguidance import LLTokenizer

from ekiden.grammar.compile import compile_grammar
from router.text.conversation import Tool, ToolChoice
from router.text.errors import PromptError
from tests.support.templates import TEMPLATES
from tests.support.text import ask, byte_reference, byte_text, read_reply, smollm2_text

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Anything."},
        "short": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "unit": {"enum": ["1", "true"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
}
ODD = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
TOOLS = [Tool("strict", "", SCHEMA, strict=True), Tool("odd", "", ODD), Tool("empty", strict=True)]
REPLY = {"type": "object", "properties": {"name": {"const": 1}}, "required": ["name"]}
styles = pytest.mark.parametrize("style", TEMPLATES)
tag_kinds = pytest.mark.parametrize("tags", [True, False])


@cache
def vocabulary(tags):
    reference = byte_reference(tags=tags)
    return LLTokenizer(reference.backend_tokenizer.to_str(), eos_token=reference.eos_token_id)


def prompt_for(style, *, tags=True, **fields):
    return byte_text(style, tags=tags).chat_prompt(ask(**fields), 9999)


def allows(prompt, reply, *, tags=True):
    matcher, tokens = (
        compile_grammar(vocabulary(tags), prompt.grammar),
        byte_reference(tags=tags).encode(reply),
    )
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def random_replies(prompt, tags, count=12):
    """Of a model that likes to write markup, in and out of place."""
    rng, reference = random.Random(0), byte_reference(tags=tags)
    habits = ["<think>", "</think>", "<tool_call>", "\n</parameter>\n", "</function>", "<|im_end|>", *'"}]:1']
    habits = [
        reference.encode(habit) for habit in [*habits, '{"name": "strict"', "<function=strict>", "null"]
    ]
    start = compile_grammar(vocabulary(tags), prompt.grammar)
    for _ in range(count):
        matcher, tokens = start.deep_copy(), []
        while True:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            drawn = rng.choice(habits)
            if not mask[drawn[0]] or matcher.validate_tokens(drawn) < len(drawn) or rng.random() < 0.1:
                drawn = [int(rng.choice(np.flatnonzero(mask)))]
            if drawn == [reference.eos_token_id]:
                break
            assert matcher.consume_tokens(drawn) and len(tokens) < 20_000
            tokens += drawn
        assert matcher.is_accepting(), matcher.get_error()
        yield read_reply(prompt.parser(), tokens)


def check_calls(calls, names):
    for name, arguments in calls:
        assert name in names
        schema = {"strict": SCHEMA, "odd": {"type": "object"}, "empty": {"const": {}}}[name]
        jsonschema.Draft202012Validator(schema).validate(json.loads(arguments))


@styles
@tag_kinds
def test_a_required_call(style, tags):
    prompt = prompt_for(style, tags=tags, tools=TOOLS, tool_choice=ToolChoice("required"))
    replies = list(random_replies(prompt, tags))
    for _, content, calls in replies:
        assert calls and not content
        check_calls(calls, ["strict", "odd", "empty"])
    assert max(len(calls) for *_, calls in replies) > 1


@styles
@tag_kinds
@pytest.mark.parametrize(
    ("choice", "counts"),
    [
        (ToolChoice("required", ["strict"], parallel=False), {1}),
        (ToolChoice("auto", ["strict"], parallel=False), {0, 1}),
        (ToolChoice("none"), {0}),
    ],
)
def test_a_narrower_choice(style, tags, choice, counts):
    prompt = prompt_for(style, tags=tags, tools=TOOLS, tool_choice=choice)
    assert prompt.tokens == prompt_for(style, tags=tags, tools=TOOLS).tokens  # so the cache still serves
    replies = list(random_replies(prompt, tags))
    for _, content, calls in replies:
        assert "<tool_call>" not in content or style == "bare"
        check_calls(calls, ["strict"])
    assert {len(calls) for *_, calls in replies} <= counts


@styles
@tag_kinds
def test_a_reply_in_json(style, tags):
    replies = list(random_replies(prompt_for(style, tags=tags, reply_schema=SCHEMA), tags, 40))
    check_calls([("strict", content) for _, content, _ in replies], ["strict"])
    assert any(reasoning for reasoning, *_ in replies) == (style in ("hybrid", "xml"))


@tag_kinds
@pytest.mark.parametrize(
    ("style", "thought", "call"),
    [
        ("json", "", '<tool_call>\n{"name": "strict", "arguments": {"text": "a", "count": 1}}\n</tool_call>'),
        (
            "hybrid",
            "<think>\nHm.\n</think>\n\n",
            '<tool_call>\n{"name": "odd", "arguments": {}}\n</tool_call>',
        ),
        (
            "xml",
            "Hm.\n</think>\n\n",
            "<tool_call>\n<function=strict>\n<parameter=text>\na\nb\n</parameter>\n"
            "<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
        ("bare", "", '{"name": "strict", "parameters": {"text": "a", "count": 1}}'),
    ],
)
def test_what_the_model_was_trained_to_write_is_allowed(tags, style, thought, call):
    free, either = (prompt_for(style, tags=tags, tools=TOOLS, reply_schema=each) for each in (None, REPLY))
    for reply in (call, "Text.", *[f"Look:\n\n{call}\n{call}"] * (style != "bare")):
        assert allows(free, thought + reply, tags=tags)
    for reply in (call, '{"name": 1}', '{\n  "name": 1\n}'):
        assert allows(either, thought + reply, tags=tags)
    assert not allows(either, thought + "Text.", tags=tags)
    assert not allows(free, thought + call.replace("strict", "other").replace("odd", "other"), tags=tags)


def test_a_required_call_with_keys_of_the_models_choice():
    call = "</think><tool_call>\n<function=f>\n<parameter=any>\n1\n</parameter>\n</function>\n</tool_call>"
    for others in (True, {"type": "integer"}):
        tool = Tool("f", "", {"properties": {}, "additionalProperties": others})
        assert allows(prompt_for("xml", tools=[tool], tool_choice=ToolChoice("required")), call)


def test_a_free_reply_has_no_grammar():
    assert not prompt_for("xml", tools=TOOLS[1:2]).grammar
    assert not prompt_for("xml", tool_choice=ToolChoice("none", parallel=False)).grammar


def test_white_space_is_bounded_whatever_the_schema_says():
    prompt = prompt_for("json", reply_schema={"type": "object", "x-guidance": {"whitespace_pattern": " +"}})
    assert allows(prompt, "{ }")
    assert not any(allows(prompt, reply) for reply in ("{" + " " * 99 + "}", "{" + "\n" * 99 + "}", "{} "))
    assert smollm2_text().chat_prompt(ask(reply_schema={"type": "object"}), 99).grammar


@pytest.mark.parametrize(
    "schema", [{"const": "a <think> b"}, {"type": "string", "pattern": r"^a <\|im_end\|> b$"}]
)
def test_a_schema_may_spell_a_control_token(schema):
    for _, content, _ in random_replies(prompt_for("json", reply_schema=schema), True, 2):
        jsonschema.validate(json.loads(content), schema)


def test_a_grammar_that_would_be_huge_is_refused_unless_it_need_not_be_enforced():
    keys = {f"k{at}": {"$ref": "#/$defs/a"} for at in range(20)}
    schema = {"$defs": {"a": {"description": "a" * 30_000}}, "properties": keys}

    def grammar(*, strict):
        tools = [Tool(name, "", schema, strict, listed=False) for name in "fg"]
        return prompt_for("xml", tools=tools, tool_choice=ToolChoice("required")).grammar

    assert 0 < len(grammar(strict=False)) < 1000
    with pytest.raises(PromptError, match=r"together.*over \d+ characters"):
        grammar(strict=True)


def chain(links):
    return {
        "$defs": {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(links)},
        "$ref": "#/$defs/0",
    }


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (ODD, r'enforced: Unimplemented keys: \["uniqueItems"\]\.$'),
        ({"properties": {"a": {"type": "string", "format": "colour"}}}, "colour"),
        ({"properties": 1}, "properties"),
        ({"$ref": "other.json"}, "points outside"),
        (reduce(lambda inner, _: {"items": inner}, range(64), {}), "more than 64 levels"),
        ({"description": "a" * 2**19}, "over the limit"),
        ({"required": [f"k{key}" for key in range(30_000)]}, "30000 properties"),
        ({"const": {f"k{key}": 1 for key in range(30_000)}}, "30000 properties"),
        ({"$ref": "#"}, "defined as itself"),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}]}}}, "defined as itself"),
        (chain(7000), "references may nest"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    for param, fields in [
        ("response_format", {"reply_schema": schema}),
        ("tools", {"tools": [Tool("f", "", schema, strict=True)]}),
    ]:
        with pytest.raises(PromptError, match=cause) as refusal:
            prompt_for("xml", **fields)
        assert refusal.value.param == param


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [Tool("a b")]}, "tool name 'a b'"),
        ({"tools": [Tool("f"), Tool("f")]}, "2 tools named `f`"),
        ({"tools": [Tool(f"f{at}") for at in range(1025)]}, "over the limit of 1024"),
        ({"tools": TOOLS, "tool_choice": ToolChoice("required", ["g"])}, "names `g`"),
        ({"tool_choice": ToolChoice("required")}, "no tool to call"),
        ({"tools": [Tool("f", "", {"type": "array"}, strict=True)]}, "type `object`"),
        ({"tools": [Tool("f", "", {"anyOf": [{}]}, strict=True)]}, "`f`.*`anyOf` at the top level"),
    ],
)
def test_tools_that_make_no_sense_are_refused(fields, cause):
    with pytest.raises(PromptError, match=cause):
        prompt_for("xml", **fields)
