"""`/v1/models`. One object has the fields of both OpenAI's API and Anthropic's."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from typing_extensions import TypedDict

from router.api.service import Service


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool


def add_model_routes(app: FastAPI, service: Service) -> None:
    created = datetime.now(UTC)

    def card() -> ModelCard:
        backend, name = service.backend, service.config.name
        max_context = backend.max_context if backend.unready_reason is None else None
        return {
            "id": name,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "ekiden",
            "max_model_len": max_context,
            "type": "model",
            "display_name": name,
            "created_at": created.isoformat(timespec="seconds"),
            "lifecycle": "active",
            "max_input_tokens": max_context,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        """The served model, in a list."""
        return JSONResponse(ModelList(object="list", data=[card()], has_more=False))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The served model."""
        service.check_model(name)
        return JSONResponse(card())
