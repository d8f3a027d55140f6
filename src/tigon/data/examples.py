"""Rows as token ids with their media still undecoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from tigon.data.form import DataForm
from tigon.data.formats.accounting import Accounting
from tigon.data.formats.chats import (
    Chat,
    boxes_of,
    parse_chat,
    parse_document,
    parse_pair,
    parse_prompt,
    with_boxes,
    without_reply,
)
from tigon.data.formats.columns import ColumnSettings
from tigon.data.formats.metadata import ids_of
from tigon.data.formats.turns import RewardInputs
from tigon.data.media.encoder import ImageSource, MediaEncoder, ShrunkImage, VideoSource, files_of
from tigon.data.readers.sources import Source
from tigon.data.templates.template import Encoded, Template
from tigon.data.templates.tokens import token_count
from tigon.data.templates.truncation import Exchange, Truncation, split_document
from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL, Sample

Ids = NDArray[np.int32]
Box = tuple[int, str, tuple[int, int, int, int]]  # A box has an image index, a label and corners.


class MediaTokens(NamedTuple):
    """The ids of the tokens that stand for media, and of the two that frame them."""

    image: int
    video: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Example:
    """One sequence, whose tokens see each other and nothing else."""

    ids: Ids
    weights: NDArray[np.float32] | NDArray[np.bool_]  # The factor on each token's loss.
    images: tuple[ImageSource, ...] = ()
    videos: tuple[VideoSource, ...] = ()
    frames: tuple[int, ...] = ()  # The token count of each image and each frame of video.
    shortened: bool = False
    boxes: Sequence[Box] = ()  # `tigon data` draws these.
    has_turned_boxes: bool = False
    question: RewardInputs | None = None  # A prompt that is to be completed has this.
    metadata: tuple[str, ...] = ()  # The row's filled keys that were not read.
    shrunk: tuple[ShrunkImage, ...] = ()

    @property
    def labelled(self) -> int:
        return int(np.count_nonzero(self.weights[1:]))


# The examples that stay together: a single one, a preference pair, or a row that was stored packed.
ExampleGroup = tuple[Example, ...]


def compact(weights: NDArray[np.float32]) -> NDArray[np.float32] | NDArray[np.bool_]:
    """Stores loss weights as booleans if they are all 0 or 1."""
    return weights if ((weights != 0) & (weights != 1)).any() else weights.astype(np.bool_)


def _paths(source: VideoSource) -> str | list[str | None] | None:
    """Returns the path of an image or a video, or of each of its frames. Bytes have none."""
    paths = [str(file) if isinstance(file, Path) else None for file in files_of(source)]
    return paths[0] if len(paths) == 1 else paths


class _Prepared(NamedTuple):
    chat: Chat  # The chat's boxes are written out as text.
    images: Sequence[ImageSource] = ()
    videos: Sequence[VideoSource] = ()
    boxes: Sequence[Box] = ()
    is_turned: bool = False


class _Expanded(NamedTuple):
    ids: Ids
    weights: NDArray[np.float32]
    images: list[ImageSource]
    videos: list[VideoSource]
    frames: list[int]


@dataclass(frozen=True)
class RowEncoder:
    """Turns a stored row into tokenised examples, truncated to `cutoff_len`."""

    form: DataForm
    template: Template
    tokenizer: PreTrainedTokenizerBase
    vocabulary_size: int
    truncation: Truncation
    media: MediaEncoder | None = None
    media_tokens: MediaTokens | None = None
    column_settings: ColumnSettings = field(default_factory=ColumnSettings)
    boxes_as_tokens: bool = False

    def encode(self, row: object, source: Source) -> list[ExampleGroup]:
        accounting = Accounting(self.column_settings, source.media_folders)
        if self.form is DataForm.DOCUMENT:
            items = self._document(row, source, accounting)
        elif self.form is DataForm.PROMPT:
            items = [(self._prompt(row, source, accounting),)]
        else:
            items = self._chats(row, source, accounting)
        return [tuple(self.annotated(example, accounting.metadata) for example in item) for item in items]

    def annotated(self, example: Example, metadata: tuple[str, ...] = ()) -> Example:
        """Adds what the run's summary says about an example: its unread keys and its shrunk images."""
        shrunk = self.media.shrunk(example.images) if self.media and example.images else ()
        return replace(example, metadata=metadata, shrunk=shrunk) if metadata or shrunk else example

    def _chats(self, row: object, source: Source, accounting: Accounting) -> list[ExampleGroup]:
        chats = (
            parse_pair(row, source.row_format, accounting)
            if self.form is DataForm.PAIR
            else [parse_chat(row, source.row_format, accounting)]
        )
        prepared = [self._prepared(chat, source.media_folders) for chat in chats]
        texts = [each.chat for each in prepared]
        encoded = (
            self.template.encode_pair(*texts) if self.form is DataForm.PAIR else [self._weighted(*texts)]
        )
        expanded = [self._exchanges(*both) for both in zip(encoded, prepared, strict=True)]
        # Both replies of a pair follow the same prompt, so the longer one decides the cut.
        longest = max(token_count(exchanges[-1][1].ids) for exchanges in expanded)
        return [
            tuple(
                replace(self._fitted(exchanges, longest), boxes=each.boxes, has_turned_boxes=each.is_turned)
                for exchanges, each in zip(expanded, prepared, strict=True)
            )
        ]

    def sample(self, example: Example) -> Sample:
        """Decodes an example's media, and returns it as the model's input."""
        ids, weights = torch.tensor(example.ids, dtype=torch.int64), torch.tensor(example.weights)
        return Sample(
            ids,
            torch.where(weights != 0, ids, IGNORED_LABEL),
            weights=weights if weights.is_floating_point() else None,
            **(self.media.encode(example.images, example.videos) if self.media else {}),
        )

    def text_of(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids)))

    def reply_of(self, ids: Sequence[int]) -> str:
        """Decodes generated ids, without special tokens."""
        return str(self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=True))

    def _weighted(self, chat: Chat) -> Encoded:
        """Encodes a chat, in which the pieces of one reply may have different weights.

        A piece ends where the chat's tokens part from those of a chat whose reply stops after that piece.
        That holds however the template rewrites thoughts and calls.
        """
        if not any(turn.beginnings for turn in chat.turns):
            return self.template.encode(chat)
        turns = [replace(turn, weight=1.0) if turn.beginnings else turn for turn in chat.turns]
        whole = self.template.encode(replace(chat, turns=tuple(turns)))
        ends = accumulate(map(sum, whole.exchanges))
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        for index, end, (_, length) in zip(replies, ends, whole.exchanges, strict=True):
            start = end - length
            for piece in turns[index].beginnings[:-1]:
                ids = self.template.encode(
                    replace(chat, turns=(*turns[:index], piece, *turns[index + 1 :]))
                ).ids
                differing = np.flatnonzero(ids[start:end] != whole.ids[start : min(end, len(ids))])
                stop = start + int(differing[0]) if len(differing) else min(end, len(ids))
                whole.weights[start:stop] *= piece.weight
                start = stop
            if turns[index].beginnings:
                whole.weights[start:end] *= chat.turns[index].weight
        return whole

    def _document(self, row: object, source: Source, accounting: Accounting) -> list[ExampleGroup]:
        document, cutoff_len = parse_document(row, source.row_format, accounting), self.truncation.cutoff_len
        if not (document.images or document.videos):
            pieces = split_document(self._checked(self.template.encode_document(document.text)), cutoff_len)
            return [(Example(piece, np.ones(len(piece), np.bool_)),) for piece in pieces]
        if not (self.media and self.media_tokens):
            raise TigonError("the row has media, but the model reads only text. Use a Qwen3-VL model.")
        ids = self._checked(self.template.encode_document(document.text, has_media=True))
        whole = self._expand(
            ids,
            np.isin(ids, self.media_tokens, invert=True).astype(np.float32),
            (self.media.find_image(item, source.media_folders) for item in document.images),
            (self.media.find_video(item, source.media_folders) for item in document.videos),
        )
        if len(whole.ids) > cutoff_len:
            raise TigonError(
                f"the document has {len(whole.ids):,} tokens, above cutoff_len={cutoff_len}, and splitting "
                "it would part its text from its media. Raise cutoff_len."
            )
        media = tuple(whole.images), tuple(whole.videos), tuple(whole.frames)
        return [(Example(whole.ids, compact(whole.weights), *media),)]

    def _prompt(self, row: object, source: Source, accounting: Accounting) -> Example:
        chat, question = parse_prompt(row, source.row_format, source.name, accounting)
        each = self._prepared(chat, source.media_folders)
        if chat.has_boxes:
            chat, question = without_reply(each.chat, question, chat.turns[-1].text)
        ids = self._checked(self.template.encode_prompt(chat))
        whole = self._expand(ids, np.zeros(len(ids), np.float32), iter(each.images), iter(each.videos))
        if len(whole.ids) > self.truncation.cutoff_len:
            raise TigonError(
                f"the prompt has {token_count(whole.ids):,} tokens, above "
                f"cutoff_len={self.truncation.cutoff_len}, and a shortened one would ask something else. "
                "Raise cutoff_len."
            )
        media = tuple(whole.images), tuple(whole.videos), tuple(whole.frames)
        paths = {"images": list(map(_paths, whole.images)), "videos": list(map(_paths, whole.videos))}
        identity = ids_of(question.columns) | {kind: listed for kind, listed in paths.items() if listed}
        question = replace(question, identity=identity)
        return Example(whole.ids, compact(whole.weights), *media, False, each.boxes, each.is_turned, question)

    def _checked(self, ids: Ids) -> Ids:
        if (largest := ids.max(initial=0)) >= self.vocabulary_size:
            raise TigonError(
                f"the tokenizer gives the id {largest}, but the model's vocabulary has only "
                f"{self.vocabulary_size} entries. Use the model's own tokenizer, or set resize_vocab: true."
            )
        return ids

    def _prepared(self, chat: Chat, folders: Sequence[Path]) -> _Prepared:
        if not (media := self.media):
            if chat.has_boxes:
                raise TigonError("the row has boxes, but the model reads only text. Use a Qwen3-VL model.")
            return _Prepared(chat)
        images = [media.find_image(item, folders) for item in chat.images]
        videos = [media.find_video(item, folders) for item in chat.videos]
        if not chat.has_boxes:
            return _Prepared(chat, images, videos)
        headers = [media.measure_image(image) for image in images]
        sizes = [(header.width, header.height) for header in headers]
        is_turned = any(header.rotated for header in headers)
        filled = with_boxes(chat, sizes, as_tokens=self.boxes_as_tokens)
        return _Prepared(filled, images, videos, boxes_of(chat, sizes), is_turned)

    def _exchanges(self, encoded: Encoded, prepared: _Prepared) -> list[tuple[_Expanded, _Expanded]]:
        """Returns each prompt and its reply, with their media tokens expanded to full length."""
        ids, weights, lengths = encoded
        self._checked(ids)
        waiting = iter(prepared.images), iter(prepared.videos)
        ends = pairwise(accumulate(chain.from_iterable(lengths), initial=0))
        parts = [self._expand(ids[start:end], weights[start:end], *waiting) for start, end in ends]
        return list(zip(parts[::2], parts[1::2], strict=True))

    def _expand(
        self,
        ids: Ids,
        weights: NDArray[np.float32],
        images: Iterator[ImageSource],
        videos: Iterator[VideoSource],
    ) -> _Expanded:
        result, tokens = _Expanded(ids, weights, [], [], []), self.media_tokens
        if (
            not self.media
            or not tokens
            or not len(places := np.flatnonzero((ids == tokens.image) | (ids == tokens.video)))
        ):
            return result
        written: list[int] = []
        factors: list[float] = []
        done = 0
        for place in places.tolist():
            written += ids[done : place - 1].tolist()
            factors += weights[done : place - 1].tolist()
            if ids[place] == tokens.image:
                result.images.append(next(images))
                count, stamps = self.media.measure_image(result.images[-1]).tokens, [""]
            else:
                result.videos.append(next(videos))
                count, times = self.media.measure_video(result.videos[-1])
                stamps = [f"<{seconds:.1f} seconds>" for seconds in times]
            for stamp in stamps:
                self._append_text(written, stamp)
                written += [tokens.start, *[int(ids[place])] * count, tokens.end]
                result.frames.append(count)
            factors += [weights[place]] * (len(written) - len(factors))
            done = place + 2
        return result._replace(
            ids=np.array([*written, *ids[done:]], np.int32),
            weights=np.array([*factors, *weights[done:]], np.float32),
        )

    def _append_text(self, ids: list[int], text: str) -> None:
        """Tokenises text together with a space or a sign before it, as the whole string would have been."""
        if not text:
            return
        backend = self.tokenizer.backend_tokenizer
        if ids and (last := backend.decode(ids[-1:])) and last.isascii() and not any(map(str.isalnum, last)):
            text = last + text
            ids.pop()
        ids += backend.encode(text, add_special_tokens=False).ids

    def _fitted(self, exchanges: list[tuple[_Expanded, _Expanded]], last_reply: int) -> Example:
        sizes = [
            Exchange(token_count(prompt.ids), token_count(reply.ids), bool(prompt.frames))
            for prompt, reply in exchanges
        ]
        sizes[-1] = sizes[-1]._replace(reply=last_reply)
        if self.truncation.keeps_last and not self.truncation.cuts_prompts:
            sizes[0] = sizes[0]._replace(system=self.template.system_length(exchanges[0][0].ids))
        kept = [
            (part, length)
            for parts, lengths in zip(exchanges, self.truncation.fit(sizes), strict=True)
            for part, length in zip(parts, lengths, strict=True)
            if length
        ]
        if not any(part.weights[:length].any() for part, length in kept):
            parts = list(chain.from_iterable(exchanges))
            if labelled := [index for index, part in enumerate(parts) if part.weights.any()]:
                before = parts[-2:-1] if self.truncation.keeps_last else parts[: labelled[0] | 1]
                raise TigonError(
                    f"no reply fits in cutoff_len={self.truncation.cutoff_len} after a prompt of "
                    f"{sum(token_count(part.ids) for part in before):,} tokens. Raise cutoff_len."
                )
            raise TigonError("no message carries a loss.")
        ids = np.concatenate([part.ids[:length] for part, length in kept])
        # Of a prompt that is cut back to its system turn, no media remain.
        whole = [part for part, length in kept if length >= len(part.ids)]
        return Example(
            ids,
            compact(np.concatenate([part.weights[:length] for part, length in kept])),
            tuple(image for part in whole for image in part.images),
            tuple(video for part in whole for video in part.videos),
            tuple(frame for part in whole for frame in part.frames),
            shortened=len(ids) < sum(len(part.ids) for part in chain.from_iterable(exchanges)),
        )
