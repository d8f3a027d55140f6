"""Decides which samples each optimizer step trains on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from tigon.data.batching.windows import BatchItem, EpochSource
from tigon.data.mixture import EncodedRow
from tigon.data.stats import describe
from tigon.errors import TigonError

Position = dict[str, int]
_START: Position = {"step": 0, "epoch": 0, "window": 0, "unit": 0}


@dataclass(frozen=True)
class PlannedStep:
    """The samples of one optimizer step, before their media are decoded."""

    number: int  # Steps count from 1.
    epoch: float  # The number of epochs that are done after this step.
    micro_batches: Sequence[Sequence[BatchItem]]
    position: Position  # A resumed run goes on with the next step from here.
    faults: Sequence[EncodedRow] = ()
    rows: int = 0  # The number of rows, good or bad, that were first read for this step.


class _Taken(NamedTuple):
    batch_item: BatchItem
    window: int
    next_item: int
    share: float  # The fraction of the epoch that is done after its micro-batch.
    faults: Sequence[EncodedRow]
    rows: int
    digest: int | None


@dataclass(frozen=True)
class StepOrder:
    """Cuts endless epochs into steps. No sample is dropped, so an epoch's last step and micro-batch may be
    short.

    A window depends on the seed, the epoch and its own number alone, never on earlier draws.
    """

    epochs: EpochSource
    micro_batch_size: int
    accumulation_steps: int
    counted_size: int | None = None  # An epoch advances by micro-batches of this many, whatever size runs.

    @property
    def steps_per_epoch(self) -> int | None:
        return self.epochs.size and math.ceil(
            self.epochs.size / (self.micro_batch_size * self.accumulation_steps)
        )

    def steps(self, after: Position | None = None) -> Iterator[PlannedStep]:
        after, size = after or _START, self.micro_batch_size
        numbers = count(after["step"] + 1)
        for epoch in count(after["epoch"]):
            start = after if epoch == after["epoch"] else _START
            left: list[EncodedRow] = []
            batch_items = self._batch_items(epoch, start, left)
            if (upcoming := next(batch_items, None)) is None and not start["unit"]:
                cause = f" {len(left):,} are bad, such as {describe(left[0])}" if left else ""
                raise TigonError(
                    f"A whole pass over the data gave no usable row. Check it with tigon data.{cause}"
                )
            while upcoming is not None:
                taken = [upcoming, *islice(batch_items, size * self.accumulation_steps - 1)]
                number, last, upcoming = next(numbers), taken[-1], next(batch_items, None)
                trailing = [] if upcoming else left
                yield PlannedStep(
                    number,
                    epoch + (last.share if upcoming else 1.0),
                    [
                        [each.batch_item for each in taken[first : first + size]]
                        for first in range(0, len(taken), size)
                    ],
                    {"step": number, "epoch": epoch, "window": last.window, "unit": last.next_item}
                    | ({} if last.digest is None else {"digest": last.digest}),
                    [fault for each in taken for fault in each.faults] + trailing,
                    sum(each.rows for each in taken) + len(trailing),
                )

    def _batch_items(self, epoch: int, start: Position, faults: list[EncodedRow]) -> Iterator[_Taken]:
        """Yields an epoch's batch items from a position on.

        A window's bad rows come with its next item, and those after the last item stay in `faults`.
        """
        rows, first_window, first_item = 0, start["window"], start["unit"]
        for number, window in enumerate(self.epochs.windows(epoch, first_window), first_window):
            if number == first_window and start.get("digest", window.digest) != window.digest:
                raise TigonError(
                    "The run cannot be resumed, because the stream's rows are not those that it has trained "
                    "on. Restore them, or start anew in another output_dir."
                )
            first = first_item if number == first_window else 0
            if counted := window.rows and not first:
                faults += window.faults
                rows += window.rows
            size = self.counted_size or self.micro_batch_size
            batches = math.ceil(len(window.batch_items) / size)
            for index in range(first, len(window.batch_items)):
                done = (index // size + 1) / batches
                yield _Taken(
                    window.batch_items[index],
                    number,
                    index + 1,
                    window.start + done * (window.end - window.start),
                    tuple(faults),
                    rows + (0 if counted else len(window.batch_items[index])),
                    window.digest,
                )
                faults.clear()
                rows = 0
