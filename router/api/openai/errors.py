"""OpenAI's error object, which also serves the routes that belong to no API."""

import orjson
from typing_extensions import TypedDict

from router.api.errors import ApiError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class OpenAiError(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class OpenAiRefusal(TypedDict):
    error: OpenAiError


def error_fields(error: ApiError) -> OpenAiError:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def error_json(error: ApiError) -> bytes:
    return orjson.dumps(OpenAiRefusal(error=error_fields(error)))
