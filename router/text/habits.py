"""What a chat template can show and how, learnt by giving it small conversations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from router.text.errors import PromptError
from router.text.template import ChatTemplate, Fields

CallFormat: TypeAlias = Literal["json", "xml", "bare"]

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

# How each format writes the call below, from the start of the assistant's turn.
_FORMATS: dict[CallFormat, str] = {
    "json": r'(?s).*<tool_call>\s*\{"name": "probe0", "arguments": \{"key": "value"\}\}\s*</tool_call>',
    "xml": r"(?s).*<tool_call>\s*<function=probe0>\s*<parameter=key>\nvalue\n</parameter>\s*</function>",
    "bare": r'\{"name": "probe0", "parameters": \{"key": "value"\}\}',
}
_KEY = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe0", "description": "PURPOSE", "parameters": _KEY}}]
_SYSTEM = {"role": "system", "content": "RULES"}
_USER = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}
_RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "000000000"}


@dataclass(frozen=True, slots=True)
class Habits:
    calls: CallFormat | None  # None if it cannot show tools, calls and results, or has another format
    parallel_calls: bool
    text_with_calls: bool
    first_system: bool
    later_system: bool  # shown in its place, so that the prompt's start stays as it was
    reasons: bool
    sample: str  # a short conversation

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        def shown(*messages: Fields, tools: Sequence[Fields] = (), open_reply: bool = True) -> str:
            try:
                return template.render(messages, tools, open_reply=open_reply)
            except PromptError:
                return ""

        asked = shown(_USER, tools=_TOOLS)
        called = shown(_USER, _calling(1), _RESULT, tools=_TOOLS)
        turn = called[called.find("QUESTION") :].removeprefix(asked[asked.find("QUESTION") :])
        formats = (name for name, pattern in _FORMATS.items() if re.match(pattern, turn))
        thought = shown(_USER, _ANSWER | {"reasoning_content": "THOUGHT"}, open_reply=False)
        sample = shown(_USER, _ANSWER, _USER)
        return cls(
            calls=next(formats, None) if "PURPOSE" in asked and "RESULT" in called else None,
            parallel_calls="probe1" in shown(_USER, _calling(2), _RESULT, _RESULT, tools=_TOOLS),
            text_with_calls="ANSWER" in shown(_USER, _calling(1) | _ANSWER, _RESULT, tools=_TOOLS),
            first_system="RULES" in shown(_SYSTEM, _USER),
            later_system="RULES" in shown(_USER, _ANSWER, _SYSTEM, _USER).partition("ANSWER")[2],
            reasons=THINK_CLOSE in thought or THINK_OPEN in sample,
            sample=sample,
        )


def _calling(count: int) -> Fields:
    functions = [{"name": f"probe{index}", "arguments": {"key": "value"}} for index in range(count)]
    calls = [{"id": "000000000", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}
