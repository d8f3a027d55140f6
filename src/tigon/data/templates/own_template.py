"""A chat written by the model's own chat template, with the ids that `apply_chat_template` gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tigon.data.formats.turns import IMAGE_MARKER, VIDEO_MARKER, Chat, ToolCall, Turn
from tigon.data.templates.options import TemplateOptions
from tigon.data.templates.thoughts import (
    THOUGHT_END,
    THOUGHT_START,
    has_thought_apart,
    no_place_for_thought,
    split_thought,
)
from tigon.data.templates.tokens import DISGUISE, Ids, TextTokenizer
from tigon.errors import TigonError

Message = Mapping[str, object]

_MARKERS = re.compile(f"({IMAGE_MARKER}|{VIDEO_MARKER})")
_QUESTION, _REPLY, _THOUGHT = "probe-question", "probe-reply", "probe-thought"
_ASKED: Message = {"role": "user", "content": _QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": _REPLY}


class OwnTemplate:
    """Renders a chat once, and finds each reply between the header and the ending that probes revealed.

    Rendering a chat's beginnings would not do: templates rewrite earlier turns, as Qwen3's drops their
    reasoning. Where a sample spells the header or the ending, it is disguised until the search is over.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, tokens: TextTokenizer, options: TemplateOptions
    ) -> None:
        if not tokenizer.chat_template:
            raise TigonError(
                "The model has no chat template. Set `template`, such as qwen3_nothink or llama3, or start "
                "from the model's Instruct release."
            )
        self._tokenizer, self._tokens, self._options = tokenizer, tokens, options
        # Llama 3's template prints the date, which must not change during a run.
        if options.reasoning_effort and "reasoning_effort" not in str(tokenizer.chat_template):
            raise TigonError("The model's chat template has no reasoning_effort. Remove the key.")
        self._strftime = datetime.now().strftime

        as_last = self._render([_ASKED, _ANSWERED])
        before, _, after = self._render([_ASKED, _ANSWERED, _ASKED]).partition(_REPLY)
        # Such as "<|im_end|>\n<|im_start|>assistant\n" and "<|im_end|>\n".
        self._header = before.rpartition(_QUESTION)[2].partition("<think>")[0]
        self._ending = common_start(as_last.partition(_REPLY)[2], after)
        if min(len(self._ending.strip()), len(self._header.strip())) < 2:
            raise TigonError(
                "The model's chat template puts no end token after a turn, so the model could not learn "
                "to stop. Set `template`, or put a template that does in the model's chat_template.jinja."
            )
        # What a prompt supplies of the reply, such as a thinking model's "<think>\n".
        self._supplied = {
            thinks: self._render([_ASKED], replace(options, enable_thinking=thinks), prompt=True).partition(
                self._header
            )[2]
            for thinks in (True, False)
        }
        self.user_header = after.partition(_QUESTION)[0].removeprefix(self._ending).rstrip()
        tokens.add_delimiters(as_last + after)
        self._spellings = (self._header.strip(), self._ending.strip())
        reasoned = {**_ANSWERED, "reasoning_content": _THOUGHT}
        inline = {**_ANSWERED, "content": THOUGHT_START + _THOUGHT + THOUGHT_END + _REPLY}
        thinking = replace(options, enable_thinking=True, preserve_thinking=True)
        self._reads_reasoning = _THOUGHT in self._render([_ASKED, reasoned], thinking)
        thoughtful = reasoned if self._reads_reasoning else inline
        self._writes_thoughts = _THOUGHT in self._render([_ASKED, thoughtful], thinking)
        self._can_preserve = _THOUGHT in self._render([_ASKED, thoughtful, _ASKED], thinking)
        self._writes_tools = self._probe_tools()

    def write(self, chat: Chat) -> tuple[Ids, list[int]]:
        """The ids, and where each reply starts and stops in them."""
        options = self._options.for_chat(chat)
        self._check_tools(chat)
        self._check_thoughts(chat, options)
        text, supplied = self._render_chat(chat), self._supplied[bool(options.enable_thinking)]
        places, at = [], 0
        replies = sum(turn.role == "assistant" for turn in chat.turns)
        while (start := text.find(self._header, at)) >= 0:
            start += len(self._header)
            if (end := text.find(self._ending, start)) < 0:
                break
            at = end + len(self._ending)
            places += [start + len(supplied) * text.startswith(supplied, start), at]
        if not len(places) // 2 == replies == text.count(self._header):
            raise TigonError(
                "the model's chat template does not write every reply alike, so they cannot be located. "
                "Set `template` to a named one."
            )
        return self._tokens.encode_and_find(text, places)

    def write_prompt(self, chat: Chat) -> Ids:
        """Returns the chat's ids up to where its last reply would start."""
        self._check_tools(chat)
        text = self._render_chat(replace(chat, turns=chat.turns[:-1]), prompt=True)
        return self._tokens.encode_and_find(text, ())[0]

    @property
    def end_of_reply(self) -> str:
        return self._ending.strip()

    def _check_tools(self, chat: Chat) -> None:
        if not self._writes_tools and (chat.tools or any(t.calls or t.role == "tool" for t in chat.turns)):
            raise TigonError("the model's chat template leaves out tools. Set `template` to a named one.")

    def _check_thoughts(self, chat: Chat, options: TemplateOptions) -> None:
        """Refuses a chat whose thoughts the template would lose against the settings."""
        if options.enable_thinking is False:
            return
        for index, turn in enumerate(chat.turns):
            if turn.role != "assistant" or not (turn.reasoning or "</think>" in turn.text):
                continue
            if not split_thought(turn)[0].strip():
                continue
            is_lost = not self._writes_thoughts or (not self._reads_reasoning and has_thought_apart(turn))
            if is_lost and options.trains(chat, index):
                raise no_place_for_thought("the model's chat template")
            is_earlier = any(later.role == "user" for later in chat.turns[index:])
            if is_earlier and options.preserve_thinking and not self._can_preserve:
                raise TigonError(
                    "preserve_thinking is set, but the model's chat template always drops earlier thoughts. "
                    "Set `template` to a thinking one, such as qwen3, or remove preserve_thinking."
                )

    def _probe_tools(self) -> bool:
        call = Turn("assistant", "", calls=(ToolCall("probe_call", {}),))
        tool = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
        turns = (Turn("user", _QUESTION), call, Turn("tool", "probe_result"), Turn("assistant", _REPLY))
        try:
            text = self._render_chat(Chat(turns, tools=(tool,)))
        except TigonError:
            return False
        return all(word in text for word in ("probe_tool", "probe_call", "probe_result"))

    def _render_chat(self, chat: Chat, *, prompt: bool = False) -> str:
        turns, options = list(chat.turns), self._options.for_chat(chat)
        if options.default_system and (turns[0].role != "system" or not turns[0].text):
            turns[: turns[0].role == "system"] = [Turn("system", options.default_system)]
        has_media = bool(chat.images or chat.videos)
        messages = [self._message(turn, options, has_media=has_media) for turn in turns]
        tools = self._guarded(chat.tools) if chat.tools else None
        return self._render(messages, options, tools=tools, prompt=prompt)

    def _message(self, turn: Turn, options: TemplateOptions, *, has_media: bool) -> Message:
        text, reasoning = turn.text, ""
        if turn.role == "assistant" and options.enable_thinking is False:
            text = split_thought(replace(turn, reasoning=""))[1]
        elif turn.role == "assistant" and self._reads_reasoning:
            # Qwen3.8's template does not look for a thought in the text, and would write an empty one first.
            reasoning, text = split_thought(turn)
        # A template puts its own space between the text and the calls.
        text = self._guarded(text.rstrip("\n") if turn.calls else text)
        message: dict[str, object] = {"role": turn.role, "content": text}
        if has_media and turn.shows_media and len(parts := _MARKERS.split(text)) > 1:
            message["content"] = [
                {"type": part.strip("<>")} if index % 2 else {"type": "text", "text": part}
                for index, part in enumerate(parts)
            ]
        # Without this key, Qwen3's template takes any </think> for a thought's end, and drops text.
        if reasoning or (turn.role == "assistant" and "</think>" in text):
            message["reasoning_content"] = self._guarded(reasoning)
        if turn.calls:
            calls = self._guarded([{"name": c.name, "arguments": c.arguments} for c in turn.calls])
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return message

    def _guarded(self, value: object) -> Any:
        if isinstance(value, str):
            text = self._tokens.guard(value)
            for spelling in self._spellings:
                text = text.replace(spelling, spelling[0] + DISGUISE + spelling[1:])
            return text
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        return [self._guarded(item) for item in value] if isinstance(value, list | tuple) else value

    def _render(
        self,
        messages: Sequence[Message],
        options: TemplateOptions | None = None,
        *,
        tools: Any = None,
        prompt: bool = False,
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),  # type: ignore[arg-type]  # Annotated for string content only.
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                strftime_now=self._strftime,
                **template_variables(options or self._options),
            )
        except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise TigonError(f"the model's chat template failed: {error}") from error
        assert isinstance(text, str)
        return text


def template_variables(options: TemplateOptions) -> dict[str, Any]:
    """The variables that a chat template is given. The others keep the template's own defaults."""
    variables = {
        "enable_thinking": None if options.enable_thinking else False,
        "preserve_thinking": options.preserve_thinking,
        "reasoning_effort": options.reasoning_effort,
    }
    return {name: value for name, value in variables.items() if value is not None}


def common_start(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first
