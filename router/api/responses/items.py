"""The items of a request's `input`."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from pydantic import Discriminator, Field, Tag

from router.api.body import Many, Part, Tagged
from router.api.responses.tools import FREE_TEXT, AnyTool, shown_name
from router.api.transcript import Transcript
from router.text.conversation import Message, ToolCall


class ItemText(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ItemRefusal(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Content: TypeAlias = str | Many[Tagged[ItemText | ItemRefusal]]


class MessageItem(Part):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content | None = None


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: _Content | None = None
    summary: _Content | None = None


class _CallItem(Part):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class _OutputItem(Part):
    call_id: str | None = None
    output: _Content


class FunctionOutputItem(_OutputItem):
    type: Literal["function_call_output"]


class CustomOutputItem(_OutputItem):
    type: Literal["custom_tool_call_output"]


class ToolsItem(Part):
    type: Literal["additional_tools"]
    tools: Many[AnyTool]


def _kind(item: object) -> str | None:
    """A message may leave out its type, and so may a reference to a stored item."""
    if not isinstance(item, dict):
        return None
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


Item: TypeAlias = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CustomOutputItem, Tag("custom_tool_call_output")]
    | Annotated[ToolsItem, Tag("additional_tools")],
    Discriminator(_kind),
]


def translate(instructions: str | None, items: str | Sequence[Item]) -> tuple[list[Message], list[AnyTool]]:
    """The messages, and the tools that the items add."""
    transcript, tools = Transcript(), list[AnyTool]()
    if instructions:
        transcript.add("system", instructions)
    for item in [MessageItem(role="user", content=items)] if isinstance(items, str) else items:
        if item.type == "function_call":
            transcript.calls.append(
                ToolCall(shown_name(item.name, item.namespace), item.arguments, item.call_id)
            )
        elif item.type == "function_call_output" or item.type == "custom_tool_call_output":
            transcript.add("tool", _text(item.output), item.call_id or "")
        elif item.type == "reasoning":
            if reasoning := _text(item.content or item.summary):
                transcript.reasoning.append(reasoning)
        elif item.type == "custom_tool_call":
            name = shown_name(item.name, item.namespace)
            transcript.calls.append(ToolCall(name, {FREE_TEXT: item.input}, item.call_id))
        elif item.type == "additional_tools":
            tools += item.tools
        elif item.role == "assistant":
            transcript.said.append(_text(item.content))
        else:
            transcript.add("user" if item.role == "user" else "system", _text(item.content))
    return transcript.messages(), tools


def _text(content: _Content | None) -> str:
    return content if isinstance(content, str) else "\n".join([part.text for part in content or ()])
