"""Tool descriptions and calls, parsed once whether a row holds them as JSON text or as objects."""

import json
import re

from tigon.data.files import parse_json
from tigon.data.turns import Tool, ToolCall
from tigon.data.values import as_list, as_object, as_text, is_given, required, unpacked
from tigon.errors import TigonError

_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_LEADING_THOUGHT = re.compile(r"\s*(<think>.*?</think>\s*)", re.DOTALL)


def to_json(value: object, name: str = "a value", indent: int | None = None) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, indent=indent), name)
    except TypeError as error:  # Tables can hold dates and bytes.
        raise TigonError(f"{name} cannot be written as JSON ({error}). Store it as JSON text.") from error


def read_tools(value: object, name: str) -> tuple[Tool, ...] | None:
    """None for no tools. The text "[]" gives an empty tuple, since LLaMA-Factory tells the two apart."""
    if not is_given(value):
        return None
    value = unpacked(value, name)
    listed = [value] if isinstance(value, dict) else as_list(value, name, "a list of tools")
    tools = [as_object(tool, f"each tool in {name}") for tool in listed]
    to_json(tools, name)
    return tuple(t if t.get("type") == "function" else {"type": "function", "function": t} for t in tools)


def read_calls(value: object, name: str) -> tuple[ToolCall, ...]:
    """One call or a list of them, bare or in OpenAI's wrapper."""
    if isinstance(value, str):
        value = parse_json(value, name)
    return tuple(_read_call(call, name) for call in (value if isinstance(value, list) else [value]))


def read_call_message(content: object, name: str) -> tuple[str, tuple[ToolCall, ...]]:
    """What a function message says before its calls, and the calls."""
    said, bodies = "", [content]
    if isinstance(content, str) and not content.lstrip().startswith(("[", "{")):
        if thought := _LEADING_THOUGHT.match(content):
            said, content = thought[1], content[thought.end() :]
        bodies = [content]
        if _CALL_START in content and not content.startswith(("[", "{")):
            before, *blocks = content.split(_CALL_START)
            parts = [block.partition(_CALL_END) for block in blocks]
            said += before + "".join(after for _, _, after in parts[:-1] if after.strip()) + parts[-1][2]
            bodies = [body for body, _, _ in parts]
    calls = tuple(call for body in bodies for call in read_calls(body, f"the call in {name}"))
    if not calls:
        raise TigonError(f"{name} is a tool call, but calls nothing.")
    return as_text(said, name), calls


def _read_call(value: object, name: str) -> ToolCall:
    call = as_object(value, name)
    if call.get("function") is not None:
        call = as_object(call["function"], name)
    given = call.get("arguments", call.get("parameters"))
    arguments = as_object(given, f"`arguments` of {name}") if is_given(given) else {}
    to_json(arguments, f"`arguments` of {name}")
    return ToolCall(as_text(required(call, "name", name), f"`name` of {name}"), arguments)
