"""The messages of a request, and their blocks."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from router.api.body import JsonObject, Many, Part, Tagged, invalid
from router.api.turns import Turns
from router.text.conversation import Message, ToolCall


class TextBlock(Part):
    type: Literal["text"]
    text: str


class ThinkingBlock(Part):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(Part):
    """Another provider's model wrote it, and only that provider can read it."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolReferenceBlock(Part):
    """What a client's own tool search has found. The tool itself is among `tools`."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool `{self.tool_name}` is now available."


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Tagged[TextBlock | ToolReferenceBlock]] | None = None
    is_error: bool | None = None


class ClientTool(Part):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None


class KnownTool(Part):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Part):
    type: Literal["tool_definition"]
    definition: ClientTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(Part):
    type: Literal["tool_addition", "tool_removal"]
    tool: Tagged[KnownTool | DefinedTool]

    @property
    def text(self) -> str:
        when = "now" if self.type == "tool_addition" else "no longer"
        return f"The tool `{self.tool.name}` is {when} available."


_Block: TypeAlias = Tagged[
    TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock
]


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block] = ""
    clear_at: Literal["never", "next_user_message"] | None = None


def text_of(content: str | Sequence[TextBlock | ToolReferenceBlock] | None) -> str:
    return content if isinstance(content, str) else "\n".join([block.text for block in content or ()])


def translate(system: str, given: Sequence[Turn]) -> tuple[list[Message], list[ClientTool]]:
    """The messages, and the tools that they define on the way."""
    turns, tools = Turns(), list[ClientTool]()
    if system:
        turns.add("system", system)
    last_user = next((at for at in reversed(range(len(given))) if given[at].role == "user"), -1)
    for at, turn in enumerate(given):
        role = turn.role
        if role == "system" and turn.clear_at == "next_user_message" and at < last_user:
            continue
        texts = [turn.content] if isinstance(turn.content, str) else []
        for block in () if isinstance(turn.content, str) else turn.content:
            if block.type == "text":
                texts.append(block.text)
            elif block.type == "tool_result" and role == "user":
                mark = "Error: " if block.is_error else ""  # no template has a place for the flag
                turns.add("tool", mark + text_of(block.content), block.tool_use_id)
            elif block.type == "tool_use" and role == "assistant":
                turns.calls.append(ToolCall(block.name, block.input, block.id))
            elif block.type == "thinking" and role == "assistant":
                turns.reasoning.append(block.thinking)
            elif isinstance(block, ToolChangeBlock) and role == "system":
                texts.append(block.text)
                tools += [block.tool.definition] if isinstance(block.tool, DefinedTool) else []
            elif block.type != "redacted_thinking":
                raise invalid(f"messages[{at}].content", f"The role `{role}` has no `{block.type}` blocks")
        if role == "assistant":
            turns.said += texts
        elif texts:
            turns.add(role, "\n".join(texts))
    return turns.messages(), tools
