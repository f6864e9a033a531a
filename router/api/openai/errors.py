"""OpenAI's error object, which also serves the routes that belong to no API."""

import orjson
from starlette.responses import Response

from router.api.errors import ApiError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_json(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "invalid_request_error")
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return orjson.dumps({"error": fields})


def error_response(error: ApiError) -> Response:
    return Response(error_json(error), error.status, error.headers, "application/json")
