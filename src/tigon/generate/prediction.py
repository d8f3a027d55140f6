"""Completes and scores a whole dataset, for evaluation and for `tigon generate`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter

from tigon.data.batching.loader import StepLoader
from tigon.data.batching.order import StepOrder
from tigon.data.batching.windows import EpochSource
from tigon.data.stats import describe
from tigon.generate.generator import Generator
from tigon.generate.metrics import Record as Record
from tigon.generate.metrics import completion_metrics, pooled_means, report_reward_errors, reward_errors
from tigon.generate.requests import GenerationParams
from tigon.plan.decoding import MAX_ROWS
from tigon.runtime.host_group import HostGroup

# Each rank takes more prompts than it has slots, so that a slot which frees up early finds another.
_PROMPTS_AT_ONCE = 2 * MAX_ROWS


@dataclass(frozen=True)
class Prediction:
    """One pass of generation over `data`. Each rank completes the prompts that its `loader` gives it."""

    generator: Generator
    params: GenerationParams
    seed: int
    data: EpochSource
    loader: StepLoader
    host_group: HostGroup
    say: Callable[[str], None]

    def run(self, on_records: Callable[[Sequence[Record]], object]) -> dict[str, float]:
        """Returns the mean of each metric. `on_records` gets all ranks' records, in the data's order."""
        return pooled_means(self.metric_values(on_records))

    def metric_values(self, on_records: Callable[[Sequence[Record]], object]) -> list[dict[str, list[float]]]:
        """Does what `run` does, but returns every value, in parts that can be pooled with others."""
        order, all_metrics = StepOrder(self.data, 1, _PROMPTS_AT_ONCE * self.host_group.size), []
        for planned, prompts in self.loader.load(islice(order.steps(), order.steps_per_epoch)):
            for fault in planned.faults:
                self.say(f"skipped {describe(fault)}")
            groups = self.generator.generate(prompts, self.params, self.seed)
            numbered = [
                (prompt.number, self.generator.record(prompt, each))
                for prompt, group in zip(prompts, groups, strict=True)
                for each in group
            ]
            local = numbered, reward_errors(prompts, groups), completion_metrics(list(chain(*groups)))
            records, errors, metrics = zip(*self.host_group.gather(local), strict=True)
            all_metrics += metrics
            report_reward_errors(list(chain(*errors)), self.say)
            on_records([record for _, record in sorted(chain(*records), key=itemgetter(0))])
        return all_metrics


def as_lines(records: Iterable[Mapping[str, object]]) -> bytes:
    """Encodes records as JSON Lines."""
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return "".join(lines).encode(errors="backslashreplace")
