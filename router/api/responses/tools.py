"""The API's tools, as the plain functions that models know.

A namespace's tool is shown to the model as `namespace.name`. A custom tool, which takes free text, is shown
as a function with one string, `input`.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from router.api.body import JsonObject, Many, Part, Tagged, unsupported
from router.text.conversation import Tool

FREE_TEXT = "input"
_FREE_TEXT_SCHEMA = {"type": "object", "properties": {FREE_TEXT: {"type": "string"}}, "required": [FREE_TEXT]}


class FunctionTool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class CustomFormat(Part):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Part):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Many[Tagged[FunctionTool | CustomTool]]


class OfflineSearch(Part):
    """Codex offers this to every server unasked. It is left out, since a refusal would stop Codex."""

    type: Literal["web_search"]
    external_web_access: bool | None = None


AnyTool: TypeAlias = Tagged[FunctionTool | CustomTool | Namespace | OfflineSearch]


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def shown_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def flatten(given: Iterable[AnyTool]) -> tuple[list[Tool], dict[str, Origin]]:
    """The tools for the model, and each one's origin by its name there."""
    tools, origins = [], {}
    for at, outer in enumerate(given):
        if outer.type == "web_search":
            if outer.external_web_access is not False:
                advice = 'Leave `web_search` out; in Codex, set `web_search = "disabled"`'
                raise unsupported(f"tools[{at}]", advice)
            continue
        namespace, members = (outer.name, outer.tools) if outer.type == "namespace" else (None, [outer])
        preface = f"{outer.description}\n" if namespace and outer.description else ""
        for member in members:
            tools.append(_as_function(member, shown_name(member.name, namespace), preface))
            preface = ""  # the namespace is described once, with its first tool
            origins[tools[-1].name] = Origin(member.name, namespace, member.type == "custom")
    return tools, origins


def _as_function(tool: FunctionTool | CustomTool, name: str, preface: str) -> Tool:
    description = preface + (tool.description or "")
    if tool.type == "function":
        return Tool(name, description, tool.parameters, bool(tool.strict))
    if tool.format and tool.format.definition:
        description += (
            f"\n`{FREE_TEXT}` must fit this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    return Tool(name, description, _FREE_TEXT_SCHEMA)
