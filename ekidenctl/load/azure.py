"""Azure's LLM inference traces: a table of arrival times and lengths."""

import csv
import io
import re
import reprlib
from collections.abc import Iterator
from datetime import UTC, datetime

from ekiden.core.errors import EkidenError
from ekidenctl.load.entries import MAX_TOKENS
from ekidenctl.load.script import Shape, TimedRequest

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t"
_MAX_TITLE_LINES = 20
_COUNT = re.compile(r"\d+(\.00?)?|\d(\.\d+)?[eE]\+?\d+")  # not 1.000, which is a thousand in many places


def read_azure(name: str, text: str) -> Iterator[TimedRequest]:
    lines = io.StringIO(text, newline=None)
    header_line, delimiter, header = _find_header(name, lines)
    columns = [header.index(column.lower()) for column in _COLUMNS]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if len(cells) <= max(columns) or any(cells[len(header) :]):
                raise ValueError(f"the header has {len(header)} columns, but this row has {len(cells)}")
            time, prompt, output = (cells[column] for column in columns)
            yield TimedRequest(
                _seconds(time), Shape(_tokens(_COLUMNS[1], prompt), _tokens(_COLUMNS[2], output))
            )
    except (ValueError, csv.Error) as error:
        raise EkidenError(f"{name}, line {header_line + rows.line_num}: {error}.") from None


def _find_header(name: str, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    for number, line in zip(range(1, _MAX_TITLE_LINES + 2), lines, strict=False):
        for delimiter in _DELIMITERS:
            header = [cell.strip().strip('"').lower() for cell in line.split(delimiter)]
            if all(header.count(column.lower()) == 1 for column in _COLUMNS):
                return number, delimiter, header
    raise EkidenError(
        f"{name}, line 1: expected JSON (a Weka or Mooncake trace), "
        f"or a CSV header that names each of {', '.join(_COLUMNS)} once (an Azure trace)."
    )


def _seconds(cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError(
            f"TIMESTAMP must look like 2023-11-16 18:15:46.68, but is {reprlib.repr(cell)}"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _tokens(column: str, cell: str) -> int:
    if not (_COUNT.fullmatch(cell) and float(cell) <= MAX_TOKENS and float(cell).is_integer()):
        expected = f"a whole number up to {MAX_TOKENS}, with no separators"
        raise ValueError(f"{column} must be {expected}, but is {reprlib.repr(cell)}")
    return max(1, int(float(cell)))
