"""Chats as training samples. Rows are checked and tokenised at once; images are decoded on demand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tigon.data.chats import Chat, parse_chat
from tigon.data.files import Origin
from tigon.data.images import ImageEncoder, find_image
from tigon.data.rows import stream_rows
from tigon.data.sources import Source
from tigon.data.template import Template
from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL, Sample


@dataclass(frozen=True)
class ChatEncoder:
    """What the model contributes to reading a dataset."""

    template: Template
    vocabulary_size: int
    images: ImageEncoder | None = None


@dataclass(frozen=True, slots=True)
class _Example:
    origin: Origin
    ids: NDArray[np.int32]
    in_reply: NDArray[np.bool_]
    images: tuple[Path, ...]
    image_tokens: tuple[int, ...]


@dataclass
class SourceSummary:
    name: str
    samples: int = 0
    tokens: int = 0
    images: int = 0
    shortened: int = 0
    skipped: list[Origin] = field(default_factory=list)

    def __str__(self) -> str:
        text = f"{self.name}: {self.samples:,} samples, {self.tokens:,} tokens, {self.images:,} images"
        if self.shortened:
            text += f"; {self.shortened:,} shortened to cutoff_len"
        if self.skipped:
            text += f"; {len(self.skipped):,} skipped, no reply within cutoff_len (first: {self.skipped[0]})"
        return text


class ChatDataset:
    def __init__(
        self,
        sources: Sequence[Source],
        encoder: ChatEncoder,
        *,
        cutoff_len: int,
        max_samples: int | None = None,
    ) -> None:
        self._encoder = encoder
        self._cutoff_len = cutoff_len
        self._examples: list[_Example] = []
        self.summaries = [self._add_source(source, max_samples) for source in sources]
        if not self._examples:
            raise TigonError(f"No reply starts within cutoff_len={cutoff_len} tokens. Raise cutoff_len.")

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Sample:
        example = self._examples[index]
        ids = torch.from_numpy(example.ids).long()
        labels = torch.where(torch.from_numpy(example.in_reply), ids, IGNORED_LABEL)
        if not example.images:
            return Sample(ids, labels)
        assert self._encoder.images is not None
        with _blaming(example.origin):
            pixel_values, grids = self._encoder.images.encode(example.images)
        return Sample(ids, labels, pixel_values=pixel_values, image_grid_thw=grids)

    def largest(self, samples: int) -> tuple[int, list[int], list[int]]:
        """Bounds on a micro-batch of that many: its labels, its samples' lengths and its images' tokens."""
        labelled = nlargest(samples, (int(example.in_reply.sum()) for example in self._examples))
        lengths = nlargest(samples, (len(example.ids) for example in self._examples))
        images = nlargest(samples, (example.image_tokens for example in self._examples), key=sum)
        return sum(labelled), lengths, list(chain.from_iterable(images))

    def _add_source(self, source: Source, max_samples: int | None) -> SourceSummary:
        summary = SourceSummary(source.name)
        for origin, row in islice(stream_rows(source), max_samples):
            with _blaming(origin):
                if isinstance(row, TigonError):
                    raise row
                chat = parse_chat(row, source.row_format)
                self._check_media(chat)
                paths = [find_image(str(name), source.media_folders) for name in chat.images]
                ids, in_reply, spans = self._tokenise(chat, paths)

            # Tokens after the last one with loss teach nothing. Ending there also keeps every image whole,
            # because replies hold none.
            with_loss = np.flatnonzero(in_reply[: self._cutoff_len])
            if with_loss.size == 0:
                summary.skipped.append(origin)
                continue
            end = int(with_loss[-1]) + 1
            sizes = tuple(len(span) for span in spans if span.start < end)
            images = tuple(paths[: len(sizes)])
            self._examples.append(_Example(origin, ids[:end].copy(), in_reply[:end].copy(), images, sizes))
            summary.samples += 1
            summary.tokens += end
            summary.images += len(images)
            summary.shortened += len(ids) > self._cutoff_len
        if not summary.samples and not summary.skipped:
            raise TigonError(f"dataset {source.name!r} has no rows: it is empty.")
        return summary

    def _check_media(self, chat: Chat) -> None:
        if chat.videos or chat.has_boxes or any(isinstance(image, bytes) for image in chat.images):
            raise TigonError("videos, boxes and images given as bytes are not supported yet.")
        if self._encoder.images is None and chat.images:
            raise TigonError("the row has images, but the model reads only text. Use a Qwen3-VL model.")

    def _tokenise(
        self, chat: Chat, paths: Sequence[Path]
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_], list[range]]:
        """The ids with every image at its full length, which of them carry loss, and where images lie."""
        ids, weights, _ = self._encoder.template.encode(chat)
        if not np.isin(weights, (0, 1)).all():
            raise TigonError("`loss_scale` is not supported yet. Remove it.")
        in_reply = weights > 0
        if (largest := ids.max()) >= self._encoder.vocabulary_size:
            raise TigonError(
                f"the tokenizer gives the id {largest}, but the model's vocabulary has only "
                f"{self._encoder.vocabulary_size} entries. Put the model's own tokenizer in its folder."
            )
        if not paths:
            return ids, in_reply, []
        images = self._encoder.images
        assert images is not None
        placeholders = np.flatnonzero(ids == images.token_id)
        if len(placeholders) != len(paths):
            raise TigonError(
                f"the model's chat template wrote the image token (id {images.token_id}) {len(placeholders)} "
                f"time(s) for {len(paths)} image(s). Use the tokenizer and template made for this model."
            )
        lengths = np.ones(len(ids), dtype=np.int64)
        lengths[placeholders] = [images.count_tokens(path) for path in paths]
        starts = lengths.cumsum() - lengths
        spans = [range(starts[place], starts[place] + lengths[place]) for place in placeholders]
        return ids.repeat(lengths), in_reply.repeat(lengths), spans


@contextmanager
def _blaming(origin: Origin) -> Iterator[None]:
    try:
        yield
    except (TigonError, OSError) as error:
        raise TigonError(f"{origin}: {error}") from error
