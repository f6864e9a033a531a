"""What Ekiden itself reads from a JSON Schema. A client's schema may be wrong in any way."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from router.text.conversation import Schema

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
)
DEFINITIONS = ("$defs", "definitions")

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_ALL_TYPES = frozenset({*_TYPES.values(), "object"})
_MAX_VISITS = 256  # references may loop


class PlainString(NamedTuple):
    """A schema whose values can be written without quotes."""

    nullable: bool
    choices: list[str] | None
    min_chars: int
    max_chars: int | None


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "object")


def nested(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        yield level
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]


def references(schema: Any) -> list[str]:
    found = (each.get("$ref") for level in nested(schema) for each in level if isinstance(each, dict))
    return [reference for reference in found if isinstance(reference, str)]


def aliases(reference: str, root: Schema) -> Iterator[str]:
    """The references that this one leads to before any character of a value is written."""
    pending = [_target(reference, root)]
    while pending:
        if isinstance(schema := pending.pop(), dict):
            if isinstance(further := schema.get("$ref"), str):
                yield further
            for options in map(schema.get, ("anyOf", "oneOf", "allOf")):
                pending += options if isinstance(options, list) else []


def resolved(schema: Any, root: Schema) -> Any:
    """What it points at, if it is only a reference."""
    for _ in range(_MAX_VISITS):
        if not isinstance(schema, dict) or schema.keys() - ANNOTATIONS - {*DEFINITIONS} != {"$ref"}:
            break
        schema = _target(schema["$ref"], root)
    return schema


def properties_of(root: Schema) -> Schema:
    schema = resolved(root, root)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have, with integers among the numbers."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_VISITS):
        if not pending:
            break
        match pending.pop():
            case {"type": str(name)}:
                types.add("number" if name == "integer" else name)
            case {"type": list(names)}:
                pending += [{"type": name} for name in names]
            case {"enum": list(values)}:
                types.update(map(json_type, values))
            case {"const": value}:
                types.add(json_type(value))
            case {"$ref": reference}:
                pending.append(_target(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options
            case _:
                return set(_ALL_TYPES)
    return types


def plain_string(schema: Any, root: Schema) -> PlainString | None:
    rules, nullable = _rules(schema, root), False
    match rules:
        case {"anyOf": [other, {"type": "null"}] | [{"type": "null"}, other], **rest} if not rest:
            rules, nullable = _rules(other, root), True
        case {"type": ["string", "null"] | ["null", "string"]} if not rules.keys() & {"enum", "const"}:
            rules, nullable = rules | {"type": "string"}, True
    match rules:
        case {"type": "string", **lengths} if lengths.keys() <= {"minLength", "maxLength"}:
            if all(type(length) is int and length >= 0 for length in lengths.values()):
                return PlainString(nullable, None, lengths.get("minLength", 0), lengths.get("maxLength"))
        case {"enum": list(choices), **rest} if choices and rest in ({}, {"type": "string"}):
            if all(isinstance(choice, str) and "\n" not in choice for choice in choices):
                return PlainString(nullable, choices, 0, None)
        case {"const": str(choice), **rest} if "\n" not in choice and rest in ({}, {"type": "string"}):
            return PlainString(nullable, [choice], 0, None)
    return None


def _rules(schema: Any, root: Schema) -> Schema:
    schema = resolved(schema, root)
    return (
        {key: rule for key, rule in schema.items() if key not in ANNOTATIONS} if type(schema) is dict else {}
    )


def _target(reference: object, root: Schema) -> Any:
    target: Any = root
    for step in str(reference).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
