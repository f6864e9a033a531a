"""`/v1/responses`: the request."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from router.api.body import Fields, JsonObject, Many, Part, Tagged, invalid, parse_body, unsupported
from router.api.dialect import Dialect, Writer
from router.api.openai.chat import Mode, NamedSchema, PlainFormat
from router.api.options import Effort, Options
from router.api.query import Query
from router.api.responses.items import Item, translate
from router.api.responses.tools import AnyTool, flatten, shown_name
from router.api.responses.writer import ResponseWriter
from router.text.conversation import Conversation, ToolChoice

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}


class NamedTool(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[NamedTool]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
    name: str | None = None
    strict: bool | None = None


class TextOptions(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: Tagged[PlainFormat | SchemaFormat] = PlainFormat(type="text")


class ReasoningOptions(Part):
    effort: Effort | None = None


class ResponsesRequest(Options):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Options.unsupported,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "previous_response_id": (),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: str | Many[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[AnyTool] = Field([])
    tool_choice: Mode | Tagged[NamedTool | AllowedTools] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[str] = Field([])
    metadata: JsonObject = Field({})

    def choice_of_tools(self) -> ToolChoice:
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return ToolChoice("required", [shown_name(name, namespace)], parallel=False)
            case AllowedTools(mode=mode, tools=tools):
                names = [shown_name(tool.name, tool.namespace) for tool in tools]
                return ToolChoice(mode, names, self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, None, self.parallel_tool_calls)


def _read(body: bytes, model_name: str) -> tuple[Query, Writer]:
    request = parse_body(body, ResponsesRequest)
    if "message.output_text.logprobs" in request.include:
        raise unsupported("include", "Ask /v1/chat/completions for log-probabilities")
    messages, added = translate(request.instructions, request.input)
    if not messages:
        raise invalid("input", "It has no messages")
    tools, origins = flatten([*request.tools, *added])
    conversation = Conversation(
        messages,
        tools,
        request.choice_of_tools(),
        request.text.format.reply_schema,
        request.template_arguments(request.reasoning.effort),
    )
    echo = request.model_dump_json(include=_ECHOED, by_alias=True).encode()
    return request.query([conversation], request.max_output_tokens), ResponseWriter(model_name, echo, origins)


RESPONSES = Dialect("responses", _read, params={"messages": "input", "response_format": "text.format"})
