"""Keeps the rows that a run evaluates on out of those that it trains on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from tigon.data.fingerprint import media_files
from tigon.data.mixture import EncodedRow, IndexedDataset, LazyRow, Subset
from tigon.errors import TigonError


def hold_out(
    dataset: IndexedDataset, size: float, seed: int, copies: NDArray[np.uint64] | None = None
) -> tuple[IndexedDataset, IndexedDataset]:
    """The rows to train on and to evaluate on. Where no row is repeated, they are LLaMA-Factory's.

    Rows with the same value in `copies` go to the same side, and one of them is evaluated.
    """
    order = np.random.default_rng(seed).permutation(len(dataset))
    if copies is None:
        copies = np.arange(len(dataset), dtype=np.uint64)
    # Only a row's first copy can be drawn. Otherwise a small dataset that is repeated often would have a
    # copy of every row drawn, and none left to train on.
    distinct = order[np.isin(order, np.unique(copies, return_index=True)[1])]
    count = int(size) if size >= 1 else math.ceil(size * len(distinct))
    evaluated = distinct[:count]
    is_held = np.isin(copies[order], copies[evaluated])
    if is_held.all():
        advice = "Lower it" if count >= len(dataset) else "The others are copies; see allow_eval_overlap"
        raise TigonError(
            f"val_size: {size:g} leaves none of the {len(dataset):,} rows to train on. {advice}."
        )
    return Subset(dataset, order[~is_held]), Subset(dataset, evaluated)


class EvaluationRows:
    """Knows evaluation rows by their tokens and media, and so in any file, format or place."""

    def __init__(self) -> None:
        self._media_by_tokens: dict[bytes, set[bytes]] = {}

    def recording(self, rows: Iterable[LazyRow]) -> list[LazyRow]:
        """Wraps the rows so that each becomes known as it is read."""
        return [partial(self._record, row) for row in rows]

    def unless_known(self, row: LazyRow) -> EncodedRow:
        """Reads a training row, and gives no samples if it is an evaluation row."""
        encoded = row()
        media = self._media_by_tokens.get(_tokens_digest(encoded))
        if media and _media_digest(encoded) in media:
            return encoded._replace(items=(), is_held_out=True)
        return encoded

    def _record(self, row: LazyRow) -> EncodedRow:
        if (encoded := row()).items:
            self._media_by_tokens.setdefault(_tokens_digest(encoded), set()).add(_media_digest(encoded))
        return encoded


@dataclass(frozen=True)
class WithoutEvaluationRows:
    """A dataset whose copies of evaluation rows give no examples."""

    dataset: IndexedDataset
    evaluation: EvaluationRows

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int) -> EncodedRow:
        return self.evaluation.unless_known(partial(self.dataset.read, index))

    def sizes(self) -> NDArray[np.int64]:
        return self.dataset.sizes()


def _tokens_digest(encoded: EncodedRow) -> bytes:
    return xxh3_128(b"".join(example.ids.tobytes() for item in encoded.items for example in item)).digest()


def _media_digest(encoded: EncodedRow) -> bytes:
    """A file is known by its path, with links resolved, and media within a row by its bytes."""
    digest = xxh3_128()
    for example in (example for item in encoded.items for example in item):
        for file in media_files(example):
            digest.update(bytes(file.resolve()) if isinstance(file, Path) else file)
    return digest.digest()
