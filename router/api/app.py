"""The routes."""

import asyncio
from functools import cache

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.api.anthropic.messages import MESSAGES, CountRequest
from router.api.anthropic.shapes import TokenCount
from router.api.auth import RequireKey, tenant_of
from router.api.body import parse_body
from router.api.description import describe
from router.api.errors import ApiError, as_api_error
from router.api.exchange import Exchange
from router.api.intake import read_body
from router.api.limits import MAX_COUNTED_TOKENS
from router.api.models import add_model_routes
from router.api.openai.chat import CHAT
from router.api.openai.completions import COMPLETIONS
from router.api.operators import add_operator_routes
from router.api.refusals import error_response
from router.api.responses.request import RESPONSES
from router.api.service import Service
from router.api.stream import SERVER_SEND
from router.text.errors import PromptError


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVER_SEND] = send
        await super().__call__(scope, receive, send)


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load outside assets.
    app = _App(title="Ekiden", openapi_url=None, redirect_slashes=False)
    app.add_middleware(RequireKey, current_keys=lambda: service.keys)
    for kind in (ApiError, PromptError, ClientDisconnect, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    _add_generating_routes(app, service)
    add_model_routes(app, service)
    add_operator_routes(app, service)
    description = cache(lambda: describe(app))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        """This description."""
        return JSONResponse(await asyncio.to_thread(description))

    return app


def _add_generating_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        """OpenAI's chat completions."""
        return Exchange(service, CHAT)

    @app.post("/v1/completions")
    async def completions() -> Response:
        """OpenAI's text completions."""
        return Exchange(service, COMPLETIONS)

    @app.post("/v1/responses")
    async def responses() -> Response:
        """OpenAI's Responses API. Nothing is stored."""
        return Exchange(service, RESPONSES)

    @app.post("/v1/messages")
    async def messages() -> Response:
        """Anthropic's Messages API."""
        return Exchange(service, MESSAGES)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        """The length of the prompt that /v1/messages would make, even past the model's context."""
        body, tenant = await read_body(request), tenant_of(request.scope)

        def count() -> int:
            fields = parse_body(body, CountRequest)
            service.check_model(fields.model)
            return len(service.text.chat_prompt(fields.conversation(), MAX_COUNTED_TOKENS, tenant).tokens)

        return JSONResponse(TokenCount(input_tokens=await asyncio.to_thread(count)))


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # which nobody reads
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error), request.scope)
    code = error.detail.lower().replace(" ", "_")
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = error_response(ApiError(error.status_code, code, message), request.scope)
    response.headers.update(error.headers or {})
    return response
