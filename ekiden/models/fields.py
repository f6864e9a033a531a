"""Reading the fields of a model's JSON files."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from ekiden.core.errors import EkidenError

Json: TypeAlias = dict[str, Any]


def read_json(path: Path) -> Json:
    """A model that also sees images nests its language model's keys. They are brought to the top."""
    try:
        outer = without_nulls(json.loads(path.read_bytes()))
        inner = without_nulls(outer.get("text_config", {}))
    except (OSError, ValueError, TypeError) as error:
        raise EkidenError(f"Cannot read {path}: {error}") from error
    return inner | outer


def without_nulls(fields: Json) -> Json:
    """In these files, null means the same as leaving the key out."""
    return {key: value for key, value in dict(fields).items() if value is not None}


def size_of(fields: Json, key: str, default: int | None = None) -> int:
    value = fields[key] if default is None else fields.get(key, default)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} must be a positive whole number, not {value!r}")
    return value
