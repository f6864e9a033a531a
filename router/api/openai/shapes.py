"""What whole replies look like, for the type checker and the OpenAPI description."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from router.api.choice import Finish


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class _Envelope(TypedDict):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class ScoredToken(TypedDict):
    token: str
    bytes: list[int]
    logprob: float


class ChosenToken(ScoredToken):
    top_logprobs: list[ScoredToken]


class ChatLogprobs(TypedDict):
    content: list[ChosenToken]
    refusal: None


class WrittenFunction(TypedDict):
    name: str
    arguments: str


class WrittenCall(TypedDict):
    id: str
    type: Literal["function"]
    function: WrittenFunction


class WrittenMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[WrittenCall]]


class ChatChoice(TypedDict):
    index: int
    message: WrittenMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Finish | None


class TextCompletion(_Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]
