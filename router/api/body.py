"""From a JSON body to checked fields, with errors that name the field."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from router.api.errors import ApiError
from router.api.limits import MAX_MESSAGES, MAX_NESTING

_QUOTED_CHARS = 64

_T = TypeVar("_T")
Many: TypeAlias = Annotated[list[_T], Field(max_length=MAX_MESSAGES, fail_fast=True)]
Tagged: TypeAlias = Annotated[_T, Field(discriminator="type")]
JsonObject: TypeAlias = dict[str, Any]


class Part(BaseModel):
    """A JSON object whose unknown fields are ignored. A body may have thousands, so no Python checks them.

    A field whose type is `None` names something that is not supported.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, hide_input_in_errors=True)

    def __repr_args__(self) -> Iterable[tuple[str, object]]:
        return ()  # prompts stay out of reprs


def _describe_screening(schema: JsonObject, kind: type["Fields"]) -> None:
    for name, described in schema["properties"].items():
        if name not in schema.get("required", ()):
            schema["properties"][name] = {"anyOf": [described, {"type": "null"}]}
    for name, neutral in kind.unsupported.items():
        schema["properties"][name] = {"enum": [*neutral, None], "description": "Not supported."}


class Fields(Part):
    """An object of options, in which null means absent."""

    model_config = ConfigDict(json_schema_extra=_describe_screening)

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that would change the output but are not built, each with its values that change nothing.

    A subclass that declares one of them as a field supports it.
    """

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.unsupported = {
            name: same for name, same in cls.unsupported.items() if name not in cls.model_fields
        }

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(given.keys() & cls.unsupported.keys()):
            if not _is_among(given[name], cls.unsupported[name]):
                raise PydanticCustomError("unsupported", "not supported", {"field": name})
        return given


def _is_among(value: object, neutral: tuple[object, ...]) -> bool:
    """In Python 0 equals False, but in JSON it does not."""
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral)


_F = TypeVar("_F", bound=Fields)


def parse_body(body: bytes, kind: type[_F]) -> _F:
    try:
        fields = from_json(body, cache_strings="keys")
    except ValueError as error:
        hint = " Text must not hold half of a surrogate pair." if "hex escape" in str(error) else ""
        hint += f" It may be nested {MAX_NESTING} deep." if "recursion" in str(error) else ""
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.{hint}") from error
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False), fields) from error


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"`{param}`: {problem}.", param)


def unsupported(param: str, advice: str = "Leave it out") -> ApiError:
    message = f"`{param}` is not supported, and ignoring it would change the reply. {advice}."
    return ApiError(400, "unsupported_parameter", message, param)


def _explain(problems: list[ErrorDetails], body: object) -> ApiError:
    """A union gives a problem for each of its forms. The deepest is in the form that the client meant."""
    paths = [_path(problem, body) for problem in problems]
    kinds = [path for path in paths if path[-1:] == ["type"]]
    path = max(kinds or paths, key=len)
    there = [problem for problem, other in zip(problems, paths, strict=True) if other == path]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:_QUOTED_CHARS]}" for step in path)[1:]
    first, context = there[0], there[0].get("ctx", {})
    if first["type"] in ("unsupported", "none_required"):
        return unsupported(param)
    if kinds and first["type"] in ("union_tag_invalid", "literal_error"):
        kind = str(context.get("tag", first["input"]))[:_QUOTED_CHARS]
        known = context.get("expected_tags") or context["expected"]
        message = f"`{param}`: `{kind}` is not supported here, only {known}."
        return ApiError(400, "unsupported_parameter", message, param)
    text = "; or ".join(dict.fromkeys(map(_wording, there))).replace("; or Input should be", ", or")
    return invalid(param, text) if param else ApiError(400, "invalid_value", f"The body: {text}.")


def _wording(problem: ErrorDetails) -> str:
    if problem["type"] in ("model_type", "model_attributes_type", "dict_type"):
        return "Input should be an object"
    if problem["type"] == "union_tag_not_found":
        return "Input should be an object with a `type`"
    return problem["msg"].removeprefix("Value error, ")


def _path(problem: ErrorDetails, node: Any) -> list[int | str]:
    """The keys and indexes that lead to a problem, without the names that pydantic gives to unions' forms."""
    steps, path = problem["loc"], []
    for step, following in zip_longest(steps, steps[1:]):
        is_index = isinstance(node, list) and isinstance(step, int)
        is_key = isinstance(node, dict) and step in node
        if is_key and step == node.get("type") and following and following in node:
            continue  # as in {"type": "text", "text": 4}, where the form has the name of a key
        if is_index or is_key:
            path.append(step)
            node = node[step]
        elif following is None and problem["type"] == "missing":
            path.append(step)
    if problem["type"] == "unsupported":
        return [*path, problem["ctx"]["field"]]
    return [*path, "type"] if problem["type"] == "union_tag_invalid" else path
