"""A chat as token ids, by the model's own chat template, with the tokens that carry loss marked."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from tigon.data.chats import Chat, Turn
from tigon.errors import TigonError

IMAGE_MARKER = "<image>"

Message = dict[str, object]

_PROBE_QUESTION: Message = {"role": "user", "content": "probe-question"}
_PROBE_REPLY: Message = {"role": "assistant", "content": "probe-reply"}


class ChatTemplate:
    """Tokenises chats exactly as `apply_chat_template` does, and finds the replies in the result.

    A template may rewrite a reply once another turn follows it: Qwen3's drops the reasoning. So a chat
    that ends on a reply need not render to a prefix of the whole, while one that ends on a question does.
    Replies are therefore located only by rendering chats that end on a question.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        # Llama 3's template prints the date, which must not change between two renderings of a chat.
        self._now = datetime.now()

        reply = str(_PROBE_REPLY["content"])
        prompt = self._render([_PROBE_QUESTION], prompt=True)
        as_last = self._render([_PROBE_QUESTION, _PROBE_REPLY])
        as_history = self._render([_PROBE_QUESTION, _PROBE_REPLY, _PROBE_QUESTION])
        # What closes a reply, such as "<|im_end|>\n".
        self._ending = _common_start(as_last.partition(reply)[2], as_history.partition(reply)[2])
        # What a prompt has that an earlier turn lacks, such as a thinking model's "<think>\n".
        self._prompt_only = prompt.removeprefix(_common_start(prompt, as_history))
        if not self._ending:
            raise TigonError(
                "The model's chat template puts no end token after a reply, so the model could not learn "
                "to stop. Put a template that does in the model's chat_template.jinja."
            )

    def encode(self, chat: Chat) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The ids, with one placeholder for each image, and whether each belongs to a reply."""
        messages = [_message(turn, has_images=bool(chat.images)) for turn in chat.turns]
        text = self._render(messages)
        # The callers apply cutoff_len, so the tokenizer's own warning about length would mislead.
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoding["offset_mapping"]).T
        in_reply = np.zeros(len(starts), dtype=np.bool_)
        for start, end in self._reply_spans(messages, text):
            in_reply |= (ends > start) & (starts < end)
        return np.array(encoding["input_ids"], dtype=np.int32), in_reply

    def _reply_spans(self, messages: list[Message], text: str) -> Iterator[tuple[int, int]]:
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = self._render(messages[:index], prompt=True)
            if not text.startswith(before):
                before = before.removesuffix(self._prompt_only)
            through = text
            if index < len(messages) - 1:
                followed = self._render([*messages[: index + 1], _PROBE_QUESTION])
                through = followed.rpartition(str(_PROBE_QUESTION["content"]))[0]
            end = through.rfind(self._ending, len(before))
            if end < 0 or not text.startswith(before) or not text.startswith(through):
                raise TigonError(
                    f"the model's chat template moves text between turns, so the reply in turn {index + 1} "
                    "cannot be located. Split the chat into rows of one exchange each."
                )
            yield len(before), end + len(self._ending)

    def _render(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),  # type: ignore[arg-type]  # Annotated for string content only.
                tokenize=False,
                add_generation_prompt=prompt,
                strftime_now=self._now.strftime,
            )
        except (TemplateError, ArithmeticError, TypeError, ValueError) as error:
            raise TigonError(f"the model's chat template failed: {error}") from error
        assert isinstance(text, str)
        return text


def count_image_markers(chat: Chat) -> int:
    """Only a user can show an image; in any other turn the marker is plain text."""
    return sum(turn.text.count(IMAGE_MARKER) for turn in chat.turns if turn.role == "user")


def _common_start(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first


def _message(turn: Turn, *, has_images: bool) -> Message:
    message: Message = {"role": turn.role, "content": turn.text}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if has_images and turn.role == "user":
        first, *rest = turn.text.split(IMAGE_MARKER)
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        message["content"] = parts
    return message
