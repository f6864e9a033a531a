"""The entries of a JSON trace, each of which knows where it came from."""

import re
import reprlib
from array import array
from collections.abc import Iterator

import numpy as np
import orjson

from ekiden.core.errors import EkidenError
from ekidenctl.load.script import Run, Shape

MAX_TOKENS = 100_000_000
_MAX_TIME = 1e15

_ANOTHER_OBJECT = re.compile(r"\}[ \t\r]*\n\s*\{")  # never found within one JSON document


class Entry:
    def __init__(self, place: str, fields: object) -> None:
        self.place = place
        if not isinstance(fields, dict):
            raise self.error(f"expected an object, but found {reprlib.repr(fields)}")
        self.fields: dict[str, object] = fields

    def error(self, problem: str) -> EkidenError:
        return EkidenError(f"{self.place}: {problem}.")

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def time(self, name: str) -> float:
        value = self.fields.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _MAX_TIME:
            raise self._expected(name, "a number, 0 or more")
        return value

    def tokens(self, name: str) -> int:
        """At least one: traces record empty replies, but no request can ask for one."""
        value = self.fields.get(name)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 0 <= value <= MAX_TOKENS
            or value % 1
        ):
            raise self._expected(name, f"a whole number from 0 to {MAX_TOKENS:,}")
        return max(1, int(value))

    def entries(self, name: str) -> list["Entry"]:
        values = self.fields.get(name)
        if not isinstance(values, list):
            raise self._expected(name, "a list")
        return [Entry(f"{self.place}, {name}[{index}]", value) for index, value in enumerate(values)]

    def block_ids(self) -> "array[int]":
        values = self.fields.get("hash_ids") if self.has("hash_ids") else []
        try:
            if isinstance(values, list):
                return array("Q", values)
        except (TypeError, OverflowError):
            pass
        raise self._expected("hash_ids", "a list of whole numbers, 0 or more")

    def shape(self, prompt_name: str, output_name: str, block_tokens: int) -> Shape:
        """Ids that count upwards make one run, so a prompt of 2,000 blocks is kept as about three."""
        prompt_tokens, output_tokens = self.tokens(prompt_name), self.tokens(output_name)
        ids = np.frombuffer(self.block_ids(), np.int64)
        if not len(ids):
            return Shape(prompt_tokens, output_tokens)
        if not prompt_tokens // block_tokens <= len(ids) <= -(-prompt_tokens // block_tokens):
            found = f"`hash_ids` has {len(ids)} ids for {prompt_tokens} tokens"
            raise self.error(f"{found}, but needs one for every {block_tokens}")
        keys = ids - np.arange(len(ids))
        lasts = [*np.flatnonzero(keys[1:] != keys[:-1]).tolist(), len(ids) - 1]
        runs = tuple(Run(min((last + 1) * block_tokens, prompt_tokens), int(keys[last])) for last in lasts)
        return Shape(prompt_tokens, output_tokens, runs)

    def _expected(self, name: str, what: str) -> EkidenError:
        if name not in self.fields:
            return self.error(f"`{name}` is missing")
        return self.error(f"`{name}` must be {what}, but is {reprlib.repr(self.fields[name])}")


def read_entries(name: str, text: str) -> Iterator[Entry]:
    """The text is one object, a list of objects, or one object a line."""
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if not (name.lower().endswith(".jsonl") or _ANOTHER_OBJECT.search(text)):
            raise _not_json(name, error.lineno, error) from None
        yield from _read_lines(name, text)
        return
    if isinstance(document, list):
        yield from (Entry(f"{name}, entry {number}", value) for number, value in enumerate(document, 1))
    else:
        yield Entry(name, document)


def _read_lines(name: str, text: str) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield Entry(f"{name}, line {number}", orjson.loads(line))
            except orjson.JSONDecodeError as error:
                raise _not_json(name, number, error) from None


def _not_json(name: str, line: int, error: orjson.JSONDecodeError) -> EkidenError:
    return EkidenError(f"{name}, line {line}: this is not valid JSON ({error.msg}, column {error.colno}).")
