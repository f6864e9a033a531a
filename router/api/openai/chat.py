"""`/v1/chat/completions`."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from router.api.body import Fields, parse_body
from router.api.choice import Delta
from router.api.dialect import Dialect, Writer
from router.api.limits import MAX_MESSAGES
from router.api.openai.errors import error_response
from router.api.openai.options import Options
from router.api.openai.writer import CompletionWriter, choice_fields
from router.api.query import Conversation, Query
from router.text.conversation import Message


class TextPart(Fields):
    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @field_validator("type")
    @classmethod
    def _is_text(cls, kind: str) -> str:
        if kind not in ("text", "refusal"):
            raise ValueError(f"Content of type `{kind}` is not supported, only text")
        return kind


class ChatMessage(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "audio": (),
        "function_call": (),
        "tool_call_id": ("",),
        "tool_calls": ([],),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] = Field([], fail_fast=True, validation_alias=AliasChoices("content", "refusal"))
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> Message:
        content = "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return Message(role, content, self.name, self.reasoning_content)


class ChatRequest(Options):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


class ChatWriter(CompletionWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_name: str, include_usage: bool) -> None:
        super().__init__(model_name, include_usage)
        self._begun: set[int] = set()

    def _whole_choice(self, choice: Delta) -> dict[str, object]:
        return choice_fields(
            choice, "message", {"role": "assistant", "content": choice.text, "refusal": None}
        )

    def _chunk_choice(self, delta: Delta) -> dict[str, object] | None:
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            return choice_fields(delta, "delta", {"role": "assistant", "content": delta.text})
        if delta.text:
            return choice_fields(delta, "delta", {"content": delta.text})
        return choice_fields(delta, "delta", {}) if delta.finish else None


def _read(body: bytes, model_name: str) -> tuple[Query, Writer]:
    request = parse_body(body, ChatRequest)
    conversation = Conversation([message.for_template() for message in request.messages])
    query = request.query([conversation], default_max_tokens=None)
    return query, ChatWriter(model_name, request.stream_options.include_usage)


CHAT = Dialect("chat", _read, error_response)
