"""Which API's form an error takes. The path and headers alone decide, so any layer can tell."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from router.api.anthropic import errors as anthropic
from router.api.errors import ApiError
from router.api.openai import errors as openai


def error_response(error: ApiError, scope: Scope) -> Response:
    path = scope["path"]
    if path.startswith("/v1/messages") or (
        path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    ):
        return Response(
            anthropic.error_json(error), anthropic.status(error), error.headers, "application/json"
        )
    return Response(openai.error_json(error), error.status, error.headers, "application/json")
