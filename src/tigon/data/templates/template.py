"""Chats and documents as token ids, with the weight of each token's loss."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from tigon.data.formats.chats import check_markers
from tigon.data.formats.turns import Chat, Turn
from tigon.data.templates.named_templates import NamedTemplate
from tigon.data.templates.options import TemplateOptions
from tigon.data.templates.own_template import OwnTemplate, common_start
from tigon.data.templates.thoughts import THOUGHT_END, THOUGHT_START, has_thought_apart
from tigon.data.templates.tokens import WINDOW, Ids, TextTokenizer
from tigon.errors import TigonError

__all__ = ["Encoded", "Template", "TemplateOptions", "make_template"]

_EXCHANGE = (Turn("user", "Hi"), Turn("assistant", "Hello"))
_PROBES = {
    "one exchange": Chat(_EXCHANGE),
    "two exchanges": Chat((Turn("system", "Be brief."), *_EXCHANGE, *_EXCHANGE)),
}


class Encoded(NamedTuple):
    """A chat's token ids and loss weights, before its media tokens are expanded."""

    ids: Ids  # An image or a video is one token, between vision_start and vision_end. See also token_count.
    weights: NDArray[np.float32]  # The factor on each token's loss; 0 for none.
    exchanges: list[tuple[int, int]]  # The tokens of each prompt and its reply, which sum to len(ids).


class Template:
    """Encodes chats and documents, from any thread. `notes` are shown to the user at the start of a run."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: TemplateOptions, tokens: TextTokenizer
    ) -> None:
        self._options, self._tokens = options, tokens
        self._opening = tokens.opening(tokenizer.bos_token_id)
        self._document_end: int | None = tokenizer.eos_token_id
        # Documents need no chat template, so the lack of one is an error only once there is a chat.
        self._writer: NamedTemplate | OwnTemplate | str
        try:
            self._writer = OwnTemplate(tokenizer, tokens, options)
        except TigonError as error:
            self._writer = str(error)

        self.notes: list[str] = []
        if options.name is not None:
            own, named = self._writer, NamedTemplate(tokens, options, tokenizer.bos_token)
            self._writer = named
            if (document_end := tokens.id_of(named.layout.document_end)) is not None:
                self._document_end = document_end
            self.notes = [f"Template: LLaMA-Factory's {options.name}.", *self._warnings(named, own)]
        elif isinstance(self._writer, OwnTemplate):
            self.notes = ["Template: the model's own."]

    def require_chats(self) -> NamedTemplate | OwnTemplate:
        """Raises now what `encode` would raise for every chat."""
        if isinstance(self._writer, str):
            raise TigonError(self._writer)
        return self._writer

    def encode(self, chat: Chat) -> Encoded:
        writer, options = self.require_chats(), self._options
        if chat.has_boxes:
            raise ValueError("The chat's boxes must be written in first, by with_boxes.")
        self._check_markers(chat)
        ids, bounds = writer.write(self._abridged(chat))
        self._check_media_tokens(chat, ids)

        reply_weights = [turn.weight for turn in chat.turns if turn.role == "assistant"]
        if options.last_reply_only:
            bounds, reply_weights = bounds[-2 * chat.compared_replies :], [1.0] * chat.compared_replies
        elif options.mask_history:
            reply_weights[:-1] = [0.0] * (len(reply_weights) - 1)
        weights = np.full(len(ids), options.train_on_prompt and not options.last_reply_only, dtype=np.float32)
        exchanges, at = [], 0
        for start, stop, weight in zip(bounds[::2], bounds[1::2], reply_weights, strict=True):
            weights[start:stop] = weight
            if options.ignore_empty_think:
                self._mask_empty_thought(ids, weights, start)
            exchanges.append((start - at, stop - start))
            at = stop
        # A template may write more after the last reply's ending.
        exchanges[-1] = (exchanges[-1][0], exchanges[-1][1] + len(ids) - at)
        return Encoded(ids, weights, exchanges)

    def encode_pair(self, chosen: Chat, rejected: Chat) -> tuple[Encoded, Encoded]:
        """Encodes a preference pair, so that both replies follow the same prompt tokens.

        A named template may end a prompt with an empty thought, depending on the reply. As in LLaMA-Factory,
        the chosen reply decides for both.
        """
        first, second = self.encode(chosen), self.encode(rejected)
        if self._options.name is None or chosen.turns[:-1] != rejected.turns[:-1]:
            return first, second
        ((prompt, _),), ((own_prompt, reply),) = first.exchanges, second.exchanges
        ids = np.concatenate([first.ids[:prompt], second.ids[own_prompt:]])
        weights = np.concatenate([first.weights[:prompt], second.weights[own_prompt:]])
        return first, Encoded(ids, weights, [(prompt, reply)])

    def encode_prompt(self, chat: Chat) -> Ids:
        """Returns the chat's ids up to where its last reply would start."""
        self._check_markers(chat)
        ids = self.require_chats().write_prompt(self._abridged(chat))
        self._check_media_tokens(chat, ids)
        return ids

    @property
    def end_of_reply(self) -> int | None:
        """The id of the token that ends a reply, if the ending is one token."""
        return self._tokens.id_of(self.require_chats().end_of_reply)

    def system_length(self, prompt: Ids) -> int:
        """Counts the tokens of a first prompt that come before the user's turn, under the model's own
        template.
        """
        writer = self.require_chats()
        if not isinstance(writer, OwnTemplate) or not writer.user_header:
            return 0
        header, _ = self._tokens.encode([[writer.user_header]])
        for start in np.flatnonzero(prompt == header[0]).tolist():
            if np.array_equal(prompt[start : start + len(header)], header):
                return int(start)
        return 0

    def encode_document(self, text: str, has_media: bool = False) -> Ids:
        if self._document_end is None:
            raise TigonError(
                "The tokenizer has no eos_token to end a document. Set it in tokenizer_config.json."
            )
        text = self._tokens.guard_media(text)
        ids, _ = self._tokens.encode([[self._tokens.with_media(text) if has_media else text]])
        return np.concatenate([np.array(self._opening, np.int32), ids, [self._document_end]], dtype=np.int32)

    @cached_property
    def _empty_thought(self) -> Ids:
        return self._tokens.encode([[THOUGHT_START + THOUGHT_END]])[0]

    def _mask_empty_thought(self, ids: Ids, weights: NDArray[np.float32], reply_start: int) -> None:
        """The block may begin before its reply does, since a prompt can supply its first tokens."""
        size = len(self._empty_thought)
        for first in range(max(0, reply_start - size + 1), reply_start + 1):
            if np.array_equal(ids[first : first + size], self._empty_thought):
                weights[first : first + size] = 0

    def _abridged(self, chat: Chat) -> Chat:
        """Templates copy their texts several times, so a long one is abridged before they see it."""
        if all(len(turn.text) + len(turn.reasoning) <= WINDOW for turn in chat.turns):
            return chat
        guard, turns = self._tokens.guard, []
        for turn in chat.turns:
            # Two copies of one thought would be abridged differently.
            reasoning = turn.reasoning if has_thought_apart(turn) else ""
            turns.append(replace(turn, text=guard(turn.text), reasoning=guard(reasoning)))
        return replace(chat, turns=tuple(turns))

    def _check_markers(self, chat: Chat) -> None:
        if not self._tokens.media_ids:
            if chat.images or chat.videos:
                raise TigonError("the row has media, but the model reads only text. Use a Qwen3-VL model.")
            return
        for kind, media in (("image", chat.images), ("video", chat.videos)):
            check_markers(
                kind, len(media), sum(t.text.count(f"<{kind}>") for t in chat.turns if t.shows_media)
            )

    def _check_media_tokens(self, chat: Chat, ids: Ids) -> None:
        kinds = (("image", chat.images), ("video", chat.videos))
        for (kind, media), token_id in zip(kinds, self._tokens.media_ids, strict=False):
            if (written := np.count_nonzero(ids == token_id)) != len(media):
                raise TigonError(
                    f"the chat template wrote the {kind} token (id {token_id}) {written} time(s) for "
                    f"{len(media)} {kind}(s). Use the tokenizer and template made for this model."
                )

    def _warnings(self, named: NamedTemplate, own: OwnTemplate | NamedTemplate | str) -> list[str]:
        name = self._options.name
        if self._tokens.id_of(named.layout.end_token) is None:
            return [
                f"Warning: template {name} is for another model: this one has no {named.layout.end_token}."
            ]
        if isinstance(own, str):
            return []
        for case, chat in _PROBES.items():
            try:
                ours, theirs = (self._tokens.decode(writer.write(chat)[0]) for writer in (named, own))
            except TigonError:  # Some templates take no system turn.
                continue
            if ours != theirs:
                start = max(0, len(common_start(ours, theirs)) - 10)
                return [
                    f"Warning: template {name} differs from the model's own, with which it was trained. In a "
                    f"chat of {case} it writes {ours[start : start + 50]!r} for "
                    f"{theirs[start : start + 50]!r}. Remove `template` to train with the model's own."
                ]
        return []


def make_template(
    tokenizer: PreTrainedTokenizerBase, options: TemplateOptions, media_token_ids: Sequence[int] = ()
) -> Template:
    """Builds the template.

    `media_token_ids` is (image, video, vision_start, vision_end), or empty for a text model.
    """
    if options.mask_history and options.train_on_prompt:
        raise TigonError("mask_history and train_on_prompt contradict each other. Set only one.")
    if options.tool_format and options.name is None:
        raise TigonError("tool_format applies only to a named template. Set `template`, or remove it.")
    return Template(tokenizer, options, TextTokenizer(tokenizer, media_token_ids, options.cutoff_len))
