"""From a JSON body to checked fields, with errors that name the field."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from router.api.errors import ApiError


class Fields(BaseModel):
    """A JSON object in which null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, hide_input_in_errors=True)

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that would change the output but are not built, each with its values that change nothing."""

    def __repr_args__(self) -> Iterable[tuple[str, object]]:
        return ()  # prompts stay out of reprs

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            if name in cls.unsupported and not _is_among(value, cls.unsupported[name]):
                raise PydanticCustomError("unsupported", "not supported", {"field": name})
        return given


def _is_among(value: object, neutral: tuple[object, ...]) -> bool:
    """In Python 0 equals False, but `logprobs: 0` asks for something and `logprobs: false` does not."""
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral)


_F = TypeVar("_F", bound=Fields)


def parse_body(body: bytes, kind: type[_F]) -> _F:
    try:
        fields = from_json(body)
    except ValueError as error:
        hint = " Text must not hold half of a surrogate pair." if "hex escape" in str(error) else ""
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.{hint}") from error
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _first_problem(error) from error


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    if problem["type"] == "unsupported":
        param = _path(*problem["loc"], problem["ctx"]["field"])
        message = f"`{param}` is not supported, and ignoring it would change the reply. Leave it out."
        return ApiError(400, "unsupported_parameter", message, param)
    param = _path(*problem["loc"])
    subject = f"`{param}`" if param else "The body"
    message = f"{subject}: {problem['msg'].removeprefix('Value error, ')}."
    return ApiError(400, "invalid_value", message, param or None)


def _path(*steps: int | str) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
