"""LLaMA-Factory's named templates, with its token ids: it tokenises each turn on its own."""

from dataclasses import dataclass, replace
from itertools import accumulate, chain

import numpy as np

from tigon.data.template_options import TemplateOptions
from tigon.data.tokens import Ids, Tokens
from tigon.data.tool_formats import TOOL_FORMATS
from tigon.data.turns import Chat, Turn
from tigon.errors import TigonError

_THOUGHT_START, _THOUGHT_END = "<think>\n", "\n</think>\n\n"
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


@dataclass(frozen=True)
class Layout:
    header: str  # With {} for the role.
    end_token: str
    after_end: str
    result_role: str
    result: str  # With {} for what the tools returned.
    document_end: str
    tool_format: str
    starts_with_bos: bool = False
    thinks: bool = False
    default_system: str = ""


_QWEN = Layout(
    header="<|im_start|>{}\n",
    end_token="<|im_end|>",
    after_end="\n",
    result_role="user",
    result="<tool_response>\n{}\n</tool_response>",
    document_end="<|im_end|>",
    tool_format="qwen",
)
_LLAMA3 = Layout(
    header="<|start_header_id|>{}<|end_header_id|>\n\n",
    end_token="<|eot_id|>",
    after_end="",
    result_role="ipython",
    result="{}",
    document_end="<|end_of_text|>",
    tool_format="llama3",
    starts_with_bos=True,
)
LAYOUTS = {
    "qwen": replace(
        _QWEN, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    ),
    "qwen3": replace(_QWEN, thinks=True),
    "qwen3_nothink": _QWEN,
    "qwen3_vl": replace(_QWEN, thinks=True),
    "qwen3_vl_nothink": _QWEN,
    "qwen3_5": replace(_QWEN, tool_format="qwen3_5", thinks=True),
    "qwen3_5_nothink": replace(_QWEN, tool_format="qwen3_5"),
    "llama3": _LLAMA3,
}


class NamedTemplate:
    def __init__(self, tokens: Tokens, options: TemplateOptions, bos_token: str | None) -> None:
        if options.name not in LAYOUTS:
            raise TigonError(
                f"template: {options.name} is not supported. Use one of {', '.join(LAYOUTS)}, or remove the "
                "key to use the model's own."
            )
        self.layout = layout = LAYOUTS[options.name]
        if (tool_format := options.tool_format or layout.tool_format) not in TOOL_FORMATS:
            raise TigonError(f"tool_format: {tool_format} is not supported. Use {', '.join(TOOL_FORMATS)}.")
        self._tokens, self._options, self._tools = tokens, options, TOOL_FORMATS[tool_format]
        self._opening = [bos_token] if layout.starts_with_bos and bos_token else []
        self._ending = layout.end_token + layout.after_end

    def write(self, chat: Chat) -> tuple[Ids, list[int]]:
        """The ids, and where each reply starts and stops in them."""
        system, turns = (
            ("", chat.turns) if chat.turns[0].role != "system" else (chat.turns[0].text, chat.turns[1:])
        )
        given = self._options.default_system
        system = system or (self.layout.default_system if given is None else given)
        prompt = [*self._opening, *self._system(system, chat)]
        groups: list[list[str]] = []
        asked: list[Turn] = []
        for index, turn in enumerate(turns, start=1):
            if turn.role != "assistant":
                asked.append(turn)
                continue
            prompt.append(self._question(asked))
            text, needs_thought = self._thought_through(turn, is_last=index == len(turns))
            reply = self._reply(text, turn)
            if needs_thought and self._options.enable_thinking:
                reply.insert(0, _THOUGHT_START + _THOUGHT_END)
            elif needs_thought:
                prompt.append(_THOUGHT_START + _THOUGHT_END)
            groups += [prompt, reply]
            prompt, asked = [], []
        encoded = self._tokens.encode(groups)
        bounds = list(accumulate(map(len, encoded)))
        return np.fromiter(chain.from_iterable(encoded), np.int32, bounds[-1]), bounds

    def write_prompt(self, chat: Chat) -> Ids:
        """Up to where its last reply starts."""
        ids, bounds = self.write(chat)
        return ids[: bounds[-2]]

    @property
    def end_of_reply(self) -> str:
        return self.layout.end_token

    def _system(self, text: str, chat: Chat) -> list[str]:
        if not text and chat.tools is None:
            return []
        text += self._tools.describe(chat.tools) if chat.tools else ""
        return [self.layout.header.format("system") + self._tokens.guard(text) + self._ending]

    def _question(self, asked: list[Turn]) -> str:
        role, text = "user", _BETWEEN_RESULTS.join(turn.text for turn in asked)
        if asked[0].role == "tool":
            role, text = self.layout.result_role, self.layout.result.format(text)
        header, text = self.layout.header, self._tokens.with_media(self._tokens.guard(text))
        return header.format(role) + text + self._ending + header.format("assistant")

    def _reply(self, text: str, turn: Turn) -> list[str]:
        if not turn.calls:
            return [self._tokens.guard(text) + self._ending]
        # Under tool_format, LLaMA-Factory ends a call with the end token alone.
        ending = self.layout.end_token if self._options.tool_format else self._ending
        return [self._tokens.guard(text + self._tools.write_calls(turn.calls)) + ending]

    def _thought_through(self, turn: Turn, *, is_last: bool) -> tuple[str, bool]:
        """A reply's text with the thoughts that it keeps, and whether an empty one must come before it."""
        options, text = self._options, turn.text
        if not self.layout.thinks:
            return text, False
        if turn.reasoning:
            text = _THOUGHT_START + turn.reasoning.strip("\n") + _THOUGHT_END + text
        if options.last_reply_only and not is_last:
            return text if options.preserve_thinking else _without_thoughts(text), False
        if options.mask_history and not options.preserve_thinking and not is_last:
            return _without_thoughts(text), False
        if options.enable_thinking is False:
            text = _without_thoughts(text)
        return text, "<think>" not in text and "</think>" not in text


def _without_thoughts(text: str) -> str:
    kept, at = [], 0
    while (start := text.find(_THOUGHT_START, at)) >= 0:
        if (end := text.find(_THOUGHT_END, start + len(_THOUGHT_START))) < 0:
            break
        kept.append(text[at:start])
        at = end + len(_THOUGHT_END)
    return "".join([*kept, text[at:]]).lstrip("\n")
