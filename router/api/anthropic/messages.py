"""`/v1/messages` and `/v1/messages/count_tokens`: the request."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from router.api.anthropic.content import TextBlock, Turn, text_of, translate
from router.api.anthropic.tools import ClientTool, Toolbox
from router.api.anthropic.writer import MessageWriter
from router.api.body import Fields, JsonObject, Many, Part, Tagged, invalid, parse_body
from router.api.dialect import Dialect, Writer
from router.api.options import Effort, Options, Stops
from router.api.query import Query
from router.text.conversation import Conversation, ToolChoice

_MODES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}


class ToolMode(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class OneTool(Part):
    type: Literal["tool"]
    name: str


class Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Part):
    type: Literal["json_schema"]
    reply_schema: JsonObject = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(Options):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Options.unsupported,
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }

    messages: Many[Turn] = Field(min_length=1)
    system: str | Many[TextBlock] = ""
    tools: Many[ClientTool] = Field([])
    tool_choice: Tagged[ToolMode | OneTool] = ToolMode(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    max_tokens: int | None = None  # these two have no bearing on a count
    stop_sequences: Stops = Field([])

    @field_validator("model")
    @classmethod
    def _any_claude_is_the_served_model(cls, model: str) -> str | None:
        """Claude Code asks for fixed names in its sub-agents and chores, whatever its main model is."""
        return None if model.startswith("claude-") else model

    def conversation(self) -> Conversation:
        toolbox = Toolbox(self.tools)
        if not (messages := translate(text_of(self.system, toolbox), self.messages, toolbox)):
            raise invalid("messages", "They have no content")
        output = self.output_config.format or self.output_format
        return Conversation(
            messages,
            toolbox.tools,
            self._tool_choice(),
            output.reply_schema if output else None,
            self.template_arguments(self.output_config.effort, thinks=self.thinking.type != "disabled"),
            continues_last=messages[-1].role == "assistant",
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolChoice("required", [choice.name], parallel=False)
        return ToolChoice(_MODES[choice.type], None, not choice.disable_parallel_tool_use)


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)


def _read(body: bytes, model_name: str) -> tuple[Query, Writer]:
    request = parse_body(body, MessagesRequest)
    query = request.query([request.conversation()], request.max_tokens, stops=request.stop_sequences)
    return query, MessageWriter(model_name, request.max_tokens)


MESSAGES = Dialect("messages", _read, id_headers=("x-request-id", "request-id"))
