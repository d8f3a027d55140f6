"""Completes and scores a whole dataset."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from tigon.checkpoint.output_dir import run_files
from tigon.data.batching.loader import Loads
from tigon.data.batching.order import StepOrder
from tigon.data.batching.windows import Epochs
from tigon.data.survey import describe
from tigon.generate.generator import (
    Generator,
    faults_of,
    figures_of,
    pooled_means,
    report_faults,
)
from tigon.generate.requests import Decoding
from tigon.plan.decoding import MOST_ROWS
from tigon.runtime.host_group import HostGroup

_PROMPTS_AT_ONCE = 2 * MOST_ROWS  # on a rank, so that rows which end early find another

Record = dict[str, object]


@dataclass(frozen=True)
class Prediction:
    """Completes all of some data's prompts, each rank its share of the `loader`'s."""

    answerer: Generator
    how: Decoding
    seed: int
    data: Epochs
    loader: Loads
    host_group: HostGroup
    say: Callable[[str], None]

    def run(self, keep: Callable[[Sequence[Record]], object]) -> dict[str, float]:
        """Returns the means. `keep` gets the records as they come, in the data's order."""
        order, figures = StepOrder(self.data, 1, _PROMPTS_AT_ONCE * self.host_group.size), []
        for planned, asked in self.loader.load(islice(order.steps(), order.steps_per_epoch)):
            for fault in planned.faults:
                self.say(f"skipped {describe(fault)}")
            groups = self.answerer.answer(asked, self.how, self.seed)
            own = [
                (each.number, self.answerer.record(each, a))
                for each, g in zip(asked, groups, strict=True)
                for a in g
            ]
            told = self.host_group.gather((own, faults_of(asked, groups), figures_of(list(chain(*groups)))))
            records, faults, found = zip(*told, strict=True)
            figures += found
            report_faults(list(chain(*faults)), self.say)
            keep([record for _, record in sorted(chain(*records), key=itemgetter(0))])
        return pooled_means(figures)

    def evaluate(self, path: Path) -> dict[str, float]:
        records: list[Record] = []
        figures = self.run(records.extend)
        place = self.host_group.run_on_rank0(
            partial(run_files(path.parent).write, path.name, as_lines(records))
        )
        if place != path:
            self.say(f"{path} is not this run's file, so the predictions are in {place}.")
        return {f"eval_{name}": value for name, value in figures.items()}


def as_lines(records: Iterable[Mapping[str, object]]) -> bytes:
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return "".join(lines).encode(errors="backslashreplace")
