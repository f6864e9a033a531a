"""The OpenAPI description. Routes read their own bodies, so FastAPI knows only their paths."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from router.api.anthropic.errors import AnthropicRefusal
from router.api.anthropic.messages import CountRequest, MessagesRequest
from router.api.anthropic.shapes import AssistantMessage, TokenCount
from router.api.auth import PROBES
from router.api.body import JsonObject
from router.api.models import ModelCard, ModelList
from router.api.openai.chat import ChatRequest
from router.api.openai.completions import TextRequest
from router.api.openai.errors import OpenAiRefusal
from router.api.openai.shapes import ChatCompletion, TextCompletion
from router.api.responses.request import ResponsesRequest
from router.api.responses.shapes import ResponseObject

_GENERATING = {
    "/v1/chat/completions": (ChatRequest, ChatCompletion),
    "/v1/completions": (TextRequest, TextCompletion),
    "/v1/responses": (ResponsesRequest, ResponseObject),
    "/v1/messages": (MessagesRequest, AssistantMessage),
}
_BODIES: dict[str, tuple[Any, Any]] = {
    **_GENERATING,
    "/v1/messages/count_tokens": (CountRequest, TokenCount),
    "/v1/models": (None, ModelList),
    "/v1/models/{name}": (None, ModelCard),
}
_NOT_JSON = {"/": "text/html", "/metrics": "text/plain"}
_TARGET_HEADERS = {
    "x-ekiden-class": {"type": "string", "examples": ["default", "batch"]},
    "x-ekiden-ttft-ms": {"type": "number", "exclusiveMinimum": 0},
    "x-ekiden-tpot-ms": {"type": "number", "exclusiveMinimum": 0},
}
_EVENT = {
    "description": "One server-sent event. Its data is JSON in the API's own form, or `[DONE]`.",
    "type": "object",
    "properties": {"event": {"type": "string"}, "data": {"type": "string"}},
    "required": ["data"],
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(app: FastAPI) -> JsonObject:
    kinds = [OpenAiRefusal, AnthropicRefusal, *(kind for pair in _BODIES.values() for kind in pair if kind)]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    description = get_openapi(title=app.title, version=version("ekiden"), routes=app.routes)
    description["components"] = {"schemas": definitions["$defs"], "securitySchemes": _KEYS}
    for path, operations in description["paths"].items():
        for operation in operations.values():
            operation |= _operation(path, schemas)
    return description


def _operation(path: str, schemas: dict[Any, JsonObject]) -> JsonObject:
    request, reply = _BODIES.get(path, (None, None))
    content = _json(schemas[reply] if reply else {"type": "object"})
    refusal = _json(schemas[AnthropicRefusal if path.startswith("/v1/messages") else OpenAiRefusal])
    if path in _NOT_JSON:
        content = {_NOT_JSON[path]: {"schema": {"type": "string"}}}
    if path == "/":
        refusal |= content
    operation: JsonObject = {
        "responses": {
            "200": {"description": "The reply.", "content": content},
            "default": {"description": "An error.", "content": refusal},
        }
    }
    if path not in PROBES:
        operation["security"] = [*({name: []} for name in _KEYS), {}]  # none, if the config has no keys
    if request:
        operation["requestBody"] = {"required": True, "content": _json(schemas[request])}
    if path in _GENERATING:
        content["text/event-stream"] = {"schema": _EVENT}
        operation["parameters"] = [
            {"name": name, "in": "header", "schema": schema} for name, schema in _TARGET_HEADERS.items()
        ]
    return operation


def _json(schema: JsonObject) -> JsonObject:
    return {"application/json": {"schema": schema}}
