"""`/v1/chat/completions`: the request."""

from typing import Literal, TypeAlias

from pydantic import Field

from ekiden.core.request import MAX_TOP_LOGPROBS
from router.api.body import JsonObject, Many, Part, Tagged, invalid, parse_body, unsupported
from router.api.dialect import Dialect, Writer
from router.api.openai.chat_writer import ChatWriter
from router.api.openai.options import CompletionOptions
from router.api.options import Effort
from router.api.query import Query
from router.text.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice


class TextPart(Part):
    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class CalledFunction(Part):
    name: str
    arguments: str | JsonObject | None = None


class ChatCall(Part):
    type: Literal["function"] | None = None
    id: str | None = None
    function: CalledFunction


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Tagged[TextPart | RefusalPart]] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ChatCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def translate(self) -> Message:
        content = (
            "\n".join([p.text for p in self.content]) if isinstance(self.content, list) else self.content
        )
        calls = [
            ToolCall(call.function.name, call.function.arguments or "", call.id or "")
            for call in self.tool_calls or ()
        ]
        return Message(
            "system" if self.role == "developer" else self.role,
            content or self.refusal or "",
            self.name or "",
            self.reasoning_content or self.reasoning or "",
            calls or (),
            self.tool_call_id or "",
        )


class Function(Part):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ChatTool(Part):
    type: Literal["function"] | None = None
    function: Function


class NamedFunction(Part):
    type: Literal["function"]
    function: Function


class AllowedFunctions(Part):
    mode: Literal["auto", "required"]
    tools: Many[NamedFunction]


class AllowedChatTools(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


class PlainFormat(Part):
    type: Literal["text", "json_object"]

    @property
    def reply_schema(self) -> Schema | None:
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Part):
    reply_schema: JsonObject = Field(alias="schema")


class ChatSchemaFormat(Part):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    @property
    def reply_schema(self) -> Schema:
        return self.json_schema.reply_schema


Mode: TypeAlias = Literal["auto", "none", "required"]


class ChatRequest(CompletionOptions):
    messages: Many[ChatMessage] = Field(min_length=1)
    tools: Many[ChatTool] = Field([])
    tool_choice: Mode | Tagged[NamedFunction | AllowedChatTools] = "auto"
    parallel_tool_calls: bool = True
    response_format: Tagged[PlainFormat | ChatSchemaFormat] = PlainFormat(type="text")
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def conversation(self) -> Conversation:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "Leave it out, or set `continue_final_message`")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "The last message must be the assistant's")
        functions = [tool.function for tool in self.tools]
        return Conversation(
            [message.translate() for message in self.messages],
            [Tool(one.name, one.description or "", one.parameters, bool(one.strict)) for one in functions],
            self._tool_choice(),
            self.response_format.reply_schema,
            self.template_arguments(self.reasoning_effort),
            self.continue_final_message,
        )

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case NamedFunction(function=function):
                return ToolChoice("required", [function.name], parallel=False)
            case AllowedChatTools(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return ToolChoice(allowed.mode, names, self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, None, self.parallel_tool_calls)


def _read(body: bytes, model_name: str) -> tuple[Query, Writer]:
    request = parse_body(body, ChatRequest)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "It needs `logprobs: true`")
    query = request.completion_query(
        [request.conversation()], request.top_logprobs if request.logprobs else None
    )
    include_usage = request.stream_options.include_usage
    return query, ChatWriter(model_name, include_usage=include_usage, scored=request.logprobs)


CHAT = Dialect("chat", _read)
