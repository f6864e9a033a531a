"""Reads a YAML config, and turns what is wrong with it into messages that name the key and the line.

These messages reach logs and the status page. A slip of indentation or quoting can put a secret
where a name or another value belongs, so they repeat as little of the file as they can.
"""

import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, NamedTuple, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ekiden.config.access import SECRET_KEYS
from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError

_MAX_BYTES = 1 << 20
_QUOTE_IT = "put quotes around a value that starts with * or !"

KeyPath = tuple[str | int, ...]
Reader = Callable[[Path], bytes]


class _Document(NamedTuple):
    path: Path | None
    root: yaml.Node | None
    values: dict[str, Any]

    def place(self, keys: KeyPath) -> str:
        return f"{self.path}, line {_line_of(self.root, keys)}" if self.path else "command line"


def load_config(path: Path | None, **options: object) -> Config:
    """`options` come from the command line. Those that are not None replace the file's keys."""
    return parse_config(path, options, read_file)


def parse_config(path: Path | None, options: Mapping[str, object], read: Reader) -> Config:
    documents = _documents(path, read) if path else []
    documents.append(_Document(None, None, {key: one for key, one in options.items() if one is not None}))
    sources = {key: document for document in documents for key in document.values}
    try:
        return Config.model_validate({key: source.values[key] for key, source in sources.items()})
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            keys = detail["loc"]
            if not keys:  # a rule that spans sections
                problems.append(f"{path}: {detail['msg'].removeprefix('Value error, ')}")
                continue
            name = keys[0] if keys[0] in SECRET_KEYS else ".".join(map(_first_word, keys))
            place = sources.get(str(keys[0]), documents[0]).place(keys)
            problems.append(f"{place}: {name}: {_explain(detail)}")
        raise EkidenError("\n".join(problems)) from None


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise EkidenError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise EkidenError(f"cannot read {str(path)!r}: no file can have that name") from None
    if len(data) > _MAX_BYTES:
        raise EkidenError(f"{path}: the file may be at most {_MAX_BYTES >> 20} MiB")
    return data


def _documents(path: Path, read: Reader) -> list[_Document]:
    """The config, then its secrets file if it names one."""
    main = _parse(path, read(path))
    for section, keys in ((main.values, ["secrets_file"]), (main.values.get("tls"), ["cert", "key", "ca"])):
        for key in keys:
            if isinstance(section, dict) and isinstance(name := section.get(key), str) and name.strip():
                section[key] = str(path.absolute().parent / os.path.expanduser(name.strip()))  # noqa: PTH111
    if not (isinstance(name := main.values.get("secrets_file"), str) and name.strip()):
        return [main]
    secrets = _parse(Path(name), read(Path(name)))
    if not secrets.values:
        raise EkidenError(f"{name}: the secrets file is empty")
    for key in secrets.values:
        if key not in SECRET_KEYS:
            raise EkidenError(f"{secrets.place((key,))}: a secrets file holds only {', '.join(SECRET_KEYS)}")
        if key in main.values:
            raise EkidenError(f"{main.place((key,))}: {key} is also set in {name}")
    return [main, secrets]


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so that `010` is ten and a key `no` stays `no`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [entry for entry in entries if entry[0].endswith((":null", ":merge"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":null"):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if key.value in seen:
                problem = f"{_first_word(key.value)} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def _parse(path: Path, data: bytes) -> _Document:
    try:
        loader = _Loader(data)
        root = loader.get_single_node()
        values = (loader.construct_document(root) if root else None) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|tag|handle) ['\"].*", rf"\1; {_QUOTE_IT}", error.problem or "")
        raise EkidenError(f"{path}, line {line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise EkidenError(f"{path}: not UTF-8 text at position {error.position}: {error.reason}") from None
    except RecursionError:
        raise EkidenError(f"{path}: nested too deeply") from None
    except (ValueError, LookupError, AttributeError):  # what PyYAML lets out for `!!int x` and its like
        raise EkidenError(f"{path}: a value does not fit its tag; {_QUOTE_IT}") from None
    if not isinstance(values, dict):
        raise EkidenError(f"{path}, line 1: a config is lines of `key: value`, with a space after the colon")
    # An empty section, as when its lines are commented out, keeps its default.
    known = Config.model_fields
    return _Document(path, root, {k: one for k, one in values.items() if one is not None or k not in known})


def _first_word(text: object) -> str:
    """What follows may be a secret, from `key:value` with no space or from a line that ran on."""
    return re.sub(r"(?s)([\s:=]).+", r"\1...", str(text))[:80]


def _line_of(node: yaml.Node | None, keys: KeyPath) -> int:
    line = 0
    for key in keys:
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            node = node.value[key]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for name, value in node.value:
                if name.value == key:
                    line, node = name.start_mark.line, value
    return line + 1


def _keys_of_section(keys: KeyPath) -> list[str]:
    section: Any = Config
    for key in keys:
        named_by_user = get_origin(section) is dict
        section = get_args(section)[1] if named_by_user else section.model_fields[key].annotation
        if isinstance(section, UnionType):  # an optional section
            section = get_args(section)[0]
    return list(section.model_fields)


def _explain(detail: ErrorDetails) -> str:
    keys = detail["loc"]
    if detail["type"] == "extra_forbidden":
        known = _keys_of_section(keys[:-1])
        close = get_close_matches(str(keys[-1]).lower(), known, n=1)
        return f"unknown key; did you mean {close[0]}?" if close else f"unknown key; use {', '.join(known)}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if detail["type"] in ("model_type", "dict_type"):
        return "should be lines of `key: value`"
    if isinstance(detail["input"], str) and keys[0] not in SECRET_KEYS:
        message += f", not {_first_word(detail['input'])!r}"
    return message
