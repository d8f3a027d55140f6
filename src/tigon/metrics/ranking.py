"""Which evaluation is the best, and when a run has stopped improving. Both follow from its log alone."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tigon.config.schema import TrainConfig
from tigon.metrics.history import LogEntry


class Ranking(NamedTuple):
    """The evaluation metric that ranks a run's models, and its direction."""

    metric: str
    greater_is_better: bool

    @staticmethod
    def of(config: TrainConfig, in_place_of_loss: str = "loss") -> "Ranking":
        name = config.metric_for_best_model.removeprefix("eval_")
        metric = f"eval_{in_place_of_loss if name == 'loss' else name}"
        if config.greater_is_better is None:
            return Ranking(metric, not metric.endswith(("loss", "_cer")))
        return Ranking(metric, config.greater_is_better)

    def beats(self, value: float, best: float | None, by: float = 0.0) -> bool:
        """Whether `value` is finite, and better than `best` by more than `by`."""
        sign = 1 if self.greater_is_better else -1
        return math.isfinite(value) and (best is None or sign * (value - best) > by)

    def best(self, entries: Iterable[LogEntry]) -> float | None:
        """Returns the best value in a log."""
        pick = max if self.greater_is_better else min
        return pick(filter(math.isfinite, self._values(entries)), default=None)

    def evaluations_without_gain(self, entries: Iterable[LogEntry], threshold: float) -> int:
        """Counts the latest evaluations that have not beaten the best before them, as Trainer does."""
        best, count = None, 0
        for value in self._values(entries):
            count = 0 if self.beats(value, best, threshold) else count + 1
            best = value if self.beats(value, best) else best
        return count

    def _values(self, entries: Iterable[LogEntry]) -> Iterator[float]:
        """An evaluation before the first step is a baseline, and not a model that the run could end with."""
        values = (entry[self.metric] for entry in entries if self.metric in entry and entry["step"])
        return (math.nan if value is None else value for value in values)
