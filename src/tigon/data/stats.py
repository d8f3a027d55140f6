"""Statistics of the rows that have been read: counts for each dataset, and the rows that are skipped."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice

from tigon.data.media.encoder import ShrunkImage
from tigon.data.mixture import EncodedRow, LazyRow
from tigon.errors import TigonError
from tigon.runtime import heartbeat
from tigon.runtime.terminal import printable

_NAMED_FAULTS = 20
_NAMED_COLUMNS = 50
_ROWS_PER_TASK = 32


@dataclass
class _Counts:
    rows: int = 0
    samples: int = 0
    tokens: int = 0
    images: int = 0
    videos: int = 0
    shortened: int = 0
    skipped: int = 0
    held_out: int = 0
    metadata: dict[str, None] = field(default_factory=dict)  # The columns that no sample uses, in order.

    def __str__(self) -> str:
        sizes = {"samples": self.samples, "tokens": self.tokens, "images": self.images, "videos": self.videos}
        losses = {
            "shortened to cutoff_len": self.shortened,
            "skipped": self.skipped,
            "left out as evaluation rows": self.held_out,
        }
        parts = (
            ", ".join(f"{count:,} {what}" for what, count in each.items() if count)
            for each in (sizes, losses)
        )
        return "; ".join(filter(None, parts))


class DataStats:
    """Counts the samples, tokens and bad rows of each dataset as rows are read."""

    def __init__(self) -> None:
        self.by_source: dict[str, _Counts] = {}
        self.faults: list[str] = []  # These describe the first few bad rows.
        self._turned_boxes = 0
        self._shrunk = Counter[ShrunkImage]()

    @property
    def rows(self) -> int:
        return sum(counts.rows for counts in self.by_source.values())

    @property
    def skipped(self) -> int:
        return sum(counts.skipped for counts in self.by_source.values())

    def add(self, encoded: EncodedRow) -> EncodedRow:
        counts = self.by_source.setdefault(encoded.source, _Counts())
        examples = list(chain.from_iterable(encoded.items))
        counts.rows += 1
        counts.samples += len(examples)
        counts.tokens += sum(len(example.ids) for example in examples)
        counts.images += sum(len(example.images) for example in examples)
        counts.videos += sum(len(example.videos) for example in examples)
        counts.shortened += any(example.shortened for example in examples)
        counts.skipped += bool(encoded.fault)
        counts.held_out += encoded.is_held_out
        counts.metadata |= dict.fromkeys(key for example in examples for key in example.metadata)
        self._turned_boxes += any(example.has_turned_boxes for example in examples)
        self._shrunk.update(image for example in examples for image in example.shrunk)
        if encoded.fault and len(self.faults) < _NAMED_FAULTS:
            self.faults.append(describe(encoded))
        return encoded

    def lines(self) -> list[str]:
        return self.counts() + [f"skipped {line}" for line in self._named_faults()]

    def counts(self) -> list[str]:
        lines = []
        for name, counts in self.by_source.items():
            lines.append(f"{name}: {counts}")
            if keys := list(counts.metadata):
                more = f" and {len(keys) - _NAMED_COLUMNS:,} more" * (len(keys) > _NAMED_COLUMNS)
                lines.append(printable(f"{name}: not trained on: {', '.join(keys[:_NAMED_COLUMNS])}{more}"))
        if self._shrunk:
            lines.append(self._shrinking())
        if self._turned_boxes:
            lines.append(
                f"{self._turned_boxes:,} rows have boxes on an image that its EXIF tag turns. "
                "They are read as lying on the upright image"
            )
        return lines

    def require_usable_rows(self, max_bad_share: float, names_them: bool = True) -> None:
        """Refuses data that has too many bad rows, or that is mostly evaluation rows."""
        if self.skipped == self.rows or self.skipped > max_bad_share * self.rows:
            advice = (
                ""
                if self.skipped == self.rows
                else f", above max_bad_share ({max_bad_share:g}). Mend them, or raise it"
            )
            head = f"{self.skipped:,} of the {self.rows:,} rows that were read are bad{advice}"
            message = "\n  ".join([f"{head}:", *self._named_faults()]) if names_them else f"{head}."
            raise TigonError(message if self.rows else "The data has no rows.")
        held_out = sum(counts.held_out for counts in self.by_source.values())
        if 2 * held_out > self.rows - self.skipped:
            raise TigonError(
                f"{held_out:,} of the {self.rows:,} training rows that were read are also evaluation rows, "
                "which are never trained on. Evaluate on other rows, or set allow_eval_overlap: true."
            )

    def _shrinking(self) -> str:
        by_scale, count = sorted(self._shrunk, key=lambda image: image.scale), self._shrunk.total()
        running = accumulate(self._shrunk[image] for image in by_scale)
        median = next(image for image, seen in zip(by_scale, running, strict=True) if 2 * seen >= count)
        before, after = (f"{size.width} x {size.height}" for size in by_scale[0])
        images = sum(counts.images for counts in self.by_source.values())
        return (
            f"{count:,} of {images:,} images are shrunk, to a median of {median.scale:.0%} of their width, "
            f"and at most from {before} to {after}; image_max_pixels sets the limit"
        )

    def _named_faults(self) -> list[str]:
        more = self.skipped - len(self.faults)
        return self.faults + ([f"{more:,} more, which tigon data lists"] if more else [])


def describe(encoded: EncodedRow) -> str:
    return printable(f"{encoded.origin}: {encoded.fault}")


def read_all(rows: Iterable[LazyRow], workers: int) -> Iterator[EncodedRow]:
    """Encodes rows on several threads, in order and a bounded distance ahead."""
    workers, waiting = min(workers, len(os.sched_getaffinity(0))), iter(rows)
    if workers == 1:
        for row in waiting:
            heartbeat.beat()
            yield row()
        return
    ahead: deque[Future[list[EncodedRow]]] = deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="tigon-read") as pool:
        while (some := list(islice(waiting, _ROWS_PER_TASK))) or ahead:
            if some:
                ahead.append(pool.submit(_read, some))
            if not some or len(ahead) > 2 * workers:
                heartbeat.beat()
                yield from ahead.popleft().result()


def _read(rows: Iterable[LazyRow]) -> list[EncodedRow]:
    return [row() for row in rows]
