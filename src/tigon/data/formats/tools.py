"""Tool descriptions and calls, parsed once whether a row holds them as JSON text or as objects."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tigon.data.formats.accounting import Accounting
from tigon.data.formats.turns import Tool, ToolCall
from tigon.data.formats.values import as_list, as_object, as_text, is_given, required, unpacked
from tigon.errors import TigonError
from tigon.runtime.files import parse_json

_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_LEADING_THOUGHT = re.compile(r"\s*(<think>.*?</think>\s*)", re.DOTALL)
_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
CALL_KEYS = ("name", "function", *_ARGUMENT_KEYS)


def to_json(value: object, name: str = "a value", indent: int | None = None) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, indent=indent), name)
    except TypeError as error:  # Tables can hold dates and bytes.
        raise TigonError(f"{name} cannot be written as JSON ({error}). Store it as JSON text.") from error


def read_tools(value: object, name: str) -> tuple[Tool, ...] | None:
    """Returns a row's tools, or None if it has none.

    The text "[]" gives an empty tuple, since LLaMA-Factory tells the two apart.
    """
    if not is_given(value):
        return None
    value = unpacked(value, name)
    listed = [value] if isinstance(value, dict) else as_list(value, name, "a list of tools")
    tools = [as_object(tool, f"each tool in {name}") for tool in listed]
    to_json(tools, name)
    return tuple(t if t.get("type") == "function" else {"type": "function", "function": t} for t in tools)


class CallReader:
    """Reads the calls of one row. Its tools say which arguments in Qwen3.5's XML are not text."""

    def __init__(self, tools: Sequence[Tool], accounting: Accounting) -> None:
        self._tools, self._accounting = tools, accounting

    def read(self, value: object, name: str) -> tuple[ToolCall, ...]:
        """Reads one call or a list of them: bare, in OpenAI's wrapper, or in Qwen3.5's XML."""
        if isinstance(value, str):
            if xml := _XML_CALL.fullmatch(value):
                return (self._from_xml(xml[1], xml[2], name),)
            value = parse_json(value, name)
        return tuple(
            self._from_object(call, name) for call in (value if isinstance(value, list) else [value])
        )

    def read_message(self, content: object, name: str) -> tuple[str, tuple[ToolCall, ...]]:
        """Returns the text that a function message has before its calls, and the calls."""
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
        calls = tuple(call for body in bodies for call in self.read(body, f"the call in {name}"))
        if not calls:
            raise TigonError(f"{name} is a tool call, but calls nothing.")
        return as_text(said, name), calls

    def _from_object(self, value: object, name: str) -> ToolCall:
        call = as_object(value, name)
        call_id = call.get("id")
        if call.get("function") is not None:
            self._accounting.check_keys(call, ("function", "id", "type"), name, "tool_call")
            call = as_object(call["function"], name)
        key = next((key for key in _ARGUMENT_KEYS if is_given(call.get(key))), None)
        self._accounting.check_keys(call, ("name", "id", "type", key or ""), name, "tool_call")
        arguments = as_object(call[key], f"`{key}` of {name}") if key else {}
        to_json(arguments, f"`{key}` of {name}")
        function = as_text(required(call, "name", name), f"`name` of {name}")
        return ToolCall(function, arguments, str(call_id or ""))

    def _from_xml(self, function: str, body: str, name: str) -> ToolCall:
        pairs = _XML_ARGUMENT.findall(as_text(body, name))
        if (rest := _XML_ARGUMENT.sub("", body).strip()) or len(dict(pairs)) < len(pairs):
            problem = (
                f"has {rest!r:.40} outside its <parameter=...> blocks" if rest else "repeats a parameter"
            )
            raise TigonError(f"{name} {problem}.")
        arguments = {key: _typed(text, self._declared_type(function, key)) for key, text in pairs}
        to_json(arguments, name)
        return ToolCall(as_text(function, name), arguments)

    def _declared_type(self, function: str, argument: str) -> object:
        for tool in self._tools:
            node = tool.get("function", tool)
            if isinstance(node, Mapping) and node.get("name") == function:
                for key in ("parameters", "properties", argument, "type"):
                    node = node.get(key) if isinstance(node, Mapping) else None
                return node
        return None


def _typed(text: str, declared: object) -> object:
    """XML holds every value as text. Without a declared type, it stays text unless JSON writes it alike."""
    if declared == "string" or (isinstance(declared, list) and "string" in declared):
        return text
    with suppress(TigonError):
        value = parse_json(text.lower() if declared == "boolean" else text, "an argument")
        if not isinstance(value, str) and (declared or to_json(value) == text):
            return value
    return text
