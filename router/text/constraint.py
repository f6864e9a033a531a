"""From a request's tools, tool choice and reply schema to the grammar that holds the model to them."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from ekiden.grammar.compile import GrammarError, check_grammar
from router.text.conversation import Conversation, Schema, Tool
from router.text.errors import PromptError
from router.text.lark import Lark, OtherReply
from router.text.markup import Markup, Thinking
from router.text.schema_limits import check_limits

MAX_TOOLS = 1024
MAX_SCHEMA_CHARS = 2**19  # all the enforced schemas of a request together, as JSON

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# llguidance's advice on its own options, and the place in a grammar that the client never saw.
_NOT_FOR_CLIENTS = re.compile(
    r"(?s)^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*|\n +\d+ \|.*"
)


class Constraint(NamedTuple):
    grammar: str = ""
    enforced: frozenset[str] | None = None  # the tools whose schemas it enforces


class _Wish(NamedTuple):
    """All that a grammar depends on. Schemas are JSON text, and empty where they need not be enforced."""

    tenant: str  # so that timing tells no tenant of another's schemas
    markup: Markup
    thinking: Thinking
    tools: tuple[tuple[str, str, bool], ...]  # name, schema, strict
    must_call: bool
    parallel: bool
    reply_schema: str


def callable_tools(conversation: Conversation) -> Sequence[Tool]:
    tools, choice = conversation.tools, conversation.tool_choice
    if len(tools) > MAX_TOOLS:
        raise PromptError(f"There are {len(tools)} tools, over the limit of {MAX_TOOLS}.", "tools")
    names = Counter(tool.name for tool in tools)
    for name, count in names.items():
        if not _TOOL_NAME.fullmatch(name):
            rule = "1 to 128 letters, digits or any of `_.:/-`"
            raise PromptError(f"The tool name {name[:200]!r} must be {rule}.", "tools")
        if count > 1:
            raise PromptError(f"There are {count} tools named `{name}`.", "tools")
    if choice.names is not None:
        allowed = set(choice.names)
        if unknown := allowed - names.keys():
            raise PromptError(
                f"The tool choice names `{min(unknown)[:200]}`, which is no tool.", "tool_choice"
            )
        tools = [tool for tool in tools if tool.name in allowed]
    if choice.mode == "required" and not tools:
        raise PromptError("The tool choice requires a call, but there is no tool to call.", "tool_choice")
    return () if choice.mode == "none" else tools


def constrain(
    conversation: Conversation, tools: Sequence[Tool], markup: Markup, thinking: Thinking, tenant: str
) -> Constraint:
    """`tools` are the callable ones. A request that leaves the model free gets no grammar."""
    choice, reply_schema = conversation.tool_choice, conversation.reply_schema
    must_call = choice.mode == "required"
    if conversation.continues_last and (must_call or reply_schema is not None):
        message = "A reply that continues the last message cannot be held to a schema or a call."
        raise PromptError(message, "tool_choice" if must_call else "response_format")
    narrowed = len(tools) < len(conversation.tools) or any(
        tool.strict or not choice.parallel for tool in tools
    )
    if not (narrowed or must_call or reply_schema is not None):
        return Constraint()
    wanted = [
        (tool.name, _arguments(tool) if tool.strict or must_call else "", tool.strict) for tool in tools
    ]
    reply_json = "" if reply_schema is None else json.dumps(reply_schema)
    if len(reply_json) + sum(len(schema) for _, schema, _ in wanted) > MAX_SCHEMA_CHARS:
        wanted = [(name, schema if strict else "", strict) for name, schema, strict in wanted]
    if (chars := len(reply_json) + sum(len(schema) for _, schema, _ in wanted)) > MAX_SCHEMA_CHARS:
        message = f"The schemas to enforce have {chars} characters, over the limit of {MAX_SCHEMA_CHARS}."
        raise PromptError(message, "response_format" if 2 * len(reply_json) > chars else "tools")
    return _build(_Wish(tenant, markup, thinking, tuple(wanted), must_call, choice.parallel, reply_json))


def _arguments(tool: Tool) -> str:
    schema = tool.parameters or _NO_ARGUMENTS
    return json.dumps(schema if "$ref" in schema else {"type": "object"} | schema)


@lru_cache(maxsize=64)  # an agent sends the same tools in every turn
def _build(wish: _Wish) -> Constraint:
    tools = {name: _enforceable(wish.markup, name, schema, strict) for name, schema, strict in wish.tools}
    promised = {name: tools[name] if strict else None for name, _, strict in wish.tools}
    if tools != promised:
        with suppress(GrammarError):
            return _together(wish, tools)
    try:
        return _together(wish, promised)
    except GrammarError as error:
        raise _refusal("The tools together", error, "tools") from error


def _together(wish: _Wish, tools: Mapping[str, Schema | None]) -> Constraint:
    lark = Lark(wish.markup)
    replies = []
    other_reply: OtherReply = "none" if wish.must_call else "json" if wish.reply_schema else "text"
    if tools:
        replies.append(lark.calls(tools, wish.parallel, other_reply))
    if other_reply != "none":
        replies.append(lark.json(_reply_schema(wish)) if other_reply == "json" else lark.free_text())
    grammar = lark.grammar(f"{lark.reasoning(wish.thinking)} ({' | '.join(replies)})")
    check_grammar(grammar)
    return Constraint(grammar, frozenset(name for name, schema in tools.items() if schema))


def _reply_schema(wish: _Wish) -> Schema:
    try:
        return _checked(wish.markup, wish.reply_schema)
    except GrammarError as error:
        raise _refusal("The reply's schema", error, "response_format") from error


def _enforceable(markup: Markup, name: str, text: str, strict: bool) -> Schema | None:
    """A tool that is not strict has been promised nothing, so it takes any arguments where need be."""
    if not text:
        return None
    try:
        schema, lark = _checked(markup, text), Lark(markup)
        if schema.get("type", "object") != "object":
            raise GrammarError("arguments must be of the type `object`")
        if markup.calls == "xml":
            check_grammar(lark.grammar(lark.call(name, schema)))
    except GrammarError as error:
        if strict:
            raise _refusal(f"The schema of the strict tool `{name}`", error, "tools") from error
        return None
    return schema


def _checked(markup: Markup, text: str) -> Schema:
    schema: Schema = json.loads(text)
    check_limits(schema)
    lark = Lark(markup)
    check_grammar(lark.grammar(lark.json(schema)))
    return schema


def _refusal(subject: str, error: GrammarError, param: str) -> PromptError:
    reason = _NOT_FOR_CLIENTS.sub("", str(error)).strip()[:500]
    return PromptError(f"{subject} cannot be enforced: {reason}.", param)
