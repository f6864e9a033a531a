"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from ekiden.config.schema import Config
from router.api.auth import RequireKey
from router.api.errors import ApiError, as_api_error
from router.api.exchange import Exchange, Service
from router.api.metrics import ApiMetrics
from router.api.openai.chat import CHAT
from router.api.openai.completions import COMPLETIONS
from router.api.openai.errors import error_response
from router.api.targets import TargetRules
from router.generation import Backend
from router.text.model_text import ModelText


def create_app(backend: Backend, text: ModelText, config: Config, registry: CollectorRegistry) -> FastAPI:
    service = Service(backend, text, config.name, TargetRules(config), ApiMetrics(registry))
    app = FastAPI(title="Ekiden", openapi_url=None)  # FastAPI's documentation pages load outside assets
    if config.api_keys or config.admin_key:
        app.add_middleware(RequireKey, api_keys=config.api_keys, admin_key=config.admin_key)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    _add_model_routes(app, service)
    _add_operator_routes(app, service, registry)
    return app


def _add_model_routes(app: FastAPI, service: Service) -> None:
    created = int(time.time())

    def model_card() -> dict[str, object]:
        backend = service.backend
        return {
            "id": service.model_name,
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


def _add_operator_routes(app: FastAPI, service: Service, registry: CollectorRegistry) -> None:
    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        service.check_ready()
        return JSONResponse({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/cluster")
    async def cluster() -> Response:
        return JSONResponse({"workers": service.backend.describe_workers()})

    @app.post("/admin/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        workers = service.backend.describe_workers()
        if all(worker["id"] != worker_id for worker in workers):
            raise ApiError(404, "not_found", f"There is no worker `{worker_id}`.")
        if not any(w["id"] != worker_id and (w["role"], w["state"]) == ("decode", "ready") for w in workers):
            raise ApiError(409, "last_worker", "No other decode worker is ready to take over.")
        service.backend.drain(worker_id)
        return JSONResponse({"status": "draining"})


async def _explain(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    code = error.detail.lower().replace(" ", "_")
    message = f"{error.detail}: {request.method} {request.url.path}"
    response = error_response(ApiError(error.status_code, code, message))
    response.headers.update(error.headers or {})
    return response
