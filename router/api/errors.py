"""Why a request failed, apart from how each API writes that down."""

import logging
import traceback
from collections.abc import Mapping

from router.generation import JobError
from router.text.errors import PromptError, PromptTooLongError

logger = logging.getLogger(__name__)

_JOB_ERRORS = {
    "invalid": (400, "invalid_request"),
    "overloaded": (429, "overloaded"),
    "unavailable": (503, "unavailable"),
    "failed": (500, "generation_failed"),
}


class ApiError(Exception):
    """The message is for the client. `code` comes from a fixed set, and `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = 1

    @property
    def headers(self) -> Mapping[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": str(self.retry_after_s)} if self.status in (429, 503) else {}


class ShuttingDownError(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "shutting_down", "This router is shutting down. Send the request again.")

    @property
    def headers(self) -> Mapping[str, str]:
        return {**super().headers, "connection": "close"}  # so that the retry may reach another router


class ContextError(ApiError):
    def __init__(self, cause: PromptTooLongError) -> None:
        super().__init__(400, "context_length_exceeded", str(cause))
        self.tokens, self.max_context = cause.tokens, cause.max_context


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case JobError():
            failure = ApiError(*_JOB_ERRORS[error.kind], str(error))
            failure.retry_after_s = error.retry_after_s
            return failure
        case PromptTooLongError():
            return ContextError(error)
        case PromptError():
            return ApiError(400, "invalid_prompt", str(error), error.param)
    # An exception's own message may quote the prompt.
    stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("A request failed with a %s, raised at:\n%s", type(error).__name__, stack)
    return ApiError(
        500, "internal_error", f"The router hit a {type(error).__name__}. Its log has the details."
    )
