"""`/v1/responses`: the reply."""

import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import ClassVar

import orjson

from router.api.blocks import Block, BlockWriter
from router.api.body import JsonObject
from router.api.choice import Delta
from router.api.dialect import COMMENT, named_event, new_id
from router.api.errors import ApiError
from router.api.openai.errors import error_fields
from router.api.reply import Usage
from router.api.responses.shapes import OutputItem, ResponseObject, ResponseUsage, Status
from router.api.responses.tools import FREE_TEXT, Origin

# By the type of an item: the name of its `.delta` and `.done` events, and the fields that both have.
_EVENTS: dict[str, tuple[str, JsonObject]] = {
    "message": ("response.output_text", {"content_index": 0, "logprobs": []}),
    "reasoning": ("response.reasoning_text", {"content_index": 0}),
    "function_call": ("response.function_call_arguments", {}),
    "custom_tool_call": ("response.custom_tool_call_input", {}),
}


class ResponseWriter(BlockWriter):
    keep_alive: ClassVar[bytes] = COMMENT

    def __init__(self, model_name: str, echo: bytes, origins: Mapping[str, Origin]) -> None:
        """`echo` is a JSON object, of the request's settings that a response repeats."""
        super().__init__()
        self._echo = echo
        self._origins = origins
        self._numbers = count()
        self._is_announced = False
        self._items: list[OutputItem] = []
        self._response: ResponseObject = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "store": False,
            "output": self._items,
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }

    def whole(self, choices: Sequence[Delta], usage: Usage) -> bytes:
        self.event(choices[0])
        self._conclude(usage)
        return self._snapshot()

    def first_event(self, usage: Usage) -> bytes:
        self._is_announced = True
        return self._news("response.created") + self._news("response.in_progress")

    def last_event(self, usage: Usage) -> bytes:
        return self._news(f"response.{self._conclude(usage)}")

    def error_event(self, error: ApiError) -> bytes:
        """Codex looks for `response.failed`. OpenAI's client passes that on, and raises at `error`."""
        events = b"" if self._is_announced else self.first_event(Usage())
        if self._items and self._items[-1]["status"] == "in_progress":
            self._items[-1]["status"] = "incomplete"
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._response["status"], self._response["error"] = "failed", {"code": code, "message": str(error)}
        failure = {
            "code": error.code,
            "message": str(error),
            "param": error.param,
            "error": error_fields(error),
        }
        return events + self._news("response.failed") + self._event("error", failure)

    def _open(self, block: Block) -> bytes:
        self._items.append(item := self._new_item(block))
        events = self._event("response.output_item.added", {"output_index": block.index, "item": item})
        if "content" in item:
            events += self._part_event("response.content_part.added", block)
        return events

    def _grow(self, block: Block, text: str) -> bytes:
        if self._items[-1]["type"] == "custom_tool_call":
            return b""  # its text is inside JSON, and goes out whole
        return self._text_event(".delta", "delta", text)

    def _close(self, block: Block) -> bytes:
        item, text = self._items[-1], block.text
        item["status"] = "incomplete" if block.is_cut else "completed"
        if item["type"] == "function_call":
            item["arguments"] = text
            events = self._text_event(".done", "arguments", text, name=item["name"])
        elif item["type"] == "custom_tool_call":
            written = block.arguments.get(FREE_TEXT)
            item["input"] = text = written if isinstance(written, str) else text
            events = self._text_event(".delta", "delta", text) + self._text_event(".done", "input", text)
        else:
            item["content"] = [_part(block)]
            events = self._text_event(".done", "text", text)
            events += self._part_event("response.content_part.done", block)
        return events + self._event("response.output_item.done", {"output_index": block.index, "item": item})

    def _new_item(self, block: Block) -> OutputItem:
        status: Status = "in_progress"
        if block.kind == "content":
            return {
                "id": new_id("msg_"),
                "type": "message",
                "status": status,
                "role": "assistant",
                "content": [],
            }
        if block.kind == "reasoning":
            return {"id": new_id("rs_"), "type": "reasoning", "status": status, "summary": [], "content": []}
        origin = self._origins.get(block.tool) or Origin(block.tool)
        item: OutputItem
        if origin.is_custom:
            item = {"id": new_id("ctc_"), "type": "custom_tool_call", "status": status, "input": ""}
        else:
            item = {"id": new_id("fc_"), "type": "function_call", "status": status, "arguments": ""}
        item["call_id"], item["name"] = new_id("call_"), origin.name
        if origin.namespace:
            item["namespace"] = origin.namespace
        return item

    def _conclude(self, usage: Usage) -> Status:
        response, is_cut = self._response, self._ending.finish == "length"
        response["status"] = "incomplete" if is_cut else "completed"
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        response["usage"] = _usage(usage)
        return response["status"]

    def _snapshot(self) -> bytes:
        return orjson.dumps(self._response)[:-1] + b"," + self._echo[1:]

    def _news(self, kind: str) -> bytes:
        return self._event(kind, {"response": orjson.Fragment(self._snapshot())})

    def _text_event(self, stage: str, key: str, text: str, **more: str) -> bytes:
        item = self._items[-1]
        name, fields = _EVENTS[item["type"]]
        place = len(self._items) - 1
        return self._event(
            name + stage, {"item_id": item["id"], "output_index": place, key: text, **fields, **more}
        )

    def _part_event(self, kind: str, block: Block) -> bytes:
        place = {"item_id": self._items[-1]["id"], "output_index": block.index, "content_index": 0}
        return self._event(kind, {**place, "part": _part(block)})

    def _event(self, kind: str, fields: JsonObject) -> bytes:
        return named_event(
            kind, orjson.dumps({"type": kind, "sequence_number": next(self._numbers), **fields})
        )


def _part(block: Block) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> ResponseUsage:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
