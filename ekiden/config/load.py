"""Reads a YAML config, and turns what is wrong with it into messages that name the key and the line."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError

_MAX_BYTES = 1 << 20

KeyPath = tuple[str | int, ...]


def load_config(path: Path | None, **options: object) -> Config:
    """`options` come from the command line. Those that are not None replace the file's keys."""
    given = {key: value for key, value in options.items() if value is not None}
    root, values = _read(path) if path else (None, {})
    try:
        return Config.model_validate(values | given)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            keys = detail["loc"]
            place = "command line" if keys[0] in given else f"{path}, line {_line_of(root, keys)}"
            problems.append(f"{place}: {'.'.join(map(str, keys))}: {_explain(detail)}")
        raise EkidenError("\n".join(problems)) from None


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
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def _read(path: Path) -> tuple[yaml.Node | None, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise EkidenError(f"{path}: a config may be at most {_MAX_BYTES >> 20} MiB")
        loader = _Loader(data)
        root = loader.get_single_node()
        values = (loader.construct_document(root) if root else None) or {}
    except OSError as error:
        raise EkidenError(f"cannot read the config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise EkidenError(f"{path}, line {line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise EkidenError(f"{path}: not UTF-8 text at position {error.position}: {error.reason}") from None
    except RecursionError:
        raise EkidenError(f"{path}: nested too deeply") from None
    if not isinstance(values, dict):
        raise EkidenError(f"{path}, line 1: a config is lines of `key: value`, with a space after the colon")
    # An empty section, as when its lines are commented out, keeps its default.
    known = Config.model_fields
    return root, {key: value for key, value in values.items() if value is not None or key not in known}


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
    return list(section.model_fields)


def _explain(detail: ErrorDetails) -> str:
    keys = detail["loc"]
    if detail["type"] == "extra_forbidden":
        known = _keys_of_section(keys[:-1])
        close = get_close_matches(str(keys[-1]).lower(), known, n=1)
        return f"unknown key; did you mean {close[0]}?" if close else f"unknown key; use {', '.join(known)}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if detail["type"] in ("model_type", "dict_type"):
        message = "should be lines of `key: value`"
    if isinstance(detail["input"], str) and keys[0] not in ("api_keys", "admin_key"):
        message += f", not {detail['input'][:80]!r}"
    return message
