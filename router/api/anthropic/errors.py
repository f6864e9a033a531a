"""Anthropic's error object and statuses."""

from typing import Literal

import orjson
from typing_extensions import TypedDict

from router.api.errors import ApiError, ContextError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    529: "overloaded_error",
}


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicRefusal(TypedDict):
    type: Literal["error"]
    error: AnthropicError


def status(error: ApiError) -> int:
    return 529 if error.status == 503 else error.status


def error_json(error: ApiError) -> bytes:
    message = str(error)
    if isinstance(error, ContextError):  # Claude Code looks for these words, and then compacts its history
        message = f"prompt is too long: {error.tokens} tokens > {error.max_context - 1} maximum"
    kind = _TYPES.get(status(error), "invalid_request_error")
    return orjson.dumps(AnthropicRefusal(type="error", error={"type": kind, "message": message}))
