"""What whole replies look like, for the type checker and the OpenAPI description."""

from typing import Literal, NotRequired, TypeAlias

from typing_extensions import TypedDict

from router.api.body import JsonObject
from router.api.openai.shapes import CachedTokens, ReasoningTokens

Status: TypeAlias = Literal["in_progress", "completed", "incomplete", "failed"]


class OutputItem(TypedDict):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    status: Status
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[JsonObject]]
    summary: NotRequired[list[JsonObject]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class InputDetails(CachedTokens):
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponseObject(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    store: Literal[False]
    output: list[OutputItem]
    usage: ResponseUsage | None
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
