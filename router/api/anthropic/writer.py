"""`/v1/messages`: the reply."""

from collections.abc import Sequence
from typing import ClassVar

import orjson
from pydantic_core import to_json

from router.api.anthropic.errors import error_json
from router.api.anthropic.shapes import AssistantMessage, Ending, MessageUsage, StopReason, WrittenBlock
from router.api.blocks import Block, BlockWriter
from router.api.choice import Delta
from router.api.dialect import named_event, new_id
from router.api.errors import ApiError
from router.api.reply import Usage

_SIGNATURE = "ekiden"  # clients drop thinking that has none. It proves nothing, and is never read.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


def _event(kind: str, **fields: object) -> bytes:
    return named_event(kind, orjson.dumps({"type": kind, **fields}))


class MessageWriter(BlockWriter):
    keep_alive: ClassVar[bytes] = _event("ping")

    def __init__(self, model_name: str, max_tokens: int) -> None:
        super().__init__()
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._blocks: list[Block] = []

    def whole(self, choices: Sequence[Delta], usage: Usage) -> bytes:
        self.event(choices[0])
        message = self._message([_written(block, _SIGNATURE) for block in self._blocks], usage)
        return to_json(message, inf_nan_mode="null")  # orjson refuses integers past 64 bits

    def first_event(self, usage: Usage) -> bytes:
        return _event("message_start", message=self._message([], usage))

    def last_event(self, usage: Usage) -> bytes:
        return _event("message_delta", delta=self._why(usage), usage=_usage(usage)) + _event("message_stop")

    def error_event(self, error: ApiError) -> bytes:
        return named_event("error", error_json(error))

    def _open(self, block: Block) -> bytes:
        self._blocks.append(block)
        return _event("content_block_start", index=block.index, content_block=_written(block, ""))

    def _grow(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _close(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return _event("content_block_delta", index=block.index, delta=signature) + stop

    def _message(self, content: list[WrittenBlock], usage: Usage) -> AssistantMessage:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": content,
            **self._why(usage),
            "usage": _usage(usage),
        }

    def _why(self, usage: Usage) -> Ending:
        ending, reached_limit = self._ending, usage.completion_tokens >= self._max_tokens
        reasons: dict[str | None, StopReason] = {
            "stop": "stop_sequence" if ending.stop_string else "end_turn",
            "tool_calls": "tool_use",
            "length": "max_tokens" if reached_limit else "model_context_window_exceeded",
        }
        return {"stop_reason": reasons.get(ending.finish), "stop_sequence": ending.stop_string or None}


def _written(block: Block, signature: str) -> WrittenBlock:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "tool_use", "id": new_id("toolu_"), "name": block.tool, "input": block.arguments}


def _usage(usage: Usage) -> MessageUsage:
    """The three counts of input add up to the prompt. Caching is not asked for, so none counts as written."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
