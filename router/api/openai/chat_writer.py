"""`/v1/chat/completions`: the reply."""

from collections.abc import Sequence

from router.api.choice import Delta
from router.api.dialect import new_id
from router.api.logprobs import Position, Scored
from router.api.openai.shapes import ChatChoice, ChatLogprobs, ScoredToken, WrittenCall, WrittenMessage
from router.api.openai.writer import CompletionWriter

_OPENING: dict[str, object] = {"role": "assistant", "content": ""}


class ChatWriter(CompletionWriter):
    """Reasoning goes under two names, because clients know one or the other."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_name: str, *, include_usage: bool, scored: bool) -> None:
        super().__init__(model_name, include_usage=include_usage, scored=scored)
        self._calls: list[int] = []  # how many, for each choice that has had a chunk

    def event(self, delta: Delta) -> bytes:
        """A chunk for each piece. The last has the log-probabilities and the finish."""
        index, events = delta.index, b""
        opens = index >= len(self._calls)
        if len(delta.pieces) == 1 and not (opens or delta.finish or delta.logprobs):  # nearly every token
            return self._change(index, self._describe(index, *delta.pieces[0]))
        while index >= len(self._calls):
            # OpenAI's client takes choices to appear in order, and counts their first chunks' scores twice.
            if index > len(self._calls) or delta.logprobs:
                events += self._change(len(self._calls), _OPENING)
            self._calls.append(0)
        changes = [self._describe(index, kind, text) for kind, text in delta.pieces]
        if opens and not delta.logprobs:
            changes[:1] = [{"role": "assistant"} | changes[0] if changes else _OPENING]
        if not (changes or delta.finish):
            return events
        last = changes.pop() if changes else {}
        for change in changes:
            events += self._change(index, change)
        logprobs = _logprobs(delta.logprobs) if delta.logprobs else None
        return events + self._chunk(
            {"index": index, "delta": last, "logprobs": logprobs, "finish_reason": delta.finish}
        )

    def _change(self, index: int, change: dict[str, object]) -> bytes:
        return self._chunk({"index": index, "delta": change, "logprobs": None, "finish_reason": None})

    def _describe(self, index: int, kind: str, text: str) -> dict[str, object]:
        if kind == "content":
            return {"content": text}
        if kind == "reasoning":
            return {"reasoning": text, "reasoning_content": text}
        self._calls[index] += kind == "call"
        call = _call(text) if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _whole_choice(self, choice: Delta) -> ChatChoice:
        content = "".join(text for kind, text in choice.pieces if kind == "content")
        message: WrittenMessage = {"role": "assistant", "content": content, "refusal": None}
        for kind, text in choice.pieces:
            if kind == "reasoning":
                message["reasoning"] = message["reasoning_content"] = text
            elif kind == "call":
                message.setdefault("tool_calls", []).append(_call(text))
                message["content"] = content or None
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] = text
        logprobs = _logprobs(choice.logprobs) if self._scored else None
        return {
            "index": choice.index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": choice.finish,
        }


def _call(name: str) -> WrittenCall:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


def _logprobs(positions: Sequence[Position]) -> ChatLogprobs:
    return {
        "content": [{**_token(chosen), "top_logprobs": list(map(_token, top))} for chosen, top in positions],
        "refusal": None,
    }


def _token(scored: Scored) -> ScoredToken:
    return {"token": scored.text, "bytes": list(scored.spelling), "logprob": scored.logprob}
