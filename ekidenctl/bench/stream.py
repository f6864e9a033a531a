"""The server-sent events of one streamed completion."""

from dataclasses import dataclass

import orjson

from ekidenctl.client import error_message

_MAX_LINE_BYTES = 1 << 20


class StreamError(Exception):
    """The reply was not finished. Other requests go on."""


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


class EventReader:
    def __init__(self) -> None:
        self._rest = b""
        self.finished = False
        self.usage: Usage | None = None

    def feed(self, data: bytes) -> int:
        """How many chunks of the reply these bytes complete. Each stands for at least one token."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > _MAX_LINE_BYTES:
            raise StreamError("a line of the stream is over 1 MiB")
        chunks = 0
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"[DONE]", b""):
                try:
                    chunks += self._read(event)
                except (ValueError, TypeError, LookupError, AttributeError):
                    raise StreamError(f"an event is not a completion chunk: {event[:100]!r}") from None
        return chunks

    def _read(self, event: bytes) -> bool:
        chunk = orjson.loads(event)
        if chunk.get("error"):
            raise StreamError(error_message(event))
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = Usage(
                int(usage["prompt_tokens"]), int(usage["completion_tokens"]), cached and int(cached)
            )
        if not (choices := chunk.get("choices")):
            return False
        if choices[0].get("finish_reason"):
            self.finished = True
            return True  # the last tokens may have no text
        return bool(choices[0]["text"])
