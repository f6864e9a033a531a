"""A weather tool in each API's form, and what a model like Qwen3 writes when it uses one."""

import json

from pydantic import BaseModel

from tests.support.scripted_api import says
from tests.support.text import chat_encode

SCHEMA = {
    "type": "object",
    "properties": {"zone": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["zone"],
}
_WEATHER = {"name": "weather", "description": "Looks at the sky."}
CHAT_TOOLS = [{"type": "function", "function": {**_WEATHER, "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{**_WEATHER, "input_schema": SCHEMA}]
RESPONSES_TOOLS = [{"type": "function", **_WEATHER, "parameters": SCHEMA}]

ARGUMENTS = [{"zone": "箱根", "days": 2}, {"zone": "Tokyo"}]  # the first's keys are not in sorted order


class Forecast(BaseModel):
    zone: str
    days: int


def call(arguments, name="weather"):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


THOUGHT = "<think>\nTwo places.\n</think>\n\n"
TWO_CALLS = f"{THOUGHT}Let me look.\n{call(ARGUMENTS[0])}\n{call(ARGUMENTS[1])}"
CUT_CALL = '<tool_call>\n{"name": "weather", "arguments": {"zone": "Hakone", "days": '


def writes(text, **options):
    return says(text, encode=chat_encode, **options)
