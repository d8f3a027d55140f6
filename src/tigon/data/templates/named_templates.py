"""LLaMA-Factory's named templates, with its token ids: it tokenises each turn on its own."""

from dataclasses import dataclass, replace

from tigon.data.formats.turns import Chat, Turn
from tigon.data.templates.options import TemplateOptions
from tigon.data.templates.thoughts import (
    THOUGHT_END,
    THOUGHT_START,
    has_thought_apart,
    no_place_for_thought,
    split_thought,
    without_thoughts,
)
from tigon.data.templates.tokens import Ids, TextTokenizer
from tigon.data.templates.tool_formats import TOOL_FORMATS, ToolFormat
from tigon.errors import TigonError

BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"
# What Qwen3.8's template tells the model for each reasoning_effort.
EFFORTS = {
    "xhigh": "Reasoning effort is set to xhigh. Please think carefully through the task, validate key "
    "assumptions, consider plausible alternatives, and prioritize correctness, consistency, and clarity in "
    "the final answer.",
    "medium": "",
    "low": "Reasoning effort is set to low. Keep your thinking brief and focused, moving directly to the "
    "conclusion without unnecessary elaboration.",
}


@dataclass(frozen=True)
class TemplateSpec:
    """The strings and rules of one of LLaMA-Factory's templates."""

    header: str  # The role goes in place of {}.
    end_token: str
    after_end: str
    result_role: str
    result: str  # The tools' results go in place of {}.
    document_end: str
    tool_format: str | None  # None where LLaMA-Factory falls back on a format that Tigon lacks.
    starts_with_bos: bool = False
    thinks: bool = False
    default_system: str = ""
    preserves_thinking: bool = False
    # With a default effort, the system turn holds the effort, then the tools, and then the system text.
    reasoning_effort: str | None = None


_QWEN = TemplateSpec(
    header="<|im_start|>{}\n",
    end_token="<|im_end|>",
    after_end="\n",
    result_role="user",
    result="<tool_response>\n{}\n</tool_response>",
    document_end="<|im_end|>",
    tool_format="qwen",
)
_LLAMA3 = TemplateSpec(
    header="<|start_header_id|>{}<|end_header_id|>\n\n",
    end_token="<|eot_id|>",
    after_end="",
    result_role="ipython",
    result="{}",
    document_end="<|end_of_text|>",
    tool_format="llama3",
    starts_with_bos=True,
)
_CHATML = replace(_QWEN, result_role="tool", result="{}", tool_format=None)
_SMOLLM = replace(_CHATML, result_role="user", document_end="")
NAMED_TEMPLATES = {
    "qwen": replace(
        _QWEN, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    ),
    "qwen2_vl": replace(_QWEN, default_system="You are a helpful assistant."),
    "qwen3": replace(_QWEN, thinks=True),
    "qwen3_nothink": _QWEN,
    "qwen3_vl": replace(_QWEN, thinks=True),
    "qwen3_vl_nothink": _QWEN,
    "qwen3_5": replace(_QWEN, tool_format="qwen3_5", thinks=True),
    "qwen3_5_nothink": replace(_QWEN, tool_format="qwen3_5"),
    "qwen3_6": replace(_QWEN, tool_format="qwen3_5", thinks=True),
    "qwen3_8": replace(
        _QWEN, tool_format="qwen3_8", thinks=True, preserves_thinking=True, reasoning_effort="xhigh"
    ),
    "llama3": _LLAMA3,
    "chatml": _CHATML,
    "smollm": _SMOLLM,
    "smollm2": replace(
        _SMOLLM, default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."
    ),
}


def find_layout(options: TemplateOptions) -> tuple[TemplateSpec, ToolFormat | None]:
    if options.name not in NAMED_TEMPLATES:
        raise TigonError(
            f"template: {options.name} is not supported. Use one of {', '.join(NAMED_TEMPLATES)}, or "
            "remove the key to use the model's own."
        )
    layout = NAMED_TEMPLATES[options.name]
    if (tool_format := options.tool_format or layout.tool_format) and tool_format not in TOOL_FORMATS:
        raise TigonError(f"tool_format: {tool_format} is not supported. Use {', '.join(TOOL_FORMATS)}.")
    if options.reasoning_effort and not (layout.reasoning_effort and options.reasoning_effort in EFFORTS):
        raise TigonError(
            f"template {options.name} has no reasoning_effort {options.reasoning_effort}. Only qwen3_8 has "
            f"any: {', '.join(EFFORTS)}."
        )
    return layout, TOOL_FORMATS[tool_format] if tool_format else None


def with_defaults(options: TemplateOptions, layout: TemplateSpec) -> TemplateOptions:
    """The options, with the layout's value for each that is left to the template."""
    system, preserves = options.default_system, options.preserve_thinking
    return replace(
        options,
        default_system=layout.default_system if system is None else system,
        preserve_thinking=layout.preserves_thinking if preserves is None else preserves,
        reasoning_effort=options.reasoning_effort or layout.reasoning_effort,
    )


class NamedTemplate:
    """Writes a chat with one of LLaMA-Factory's templates."""

    def __init__(self, tokens: TextTokenizer, options: TemplateOptions, bos_token: str | None) -> None:
        layout, self._tool_format = find_layout(options)
        self.layout, self._tokens, self._options = layout, tokens, with_defaults(options, layout)
        self._opening = [bos_token] if layout.starts_with_bos and bos_token else []
        self._ending = layout.end_token + layout.after_end

    def write(self, chat: Chat) -> tuple[Ids, list[int]]:
        """The ids, and where each reply starts and stops in them."""
        options = self._options.for_chat(chat)
        if not self.layout.thinks and options.enable_thinking is not False:
            for index, turn in enumerate(chat.turns):
                if has_thought_apart(turn) and options.trains(chat, index):
                    raise no_place_for_thought(f"template {options.name}")
        return self._write(chat, options)

    def write_prompt(self, chat: Chat) -> Ids:
        """Returns the chat's ids up to where its last reply starts."""
        ids, bounds = self._write(chat, self._options.for_chat(chat))
        return ids[: bounds[-2]]

    def _write(self, chat: Chat, options: TemplateOptions) -> tuple[Ids, list[int]]:
        system, turns = (
            ("", chat.turns) if chat.turns[0].role != "system" else (chat.turns[0].text, chat.turns[1:])
        )
        prompt = [*self._opening, *self._system(system or options.default_system or "", chat, options)]
        groups: list[list[str]] = []
        asked: list[Turn] = []
        remaining = sum(turn.role == "assistant" for turn in turns)
        for turn in turns:
            if turn.role != "assistant":
                asked.append(turn)
                continue
            prompt.append(self._question(asked))
            remaining -= 1
            text, needs_thought = self._thought_through(
                turn, options, is_last=remaining < chat.compared_replies
            )
            reply = self._reply(text, turn)
            if needs_thought and options.enable_thinking:
                reply.insert(0, THOUGHT_START + THOUGHT_END)
            elif needs_thought:
                prompt.append(THOUGHT_START + THOUGHT_END)
            groups += [prompt, reply]
            prompt, asked = [], []
        return self._tokens.encode(groups)

    @property
    def _tools(self) -> ToolFormat:
        if self._tool_format is None:
            raise TigonError(
                f"the row uses tools, but template {self._options.name} has no format for them. Set "
                f"tool_format to one of {', '.join(TOOL_FORMATS)}."
            )
        return self._tool_format

    @property
    def end_of_reply(self) -> str:
        return self.layout.end_token

    def _system(self, text: str, chat: Chat, options: TemplateOptions) -> list[str]:
        tools = self._tools.describe(chat.tools) if chat.tools else ""
        if options.reasoning_effort:
            effort = "" if options.enable_thinking is False else EFFORTS[options.reasoning_effort]
            text = "\n\n".join(filter(None, (effort, tools.lstrip("\n"), text.strip())))
        else:
            text += tools
        if not text and chat.tools is None:
            return []
        return [self.layout.header.format("system") + self._tokens.guard(text) + self._ending]

    def _question(self, asked: list[Turn]) -> str:
        role, text = "user", BETWEEN_RESULTS.join(turn.text for turn in asked)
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

    def _thought_through(self, turn: Turn, options: TemplateOptions, *, is_last: bool) -> tuple[str, bool]:
        """A reply's text with the thoughts that it keeps, and whether an empty one must come before it."""
        text = turn.text
        if not self.layout.thinks:
            return text, False
        if turn.reasoning:
            thought, text = split_thought(turn)
            text = THOUGHT_START + thought.strip("\n") + THOUGHT_END + text
        if options.last_reply_only and not is_last:
            return text if options.preserve_thinking else without_thoughts(text), False
        if options.mask_history and not options.preserve_thinking and not is_last:
            return without_thoughts(text), False
        if options.enable_thinking is False:
            text = without_thoughts(text)
        return text, "<think>" not in text and "</think>" not in text
