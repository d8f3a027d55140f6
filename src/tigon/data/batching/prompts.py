"""Rows as prompts for the model to complete, with what a reward needs to know of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tigon.data.batching.loader import PrefetchLoader
from tigon.data.batching.windows import RowEntry
from tigon.data.formats.turns import RewardInputs
from tigon.models.batch import Sample
from tigon.runtime.files import Origin


class PromptRecord(NamedTuple):
    """A prompt that is ready to be completed, with the row that it came from."""

    step: int
    number: int  # The prompt's index among the step's prompts, on all ranks.
    origin: Origin
    question: RewardInputs
    sample: Sample


@dataclass(frozen=True)
class PromptLoader(PrefetchLoader):
    """Loads single prompts in place of micro-batches.

    Of every `places` prompts, this rank takes the one at `place`.
    """

    place: int = 0
    places: int = 1

    def collate(
        self, step: int, turn: int, entries: Sequence[RowEntry], samples: list[Sample]
    ) -> PromptRecord:
        (entry,), (sample,) = entries, samples
        question = entry.item[0].question
        assert question
        return PromptRecord(step, self.place + turn * self.places, entry.origin, question, sample)
