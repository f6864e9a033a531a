"""A conversation, arranged so that the template shows all of it, and escaped so that it stays text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile

from router.text.control import ControlTokens
from router.text.conversation import Message, Tool, ToolCall, parse_arguments
from router.text.errors import PromptError
from router.text.habits import Habits
from router.text.template import Fields

TEMPLATE_ARGUMENTS: Mapping[str, type] = {
    "date_string": str,
    "enable_thinking": bool,
    "preserve_thinking": bool,
    "reasoning_effort": str,
    "tools_in_user_message": bool,
}

# Claude Code's, which differs in every request and would make every prompt new from its first page.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")


def arrange(messages: Sequence[Message], habits: Habits) -> list[Message]:
    """A message's place depends only on those around it, so a longer conversation starts the same."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    texts = (_BILLING_LINE.sub("", message.content) for message in leading)
    rules = "\n\n".join(text for text in texts if text)
    arranged = []
    if rules or any(not message.content for message in leading):  # an empty one turns a default off
        arranged.append(Message("system" if habits.first_system else "user", rules, leading[0].name))
    for role, run in groupby(messages[len(leading) :], lambda message: message.role):
        if role == "tool":
            _add_results(arranged, list(run), habits)
        elif role == "system" and not habits.later_system:
            _add_instruction(arranged, "\n\n".join(message.content for message in run))
        else:
            arranged += run
    if not arranged:
        raise PromptError("The conversation is empty.", "messages")
    if habits.parallel_calls and habits.text_with_calls:
        return arranged
    return [part for message in arranged for part in _apart(message, habits)]


def _add_results(arranged: list[Message], results: list[Message], habits: Habits) -> None:
    """Templates show no ids, so only their order ties results to calls."""
    calls = arranged[-1].tool_calls if arranged else ()
    if len(calls) > 1:
        places = {call.id: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.tool_call_id, len(calls)))
        if not habits.parallel_calls and len(results) == len(calls):
            arranged[-1] = arranged[-1]._replace(tool_calls=calls[:1])
            for result, call in zip(results, calls[1:], strict=False):
                arranged += [result, Message("assistant", tool_calls=[call])]
            results = results[-1:]
    arranged += results


def _add_instruction(arranged: list[Message], text: str) -> None:
    # After a user's turn, templates drop the reasoning of all earlier calls, which rewrites the prompt.
    if arranged[-1].role in ("tool", "user"):
        arranged[-1] = arranged[-1]._replace(content=f"{arranged[-1].content}\n\n{text}")
    else:
        arranged.append(Message("user", text))


def _apart(message: Message, habits: Habits) -> Iterator[Message]:
    """As several turns, if the template would drop some of it or refuse it as one."""
    calls = message.tool_calls
    together = len(calls) if habits.parallel_calls else 1
    if message.content.strip() and not habits.text_with_calls:
        together = 0
    yield message._replace(tool_calls=calls[:together]) if together < len(calls) else message
    for call in calls[together:]:
        yield Message("assistant", tool_calls=[call])


def message_fields(message: Message, control: ControlTokens) -> Fields:
    # Clients may send reasoning back inside the content, where templates look for its tags.
    content = control.escape(message.content, keep_tags=message.role == "assistant" and not message.reasoning)
    fields: Fields = {"role": message.role, "content": content}
    if message.name:
        fields["name"] = control.escape_name(message.name)
    if message.reasoning:
        fields["reasoning_content"] = control.escape(message.reasoning)
    if message.tool_calls:
        fields["tool_calls"] = [_call_fields(call, control) for call in message.tool_calls]
    if message.tool_call_id:
        fields["tool_call_id"] = control.escape_name(message.tool_call_id)
    return fields


def _call_fields(call: ToolCall, control: ControlTokens) -> Fields:
    arguments = parse_arguments(call.arguments) if isinstance(call.arguments, str) else call.arguments
    function = {"name": control.escape_name(call.name), "arguments": control.escape_json(arguments)}
    return {"id": control.escape_name(call.id), "type": "function", "function": function}


def tool_fields(tool: Tool, control: ControlTokens) -> Fields:
    function: Fields = {"name": control.escape_name(tool.name)}
    if tool.description:
        function["description"] = control.escape(tool.description)
    function["parameters"] = control.escape_json(tool.parameters or {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def argument_fields(arguments: Mapping[str, object], control: ControlTokens) -> Fields:
    for name, value in arguments.items():
        if name not in TEMPLATE_ARGUMENTS:
            known = ", ".join(TEMPLATE_ARGUMENTS)
            message = f"The template argument `{name[:100]}` is not supported. These are: {known}."
            raise PromptError(message, "chat_template_kwargs")
        if not isinstance(value, TEMPLATE_ARGUMENTS[name]):
            kind = "true or false" if TEMPLATE_ARGUMENTS[name] is bool else "a string"
            raise PromptError(f"The template argument `{name}` must be {kind}.", "chat_template_kwargs")
    return {name: control.escape_json(value) for name, value in arguments.items()}
