"""The one conversation that every API is translated to, and what it asks of the reply."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic_core import from_json

Schema: TypeAlias = dict[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: str | dict[str, Any]  # as text it may be cut off, or no JSON at all
    id: str = ""


class Message(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""  # the call that a tool's message answers


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False  # its arguments must fit `parameters`
    listed: bool = True  # if not, a message describes it, so that adding it keeps the prompt's start


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # the tools that may be called; None is all of them
    parallel: bool = True


@dataclass(frozen=True, slots=True, repr=False)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009
    reply_schema: Schema | None = None  # the reply's content is JSON that fits this
    template_arguments: Mapping[str, object] = field(default_factory=dict)
    continues_last: bool = False  # the last message is the assistant's, and the reply goes on from it


def parse_arguments(text: str, *, may_be_cut: bool = True) -> dict[str, Any]:
    """A call's arguments in their order, or as much as was written. What is no object is kept as text."""
    if not text.strip():
        return {}
    value = None
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        # A partial parse stops at other mistakes too: it would read {"run": "echo "a""} as `echo `.
        if may_be_cut and str(error).startswith("EOF"):
            with suppress(ValueError):
                value = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    return value if isinstance(value, dict) else {"arguments": text}
