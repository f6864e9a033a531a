"""Reads calls that are written as `{"name": ..., "arguments": {...}}`, between tags or bare."""

from collections.abc import Container

import orjson
import regex

from router.text.reader import SPACE, Prose, Reader, Steps, Write

FIRST_KEYS = "name|type|arguments|parameters"

_NAME = r'"([^"\\\n\ud800-\udfff]{1,256})"'
_HEADER = regex.compile(
    rf' \{{ (?:"type" : "function" , )?"name" : {_NAME} , "(?:arguments|parameters)" : \{{'.replace(
        " ", SPACE
    )
)
_OTHER_START = regex.compile(rf'{SPACE}\{{{SPACE}"(?:{FIRST_KEYS})"')
_STRUCTURE = regex.compile(r'["{}\[\]<\ud800-\udfff]')  # the last two begin a tag
_IN_STRING = regex.compile(r'(?s)"|\\.')


def read_json_call(reader: Reader, content: Prose, opening: str, names: Container[str] | None) -> Steps[bool]:
    """Reads a call of one of `names`, if given. Anything else, and the `opening` before it, is content."""
    header = yield from reader.peek(_HEADER)
    if header and (names is None or header[1] in names):
        reader.skip(header.end())
        content.markup()
        reader.emit("call", header[1])
        reader.emit_arguments("{")
        yield from _rest_of_object(reader, reader.emit_arguments)
        yield from _rest_of_object(reader, lambda _: None)
        return True
    written: list[str] = []
    if start := (yield from reader.take(_OTHER_START)):  # its name may come last, so it cannot be streamed
        written.append(start[0])
        yield from _rest_of_object(reader, written.append)
    text = "".join(written)
    if call := _whole_call(reader.spelled(text), names):
        content.markup()
        reader.emit("call", call[0])
        reader.emit_arguments(call[1])
    else:
        content.write(opening + text)
    return call is not None


def _rest_of_object(reader: Reader, write: Write) -> Steps[None]:
    """Up to the brace that closes it, or to a tag if the model left that out."""
    depth = 1
    while depth and (found := (yield from reader.until(_STRUCTURE, write))) and found[0] in '"{}[]':
        write(reader.skip(1))
        if found[0] != '"':
            depth += 1 if found[0] in "{[" else -1
            continue
        while found := (yield from reader.until(_IN_STRING, write)):
            write(reader.skip(found.end()))
            if found[0] == '"':
                break
        else:
            write(reader.rest())


def _whole_call(text: str, names: Container[str] | None) -> tuple[str, str] | None:
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    name, arguments = fields.get("name"), fields.get("arguments") or fields.get("parameters") or {}
    if not (name and isinstance(name, str) and (names is None or name in names)):
        return None
    try:
        return name, arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    except orjson.JSONEncodeError:  # nested too deeply
        return None
