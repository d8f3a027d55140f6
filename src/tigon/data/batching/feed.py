"""Feeds a run its steps, and counts the rows that turn out to be bad on the way."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from itertools import islice

from tigon.data.batching.loader import LoadedStep, StepLoader
from tigon.data.batching.order import Position, StepOrder
from tigon.data.stats import describe
from tigon.errors import SharedError
from tigon.runtime.files import Origin

_NAMED_FAULTS = 100
_FEWEST_TO_STOP = 20  # A few bad rows early on are no share yet.


class DataFeed:
    """Yields a run's steps and counts its bad rows.

    `identity` describes the data. A saved position is valid only while that stays the same.
    """

    def __init__(
        self,
        order: StepOrder,
        loader: StepLoader,
        identity: Mapping[str, object],
        max_bad_share: float,
        say: Callable[[str], None],
    ) -> None:
        self.order, self.identity = order, dict(identity)
        self._loader, self._max_bad_share, self._say = loader, max_bad_share, say
        self._bad: set[Origin] = set()

    @property
    def skipped(self) -> int:
        return len(self._bad)

    def steps(self, count: int, after: Position | None = None) -> Generator[LoadedStep, None, None]:
        met = bad = 0
        with closing(self._loader.load(islice(self.order.steps(after), count))) as loaded:
            for planned, batches in loaded:
                met += planned.rows
                bad += len(planned.faults)
                for fault in planned.faults:
                    if fault.origin not in self._bad and self.skipped < _NAMED_FAULTS:
                        self._say(f"skipped {describe(fault)}")
                    self._bad.add(fault.origin)
                # This happens, for example, when the disk with the images has gone.
                if bad >= _FEWEST_TO_STOP and bad > self._max_bad_share * met:
                    raise SharedError(
                        f"{bad:,} of the {met:,} rows met by step {planned.number} are bad, above "
                        f"max_bad_share ({self._max_bad_share:g}). Check them with tigon data, or raise it."
                    )
                yield planned, batches
