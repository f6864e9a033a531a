"""Reads calls that are written as `<function=name><parameter=key>value</parameter></function>`.

A value has no quotes, so only the tool's schema tells the number 1 from the string "1".
"""

from collections.abc import Container, Mapping
from functools import cache
from json import dumps
from json.encoder import encode_basestring
from typing import NamedTuple

import regex
from pydantic_core import from_json
from regex import Pattern

from router.text.conversation import Schema
from router.text.reader import SPACE, Prose, Reader, Steps, Write
from router.text.schemas import json_type, plain_string, properties_of, types_of

FUNCTION_OPEN = "<function="
VALUE_CLOSE = "\n</parameter>"
NAME = r"[^<>\n]{1,256}"

_HEADER = regex.compile(rf"{SPACE}{FUNCTION_OPEN}({NAME})>")
_NEW_LINE = regex.compile("\n")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates write them


class _Patterns(NamedTuple):
    next_part: Pattern[str]
    value_end: Pattern[str]  # its one group that matches is taken
    null: Pattern[str]


@cache
def _patterns(call_close: str, exact: bool) -> _Patterns:
    close = regex.escape(call_close)
    # Unless a grammar has ruled it out, a value may quote a closing tag, or lack one.
    lenient = rf"(\n?</parameter>){SPACE}(?:<parameter=|</function>|{close})|(\n)</function>{SPACE}{close}"
    value_end = f"({VALUE_CLOSE})" if exact else lenient
    return _Patterns(
        regex.compile(rf"{SPACE}(?:<parameter=({NAME})>|</function>|{close})"),
        regex.compile(value_end),
        regex.compile(f"(?:null|None)(?:{value_end})"),
    )


class XmlCalls:
    def __init__(self, call_close: str, tools: Mapping[str, Schema], enforced: Container[str] | None) -> None:
        """`enforced` names the tools whose schemas a grammar enforces, and is None with no grammar."""
        self._patterns = _patterns(call_close, enforced is not None)
        self._tools = tools
        self._enforced = enforced or ()

    def read(self, reader: Reader, content: Prose, opening: str, names: Container[str] | None) -> Steps[bool]:
        """As `read_json_call`. The JSON is closed only if the call is, so that no client runs half a call."""
        header = yield from reader.peek(_HEADER)
        if not (header and (names is None or header[1] in names)):
            content.write(opening or reader.skip(1))
            return False
        reader.skip(header.end())
        content.markup()
        reader.emit("call", header[1])
        reader.emit_arguments("{")
        separator = ""
        while (part := (yield from reader.take_markup(self._patterns.next_part))) and part[1]:
            reader.emit_arguments(f"{separator}{encode_basestring(part[1])}: ")
            separator = ", "
            yield from reader.take(_NEW_LINE)
            yield from self._value(reader, header[1], part[1])
        if part:
            reader.emit_arguments("}")
        return True

    def _value(self, reader: Reader, tool: str, key: str) -> Steps[None]:
        root = self._tools.get(tool, {})
        schema = properties_of(root).get(key)
        types = {"string"} if schema is None else types_of(schema, root)
        as_json = tool in self._enforced and schema is not None and plain_string(schema, root) is None
        if not as_json and types == {"string", "null"} and not (yield from reader.peek(self._patterns.null)):
            types = {"string"}
        if as_json:
            yield from self._to_end(reader, reader.emit_arguments)
        elif types == {"string"}:
            reader.emit_arguments('"')
            if (yield from self._to_end(reader, lambda text: reader.emit_arguments(_unquoted(text)))):
                reader.emit_arguments('"')
        else:
            written: list[str] = []
            if (yield from self._to_end(reader, written.append)):
                reader.emit_arguments(_typed(reader.spelled("".join(written)), types))

    def _to_end(self, reader: Reader, write: Write) -> Steps[bool]:
        end = yield from reader.until(self._patterns.value_end, write)
        reader.skip(end.end(end.lastindex or 0) if end else len(reader.text))
        return end is not None


def _unquoted(text: str) -> str:
    return encode_basestring(text)[1:-1]


def _typed(text: str, types: set[str]) -> str:
    """As JSON. Text that fits none of the types stays a string, for the client to judge."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = json_type(from_json(literal, allow_inf_nan=False))
    except ValueError:
        kind = "string"
    fits = kind != "string" and (kind in types or "string" not in types)
    return literal if fits else dumps(text, ensure_ascii=False)
