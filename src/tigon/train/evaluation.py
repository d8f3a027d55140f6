"""Evaluates a model by its loss and by what it generates, on all held-out data and on each dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tigon.checkpoint.output_dir import run_files
from tigon.data.batching.loader import StepLoader
from tigon.data.batching.order import StepOrder
from tigon.data.batching.windows import InMemoryEpochs
from tigon.data.stats import describe
from tigon.engine.step import TrainingStep
from tigon.generate.metrics import Metric, Record, pooled_means, scores_of
from tigon.generate.prediction import Prediction, as_lines
from tigon.models.batch import PackedBatch
from tigon.runtime.host_group import HostGroup

_REWARD_METRICS = ("reward", "reward_failures")


class Evaluated(NamedTuple):
    """The result of one evaluation."""

    metrics: dict[str, float]
    predictions: list[Record]


@dataclass(frozen=True)
class LossEvaluation:
    """The objective's loss and metrics, in steps of `micro_batches` micro-batches of `size` items."""

    step: TrainingStep
    loader: StepLoader
    datasets: Mapping[str, InMemoryEpochs]
    size: int
    micro_batches: int
    say: Callable[[str], None]

    def run(self) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Returns the means over all the data, and those of each dataset. Each row runs once."""
        results = {name: self._evaluate(data) for name, data in self.datasets.items()}
        by_dataset = {name: means for name, (means, _) in results.items()}
        counted = [(means, count) for means, count in results.values() if count]
        if len(counted) < 2:
            return (counted or list(results.values()))[0][0], by_dataset
        total = sum(count for _, count in counted)
        pooled = {
            name: sum(means[name] * count for means, count in counted) / total for name in counted[0][0]
        }
        return pooled, by_dataset

    def _evaluate(self, data: InMemoryEpochs) -> tuple[dict[str, float], int]:
        """Returns a dataset's means, and how many tokens or pairs they are over."""
        order, skipped = StepOrder(data, self.size, self.micro_batches), set()

        def steps() -> Iterator[Sequence[PackedBatch]]:
            for planned, batches in self.loader.load(islice(order.steps(), order.steps_per_epoch)):
                for fault in planned.faults:
                    self.say(f"skipped {describe(fault)}")
                    skipped.add(fault.origin)
                yield batches

        means = {name.removeprefix("eval_"): value for name, value in self.step.evaluate(steps()).items()}
        items = [entry.item for entry in chain.from_iterable(data.checked) if entry.origin not in skipped]
        if self.step.objective.averages_over_tokens:
            return means, sum(example.labelled for item in items for example in item)
        return means, len(items)


@dataclass(frozen=True)
class GenerationEvaluation:
    """The rewards and the `metrics` of the completions of each dataset's prompts."""

    datasets: Mapping[str, Prediction]
    metrics: Sequence[Metric]
    host_group: HostGroup

    def run(self, predictions: list[Record]) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Returns the scores of all the data and those of each dataset, and adds to `predictions`."""
        values, by_dataset = [], {}
        for name, prediction in self.datasets.items():
            records: list[Record] = []
            own = prediction.metric_values(records.extend)
            values += own
            predictions += records
            if len(self.datasets) > 1:
                by_dataset[name] = self._scores(own, records)
        return self._scores(values, predictions), by_dataset

    def _scores(
        self, values: Sequence[dict[str, list[float]]], records: Sequence[Record]
    ) -> dict[str, float]:
        has_rewards = any(prediction.generator.rewards for prediction in self.datasets.values())
        means = {k: v for k, v in pooled_means(values).items() if has_rewards or k not in _REWARD_METRICS}
        # A user's metric may not give the same value twice, and all ranks must rank the models alike.
        return self.host_group.run_on_rank0(partial(scores_of, self.metrics, records)) | means


@dataclass(frozen=True)
class Evaluation:
    """A run's evaluation. No update may be in progress while it runs."""

    losses: LossEvaluation | None
    generation: GenerationEvaluation | None
    host_group: HostGroup
    say: Callable[[str], None]

    @property
    def datasets(self) -> list[str]:
        """The names of the datasets that have metrics of their own, which one alone does not."""
        names = dict.fromkeys(
            name for part in (self.losses, self.generation) if part for name in part.datasets
        )
        return list(names) if len(names) > 1 else []

    def run(self) -> Evaluated:
        """Names the metrics as Trainer does: `eval_loss` for all data, and `eval_NAME_loss` for a dataset."""
        predictions: list[Record] = []
        parts = [self.losses.run()] if self.losses else []
        parts += [self.generation.run(predictions)] if self.generation else []
        metrics = {f"eval_{name}": value for pooled, _ in parts for name, value in pooled.items()}
        for dataset in self.datasets:
            for _, by_dataset in parts:
                metrics |= {f"eval_{dataset}_{k}": v for k, v in by_dataset.get(dataset, {}).items()}
        return Evaluated(metrics, predictions)

    def run_and_write(self, path: Path) -> dict[str, float]:
        """Returns the metrics, and writes any predictions to `path` in the run's output folder."""
        metrics, predictions = self.run()
        if self.generation:
            write = partial(run_files(path.parent).write, path.name, as_lines(predictions))
            if (written := self.host_group.run_on_rank0(write)) != path:
                self.say(f"{path} is not this run's file, so the predictions are in {written}.")
        return metrics


def metric_lines(metrics: Mapping[str, float], datasets: Sequence[str]) -> list[str]:
    """Returns a line with the metrics of all the data, and then an indented one for each dataset."""
    lines: dict[str, list[str]] = {"": [], **{dataset: [] for dataset in datasets}}
    for name, value in metrics.items():
        owner = max((each for each in datasets if name.startswith(f"eval_{each}_")), key=len, default="")
        lines[owner].append(f"{name} {value:.4f}")
    return ["  " * bool(owner) + "  ".join(parts) for owner, parts in lines.items() if parts]
