"""The envelope that chat and text completions put around their choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import orjson

from router.api.choice import Delta
from router.api.dialect import COMMENT, new_id
from router.api.errors import ApiError
from router.api.openai.errors import error_json
from router.api.openai.shapes import CompletionUsage
from router.api.reply import Usage


class CompletionWriter(ABC):
    keep_alive: ClassVar[bytes] = COMMENT
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, *, include_usage: bool, scored: bool) -> None:
        self._include_usage = include_usage
        self._scored = scored
        self._envelope = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model_name,
        }
        # Chunks differ only in their choice, so the rest is serialised once.
        self._before_choice = b"data: " + orjson.dumps(self._envelope)[:-1] + b',"choices":['
        self._after_choice = b'],"usage":null}\n\n' if include_usage else b"]}\n\n"

    @abstractmethod
    def _whole_choice(self, choice: Delta) -> Mapping[str, object]: ...

    def _chunk(self, choice: Mapping[str, object]) -> bytes:
        return self._before_choice + orjson.dumps(choice) + self._after_choice

    def whole(self, choices: Sequence[Delta], usage: Usage) -> bytes:
        # One at a time, since log-probabilities take several times more memory as objects than as JSON.
        written = [orjson.Fragment(orjson.dumps(self._whole_choice(choice))) for choice in choices]
        content = {"object": self.whole_object, "choices": written, "usage": _usage_fields(usage)}
        return orjson.dumps(self._envelope | content)

    def first_event(self, usage: Usage) -> bytes:
        return b""

    def last_event(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return _event(b"[DONE]")
        chunk = self._envelope | {"choices": [], "usage": _usage_fields(usage)}
        return _event(orjson.dumps(chunk)) + _event(b"[DONE]")

    def error_event(self, error: ApiError) -> bytes:
        """No `[DONE]` follows, so that no client takes this for a normal ending."""
        return _event(error_json(error))


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def _usage_fields(usage: Usage) -> CompletionUsage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
