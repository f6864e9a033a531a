"""What whole replies look like, for the type checker and the OpenAPI description."""

from typing import Literal, TypeAlias

from typing_extensions import TypedDict

from router.api.body import JsonObject

StopReason: TypeAlias = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class WrittenText(TypedDict):
    type: Literal["text"]
    text: str


class WrittenThinking(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class WrittenToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


WrittenBlock: TypeAlias = WrittenText | WrittenThinking | WrittenToolUse


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int  # those that no cache had
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Ending(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AssistantMessage(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[WrittenBlock]
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int
