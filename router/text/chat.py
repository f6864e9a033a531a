"""From a conversation to its prompt, and to the form of its reply."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from router.text.constraint import callable_tools, constrain
from router.text.control import ControlTokens
from router.text.conversation import Conversation, Message
from router.text.encoder import Encoder
from router.text.errors import PromptError
from router.text.habits import THINK_CLOSE, THINK_OPEN, Habits
from router.text.history import argument_fields, arrange, message_fields, tool_fields
from router.text.lark import NO_FORCING
from router.text.markup import Markup, Thinking
from router.text.reply import ReplyForm
from router.text.template import ChatTemplate
from router.text.turns import Turn, Turns


class Prepared(NamedTuple):
    turn: Turn
    form: ReplyForm
    grammar: str


class Chat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, control: ControlTokens) -> None:
        self._template = template
        self._control = control
        self._habits = Habits.of(template)
        self._markup = Markup.of(tokenizer, self._habits.calls)
        self._turns = Turns(Encoder(tokenizer, self._habits.sample))

    def prepare(self, conversation: Conversation, max_context: int, tenant: str) -> Prepared:
        self._check_shown(conversation)
        tools = callable_tools(conversation)
        text = self._render(conversation)
        thinking = "no" if conversation.continues_last else self._thinking(text)
        constraint = constrain(conversation, tools, self._markup, thinking, tenant)
        schemas = {tool.name: tool.parameters or {} for tool in tools}
        form = ReplyForm(self._markup, thinking, schemas, constraint.enforced)
        grammar = constraint.grammar
        if self._control.spelled_in(grammar.replace("\\", "")):  # a pattern spells it with escapes
            grammar = NO_FORCING + grammar
        return Prepared(self._turns.tokenize(text, max_context, tenant), form, grammar)

    def _check_shown(self, conversation: Conversation) -> None:
        if self._habits.calls:
            return
        reason = "This model's chat template cannot show {}, or not in a format that is supported."
        if conversation.tools:
            raise PromptError(reason.format("tools"), "tools")
        if any(message.tool_calls or message.role == "tool" for message in conversation.messages):
            raise PromptError(reason.format("tool calls and their results"), "messages")

    def _render(self, conversation: Conversation) -> str:
        control, messages = self._control, arrange(conversation.messages, self._habits)
        fields = [message_fields(message, control) for message in messages]
        tools = [tool_fields(tool, control) for tool in conversation.tools if tool.listed]
        arguments = argument_fields(conversation.template_arguments, control)
        if not conversation.continues_last:
            return self._template.render(fields, tools, arguments)
        _check_continuable(messages)
        end = secrets.token_hex(16)
        fields[-1]["content"] += end
        text, found, _ = self._template.render(fields, tools, arguments, open_reply=False).partition(end)
        if not found:
            raise PromptError("This model's chat template does not show the message to continue.", "messages")
        return text

    def _thinking(self, text: str) -> Thinking:
        ending = text[-100:].rstrip()
        if ending.endswith(THINK_OPEN):
            return "open"
        return "optional" if self._habits.reasons and not ending.endswith(THINK_CLOSE) else "no"


def _check_continuable(messages: Sequence[Message]) -> None:
    if messages[-1].role != "assistant" or messages[-1].tool_calls:
        raise PromptError("Only an assistant's message with no tool calls can be continued.", "messages")
