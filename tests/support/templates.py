"""Small chat templates, each with the habits of one family's published template."""

_LAST_QUERY = """
{%- set query = namespace(at=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set query.at = loop.index0 %}{% endif %}
{%- endfor %}"""

_JSON_CALL = """'<tool_call>\\n{"name": "' ~ call.name ~ '", "arguments": ' ~ call.arguments | tojson ~ '}\\n</tool_call>' }}"""  # noqa: E501
_XML_CALL = """'<tool_call>\\n<function=' ~ call.name ~ '>\\n' }}
      {%- for key, value in call.arguments | items %}
        {{- '<parameter=' ~ key ~ '>\\n' ~ (value | tojson if value is mapping or (value is sequence
            and value is not string) else value) ~ '\\n</parameter>\\n' }}
      {%- endfor %}{{ '</function>\\n</tool_call>' }}"""


def _chatml(call, *, reasons=False, opening="''", strict=False):
    """With `reasons`, only the turns since the user's last one keep their reasoning."""
    return f"""{_LAST_QUERY}
{{%- macro text(message) %}}{{{{ message.content {"| trim" if strict else ""} }}}}{{% endmacro %}}
{{%- if tools %}}{{{{ '<|im_start|>system\\nCall these between <tool_call> and </tool_call>:' }}}}
  {{%- for tool in tools %}}{{{{ '\\n' ~ tool | tojson }}}}
    {{%- for key in tool.function.parameters %}}{{{{ '<' ~ key ~ '>' if {strict} }}}}{{% endfor %}}
  {{%- endfor %}}{{{{ '<|im_end|>\\n' }}}}
{{%- endif %}}
{{%- for message in messages %}}
  {{%- if message.role == 'system' and not loop.first and {strict} %}}
    {{{{- raise_exception('No system turns midway') }}}}
  {{%- elif message.role == 'tool' %}}
    {{{{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}}}
    {{{{- '\\n<tool_response>\\n' ~ text(message) ~ '\\n</tool_response>' }}}}
    {{{{- '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}}}
  {{%- else %}}
    {{{{- '<|im_start|>' ~ message.role ~ '\\n' }}}}
    {{%- if {reasons} and message.role == 'assistant' and loop.index0 > query.at %}}
      {{{{- '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}}}
    {{%- endif %}}
    {{{{- text(message) }}}}
    {{%- for call in message.tool_calls | map(attribute='function') %}}
      {{{{- '\\n' if message.content or not loop.first }}}}{{{{ {call}
    {{%- endfor %}}{{{{ '<|im_end|>\\n' }}}}
  {{%- endif %}}
{{%- endfor %}}
{{%- if add_generation_prompt %}}{{{{ '<|im_start|>assistant\\n' }}}}
  {{{{- '<think>\\n\\n</think>\\n\\n' if {reasons} and enable_thinking is false else {opening} }}}}
{{%- endif %}}"""


_BARE = """{%- if tools %}
  {{- '<|im_start|>system\\nAnswer in JSON to call: ' ~ tools | tojson(indent=2) ~ '<|im_end|>' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n\\n' }}
  {%- if 'tool_calls' in message %}
    {{- raise_exception('One call at a time') if message.tool_calls | length != 1 }}
    {%- set call = message.tool_calls[0].function %}
    {{- '{"name": "' ~ call.name ~ '", "parameters": ' ~ call.arguments | tojson ~ '}' }}
  {%- else %}{{ message.content | tojson if message.role == 'tool' else message.content | trim }}
  {%- endif %}{{ '<|im_end|>' }}
{%- endfor %}{{ '<|im_start|>assistant\\n\\n' if add_generation_prompt }}"""

TEMPLATES = {
    "json": _chatml(_JSON_CALL),  # Qwen2.5, Qwen3-Instruct-2507
    "hybrid": _chatml(_JSON_CALL, reasons=True),  # Qwen3
    "xml": _chatml(_XML_CALL, reasons=True, opening="'<think>\\n'", strict=True),  # Qwen3.5
    "bare": _BARE,  # Llama 3
}
