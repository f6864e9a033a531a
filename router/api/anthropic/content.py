"""The messages of a request, and their blocks."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from router.api.anthropic.tools import ClientTool, Toolbox
from router.api.body import JsonObject, Many, Part, Tagged, invalid
from router.api.transcript import Transcript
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


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Tagged[TextBlock | ToolReferenceBlock]] | None = None
    is_error: bool | None = None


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


_Block: TypeAlias = Tagged[
    TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock
]


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None


def text_of(content: str | Sequence[TextBlock | ToolReferenceBlock] | None, toolbox: Toolbox) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join([one.text if one.type == "text" else toolbox.announce(one.tool_name) for one in content])


def translate(system: str, given: Sequence[Turn], toolbox: Toolbox) -> list[Message]:
    transcript = Transcript()
    if system:
        transcript.add("system", system)
    last_user = next((at for at in reversed(range(len(given))) if given[at].role == "user"), -1)
    for at, turn in enumerate(given):
        role, content = turn.role, turn.content or ""
        if role == "system" and turn.clear_at == "next_user_message" and at < last_user:
            continue
        texts = [content] if isinstance(content, str) else []
        for block in () if isinstance(content, str) else content:
            if block.type == "text":
                texts.append(block.text)
            elif block.type == "tool_result" and role == "user":
                mark = "Error: " if block.is_error else ""  # no template has a place for the flag
                transcript.add("tool", mark + text_of(block.content, toolbox), block.tool_use_id)
            elif block.type == "tool_use" and role == "assistant":
                transcript.calls.append(ToolCall(block.name, block.input, block.id))
            elif block.type == "thinking" and role == "assistant":
                transcript.reasoning.append(block.thinking)
            elif isinstance(block, ToolChangeBlock) and role == "system":
                texts.append(_change_tools(block, toolbox))
            elif block.type != "redacted_thinking":
                raise invalid(f"messages[{at}].content", f"The role `{role}` has no `{block.type}` blocks")
        if role == "assistant":
            transcript.said += texts
        elif texts:
            transcript.add(role, "\n".join(texts))
    return transcript.messages()


def _change_tools(block: ToolChangeBlock, toolbox: Toolbox) -> str:
    if block.type == "tool_removal":
        return f"The tool `{block.tool.name}` is no longer available."
    if block.tool.type == "tool_definition":
        toolbox.define(block.tool.definition)
    return toolbox.announce(block.tool.name)
