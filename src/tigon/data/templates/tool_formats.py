"""How the named templates describe tools and write calls. The wording is that of the models' templates."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from tigon.data.formats.tools import to_json
from tigon.data.formats.turns import Tool, ToolCall


class ToolFormat(NamedTuple):
    """How a template describes tools and writes their calls."""

    describe: Callable[[Sequence[Tool]], str]  # Follows the system text.
    write_calls: Callable[[Sequence[ToolCall]], str]
    jinja: str  # The same two functions for a saved chat template: the macros describe_tools and write_calls.
    jinja_constants: Mapping[str, str]


_QWEN_INTRODUCTION = """

# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
"""
_QWEN_INSTRUCTIONS = """

For each function call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""

_QWEN3_5_INTRODUCTION = "\n\n# Tools\n\nYou have access to the following functions:\n\n"
_QWEN3_5_INSTRUCTIONS = """

If you choose to call a function ONLY reply in the following format with NO suffix:

<tool_call>
<function=example_function_name>
<parameter=example_parameter_1>
value_1
</parameter>
<parameter=example_parameter_2>
This is the value for the second parameter
that can span
multiple lines
</parameter>
</function>
</tool_call>

<IMPORTANT>
Reminder:
- Function calls MUST follow the specified format: an inner <function=...></function> block must be nested \
within <tool_call></tool_call> XML tags
- Required parameters MUST be specified
- You may provide optional reasoning for your function call in natural language BEFORE the function call, \
but NOT after
- If there is no function call available, answer the question like normal with your current knowledge and \
do not tell the user about function calls
</IMPORTANT>"""

# The date is taken once, so that a row gives the same ids all through a run.
_TODAY = f"{date.today():%d %b %Y}"
_LLAMA3_INTRODUCTION = "Cutting Knowledge Date: December 2023\nToday Date: "
_LLAMA3_INSTRUCTIONS = """

You have access to the following functions. To call a function, please respond with JSON for a function \
call. Respond in the format {"name": function name, "parameters": dictionary of argument name and its \
value}. Do not use variables.

"""


def _listing(tools: Sequence[object]) -> str:
    return "\n".join(["<tools>", *map(to_json, tools), "</tools>"])


def _qwen_tools(tools: Sequence[Tool]) -> str:
    return _QWEN_INTRODUCTION + _listing(tools) + _QWEN_INSTRUCTIONS


def _qwen_calls(calls: Sequence[ToolCall]) -> str:
    bodies = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _qwen3_5_tools(tools: Sequence[Tool]) -> str:
    unwrapped = [tool.get("function", tool) for tool in tools]
    return _QWEN3_5_INTRODUCTION + _listing(unwrapped) + _QWEN3_5_INSTRUCTIONS


def _qwen3_8_tools(tools: Sequence[Tool]) -> str:
    return _QWEN3_5_INTRODUCTION + _listing(tools) + _QWEN3_5_INSTRUCTIONS


def _qwen3_5_calls(calls: Sequence[ToolCall]) -> str:
    lines = []
    for call in calls:
        lines += ["<tool_call>", f"<function={call.name}>"]
        for key, value in call.arguments.items():
            lines += [
                f"<parameter={key}>",
                value if isinstance(value, str) else to_json(value),
                "</parameter>",
            ]
        lines += ["</function>", "</tool_call>"]
    return "\n".join(lines)


def _llama3_tools(tools: Sequence[Tool]) -> str:
    return (
        _LLAMA3_INTRODUCTION
        + _TODAY
        + _LLAMA3_INSTRUCTIONS
        + "".join(to_json(tool, indent=4) + "\n\n" for tool in tools)
    )


def _llama3_calls(calls: Sequence[ToolCall]) -> str:
    bodies = [{"name": call.name, "parameters": call.arguments} for call in calls]
    return to_json(bodies if len(bodies) > 1 else bodies[0])


# A server may pass a call's arguments as JSON text.
_JINJA_ARGUMENTS = "(call.arguments if call.arguments is string else (call.arguments or {}) | tojson)"

_QWEN_JINJA = r"""{%- macro describe_tools(tools) %}
    {{- tools_introduction + '<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools>' + tools_instructions }}
{%- endmacro %}
{%- macro write_calls(calls) %}
    {%- for call in calls %}
        {{- '<tool_call>\n{"name": ' + call.name | tojson + ', "arguments": ' + ARGUMENTS }}
        {{- '}\n</tool_call>' + ('' if loop.last else '\n') }}
    {%- endfor %}
{%- endmacro %}
""".replace("ARGUMENTS", _JINJA_ARGUMENTS)

_QWEN3_5_JINJA = r"""{%- macro describe_tools(tools) %}
    {{- tools_introduction + '<tools>\n' }}
    {%- for tool in tools %}{{ TOOL | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools>' + tools_instructions }}
{%- endmacro %}
{%- macro write_calls(calls) %}
    {%- for call in calls %}
        {{- '<tool_call>\n<function=' + call.name + '>\n' }}
        {%- for key, value in call.arguments | items %}
            {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) }}
            {{- '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' + ('' if loop.last else '\n') }}
    {%- endfor %}
{%- endmacro %}
"""

_LLAMA3_JINJA = r"""{%- macro describe_tools(tools) %}
    {{- tools_introduction + strftime_now('%d %b %Y') + tools_instructions }}
    {%- for tool in tools %}{{ tool | tojson(indent=4) }}{{ '\n\n' }}{% endfor %}
{%- endmacro %}
{%- macro write_calls(calls) %}
    {{- '[' if calls | length > 1 else '' }}
    {%- for call in calls %}
        {{- '{"name": ' + call.name | tojson + ', "parameters": ' + ARGUMENTS }}
        {{- '}' + ('' if loop.last else ', ') }}
    {%- endfor %}
    {{- ']' if calls | length > 1 else '' }}
{%- endmacro %}
""".replace("ARGUMENTS", _JINJA_ARGUMENTS)


def _wording(introduction: str, instructions: str) -> dict[str, str]:
    return {"tools_introduction": introduction, "tools_instructions": instructions}


TOOL_FORMATS = {
    "qwen": ToolFormat(
        _qwen_tools, _qwen_calls, _QWEN_JINJA, _wording(_QWEN_INTRODUCTION, _QWEN_INSTRUCTIONS)
    ),
    "qwen3_5": ToolFormat(
        _qwen3_5_tools,
        _qwen3_5_calls,
        _QWEN3_5_JINJA.replace("TOOL", "(tool.function or tool)"),
        _wording(_QWEN3_5_INTRODUCTION, _QWEN3_5_INSTRUCTIONS),
    ),
    "qwen3_8": ToolFormat(
        _qwen3_8_tools,
        _qwen3_5_calls,
        _QWEN3_5_JINJA.replace("TOOL", "tool"),
        _wording(_QWEN3_5_INTRODUCTION, _QWEN3_5_INSTRUCTIONS),
    ),
    "llama3": ToolFormat(
        _llama3_tools, _llama3_calls, _LLAMA3_JINJA, _wording(_LLAMA3_INTRODUCTION, _LLAMA3_INSTRUCTIONS)
    ),
}
