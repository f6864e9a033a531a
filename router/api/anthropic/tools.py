"""A request's tools, some of which the model learns of only in the course of the conversation."""

import json
from collections.abc import Sequence
from typing import Literal

from router.api.body import JsonObject, Many, Part
from router.text.conversation import Tool


class ClientTool(Part):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: JsonObject
    input_examples: Many[JsonObject] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Toolbox:
    """A late tool is described where it first comes up. In the prompt's opening it would cost the cache."""

    def __init__(self, given: Sequence[ClientTool]) -> None:
        all_deferred = all(tool.defer_loading for tool in given)  # then nothing could ask for them
        self.tools = [_tool(tool, listed=all_deferred or not tool.defer_loading) for tool in given]
        self._names = {tool.name for tool in given}
        self._undescribed = {tool.name: tool for tool in self.tools if not tool.listed}

    def define(self, given: ClientTool) -> None:
        tool = self._undescribed[given.name] = _tool(given, listed=False)
        if tool.name not in self._names:
            self._names.add(tool.name)
            self.tools.append(tool)

    def announce(self, name: str) -> str:
        if not (tool := self._undescribed.pop(name, None)):
            return f"The tool `{name}` is now available."
        fields = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"This tool is now available: {json.dumps(fields, ensure_ascii=False)}"


def _tool(given: ClientTool, *, listed: bool) -> Tool:
    description = given.description or ""
    if given.input_examples:
        description += f"\nExamples of its input: {json.dumps(given.input_examples, ensure_ascii=False)}"
    return Tool(given.name, description, given.input_schema, bool(given.strict), listed)
