"""Writes a reply's grammar in llguidance's Lark. It allows only what `reply.py` reads back as meant."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from ekiden.grammar.compile import GrammarError, with_json_options
from router.text.conversation import Schema
from router.text.json_calls import FIRST_KEYS
from router.text.markup import Markup, Tag, Thinking
from router.text.schemas import (
    ANNOTATIONS,
    DEFINITIONS,
    PlainString,
    plain_string,
    properties_of,
    references,
    resolved,
)
from router.text.xml_calls import FUNCTION_OPEN, NAME, VALUE_CLOSE

OtherReply: TypeAlias = Literal["text", "json", "none"]
"""What the model may write in place of a call."""

MAX_GRAMMAR_CHARS = 2**20  # it goes to a worker with each choice
NO_FORCING = '%llguidance {"no_forcing": true}\n'
"""Opens a grammar whose own text may spell a control token, which llguidance would force, and then refuse."""

_ANY_OBJECT: Schema = {"type": "object"}
_ANY_PARAMETERS = "(ANY_PARAMETER ANY_VALUE)*"
_XML_KEYWORDS = ANNOTATIONS | {*DEFINITIONS, "type", "properties", "required", "additionalProperties"}
# Text that needs no closer look is one regular expression, for which llguidance has its masks ready.
_TERMINALS = f"""
TEXT: /(?s:.*)/
GAP: /\\n{{1,2}}/
VALUE: TEXT & ~(TEXT {json.dumps(VALUE_CLOSE)} TEXT)
VALUE_CLOSE: {json.dumps(VALUE_CLOSE + chr(10))}
ANY_VALUE: VALUE VALUE_CLOSE
ANY_PARAMETER: "<parameter=" /{NAME}/ ">\\n"
"""


class Lark:
    """Each method gives an expression, and adds the rules that it needs. Any may raise `GrammarError`."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._names: dict[str, str] = {}  # by the rule's body
        self._chars = 0

    def grammar(self, start: str) -> str:
        rules = (f"{name}: {body}" for body, name in self._names.items())
        return "\n".join([f"start: {start}", *rules]) + _TERMINALS

    def json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(with_json_options(schema), ensure_ascii=False)}")

    def reasoning(self, thinking: Thinking) -> str:
        if thinking == "no":
            return ""
        thought = f"{self._text_then(self._markup.think_close)} GAP?"
        return thought if thinking == "open" else f"({_tag(self._markup.think_open)} {thought})?"

    def free_text(self) -> str:
        """Text that holds no call."""
        markup, terminal = self._markup, "TEXT"
        if markup.calls == "bare":
            terminal += rf' & ~(/\s*\{{\s*"({FIRST_KEYS})"/ TEXT)'
        if markup.call_open.token is None:
            terminal += f" & ~(TEXT {_tag(markup.call_open)} TEXT)"
        return self._terminal(terminal)

    def calls(self, tools: Mapping[str, Schema | None], parallel: bool, other_reply: OtherReply) -> str:
        """One call or more. A tool with no schema takes any arguments."""
        markup = self._markup
        write = self._call_as_json if markup.calls == "bare" and other_reply == "json" else self.call
        call = self._rule(" | ".join(write(name, schema) for name, schema in tools.items()))
        tag = _tag(markup.call_open)
        if markup.calls == "bare":
            return f'{tag}? {call} ("; " {call})*' if parallel else f"{tag}? {call}"
        rest = f'"\\n" {call} "\\n" {_tag(markup.call_close)}'
        first = f"{self._text_then(markup.call_open) if other_reply == 'text' else tag} {rest}"
        return f'{first} ("\\n" {tag} {rest})*' if parallel else first

    def call(self, name: str, schema: Schema | None) -> str:
        if self._markup.calls == "xml":
            header = _literal(f"{FUNCTION_OPEN}{name}>\n")
            return f'{header} {_ANY_PARAMETERS if schema is None else self._parameters(schema)} "</function>"'
        key = "parameters" if self._markup.calls == "bare" else "arguments"
        header = _literal(f'{{"name": "{name}", "{key}": ')
        return f'{header} {self.json(schema or _ANY_OBJECT)} "}}"'

    def _call_as_json(self, name: str, schema: Schema | None) -> str:
        """The lexer never goes back, so a call must be cut into the same lexemes as a reply in JSON."""
        arguments = (schema or _ANY_OBJECT) | {"$id": "urn:ekiden:arguments"}  # the root of its references
        keys = {"name": {"const": name}, "parameters": arguments}
        return self.json(
            _ANY_OBJECT | {"properties": keys, "required": [*keys], "additionalProperties": False}
        )

    def _parameters(self, root: Schema) -> str:
        schema, properties = resolved(root, root), properties_of(root)
        if not isinstance(schema, dict):
            raise GrammarError("it describes no object")
        if unknown := schema.keys() - _XML_KEYWORDS:
            raise GrammarError(f"this model's call format cannot take `{min(unknown)}` at the top level")
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        if not (properties or required or others is False):
            if others not in (True, {}):
                raise GrammarError("this model's call format cannot hold unnamed keys to a schema")
            return _ANY_PARAMETERS
        if not all(key in properties for key in required):
            raise GrammarError("`required` must list only keys of `properties`")
        definitions = {key: root[key] for key in DEFINITIONS if key in root}
        return " ".join(
            f"({self._parameter(key, value, root, definitions)}){'' if key in required else '?'}"
            for key, value in properties.items()
        )

    def _parameter(self, key: str, schema: Any, root: Schema, definitions: Schema) -> str:
        if not re.fullmatch(NAME, key):
            raise GrammarError(f"this model's call format cannot write the key {key[:100]!r}")
        opening = _literal(f"<parameter={key}>\n")
        if string := plain_string(schema, root):
            return f"{opening} {self._terminal(f'({_string(string)}) VALUE_CLOSE')}"
        if not isinstance(schema, dict):
            schema = {"allOf": [schema]}
        pointers = references(schema)
        for pointer in references(definitions) + pointers if pointers else ():
            if not pointer.startswith(tuple(f"#/{name}/" for name in DEFINITIONS)):
                raise GrammarError(f"this model's call format cannot follow the `$ref` {pointer[:100]!r}")
        return f"{opening} {self.json(schema | definitions if pointers else schema)} VALUE_CLOSE"

    def _text_then(self, tag: Tag) -> str:
        if tag.token is not None:
            return f"TEXT {_tag(tag)}"
        return self._define(f"rule_{len(self._names)}[lazy]", f"TEXT {_tag(tag)}").removesuffix("[lazy]")

    def _rule(self, body: str) -> str:
        return self._define(f"rule_{len(self._names)}", body)

    def _terminal(self, body: str) -> str:
        return self._define(f"TERMINAL_{len(self._names)}", body)

    def _define(self, name: str, body: str) -> str:
        """A repeat counts too, as it took the same work: in XML, each value copies the definitions."""
        self._chars += len(body)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise GrammarError(f"the grammar would have over {MAX_GRAMMAR_CHARS} characters")
        return self._names.setdefault(body, name)


def _string(string: PlainString) -> str:
    if string.choices:
        text = " | ".join(map(_literal, string.choices))
    elif string.min_chars or string.max_chars is not None:
        text = (
            f"VALUE & /(?s:.{{{string.min_chars},{'' if string.max_chars is None else string.max_chars}}})/"
        )
    else:
        text = "VALUE"
    return f'{text} | "null"' if string.nullable else text


def _tag(tag: Tag) -> str:
    return _literal(tag.spelling) if tag.token is None else f"<[{tag.token}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
