"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from router.api.auth import RequireKey
from router.api.errors import ApiError, as_api_error
from router.api.exchange import Exchange
from router.api.openai.chat import CHAT
from router.api.openai.completions import COMPLETIONS
from router.api.openai.errors import error_response
from router.api.operators import add_operator_routes
from router.api.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Ekiden", openapi_url=None)  # FastAPI's documentation pages load outside assets
    app.add_middleware(RequireKey, current_keys=lambda: service.keys)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    _add_model_routes(app, service)
    add_operator_routes(app, service)
    return app


def _add_model_routes(app: FastAPI, service: Service) -> None:
    created = int(time.time())

    def model_card() -> dict[str, object]:
        backend = service.backend
        return {
            "id": service.config.name,
            "object": "model",
            "created": created,
            "owned_by": "ekiden",
            "max_model_len": backend.max_context if backend.unready_reason is None else None,
        }

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, CHAT)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(service, COMPLETIONS)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(model_card())


async def _explain(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    code = error.detail.lower().replace(" ", "_")
    message = f"{error.detail}: {request.method} {request.url.path}"
    response = error_response(ApiError(error.status_code, code, message))
    response.headers.update(error.headers or {})
    return response
