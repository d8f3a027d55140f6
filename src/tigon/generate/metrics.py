"""The metrics of completions: their rewards, in a form that ranks can pool, and scores of whole datasets."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from statistics import fmean
from typing import Any

from tigon.data.batching.prompts import PromptRecord
from tigon.errors import TigonError
from tigon.generate.generator import ScoredCompletion
from tigon.rewards.builtin import BUILT_IN, best_rouge, fewest_edits
from tigon.rewards.text_scores import ROUGE_KINDS

_MAX_REPORTED_ERRORS = 5

Record = dict[str, Any]  # This is one line of a file of predictions.
Metric = Callable[[Sequence[Record]], float | Mapping[str, float]]


def completion_metrics(completions: Sequence[ScoredCompletion]) -> dict[str, list[float]]:
    """Returns every value of each metric, so that ranks can pool them before a mean is taken."""
    metrics: dict[str, list[float]] = {
        "reward": [each.reward.score for each in completions if each.reward.score is not None],
        "reward_failures": [float(bool(each.reward.error)) for each in completions],
        "completion_length": [len(each.completion.tokens) for each in completions],
        "completions_cut": [float(not each.completion.is_stopped) for each in completions],
    }
    for each in completions:
        for name, value in each.reward.metrics.items():
            metrics.setdefault(f"rewards/{name}", []).append(value)
    return metrics


def pooled_means(parts: Sequence[dict[str, list[float]]]) -> dict[str, float]:
    """Returns each metric's mean over all the parts, or NaN if it has no values."""
    pooled: dict[str, list[float]] = {}
    for part in parts:
        for name, values in part.items():
            pooled.setdefault(name, []).extend(values)
    return {name: sum(values) / (len(values) or float("nan")) for name, values in pooled.items()}


def reward_errors(prompts: Sequence[PromptRecord], groups: Sequence[Sequence[ScoredCompletion]]) -> list[str]:
    """Returns the distinct errors, each with the row that its prompt came from."""
    pairs = zip(prompts, groups, strict=True)
    errors = ((prompt.origin, each.reward.error) for prompt, group in pairs for each in group)
    return list(dict.fromkeys(f"{origin}: {error}" for origin, error in errors if error))


def report_reward_errors(errors: Sequence[str], say: Callable[[str], None]) -> None:
    """Prints the first few errors, and how many more there are."""
    for error in errors[:_MAX_REPORTED_ERRORS]:
        say(f"no reward for {error}")
    if (more := len(errors) - _MAX_REPORTED_ERRORS) > 0:
        say(f"no reward for {more:,} more")


def built_in_metric(name: str) -> Metric:
    """Returns the metric that `eval_metrics` knows by this name. Rows without an answer do not count."""
    return {"cer": _character_error_rate, "rouge": _rouge}.get(name) or partial(_mean_reward, name)


def scores_of(metrics: Iterable[Metric], records: Sequence[Record]) -> dict[str, float]:
    """Returns all the metrics' values. A single number gets the name of the function that returned it."""
    scores: dict[str, float] = {}
    for metric in metrics:
        name = getattr(metric, "__name__", type(metric).__name__).strip("<>")
        try:
            result = metric(deepcopy(records))
            named = result if isinstance(result, Mapping) else {name: result}
            own = {str(key).removeprefix("eval_"): float(value) for key, value in named.items()}
        except Exception as error:  # Only this message reaches the other ranks, so it has the traceback.
            cause = "".join(traceback.format_exception(error)).rstrip()
            raise TigonError(f"metrics: {name} gave no number or dict of numbers.\n{cause}") from error
        if taken := own.keys() & {*scores, "loss"}:
            raise TigonError(f"metrics: two are named {min(taken)}. Return a dict that has another name.")
        scores |= own
    return scores


def _character_error_rate(records: Sequence[Record]) -> dict[str, float]:
    """Divides all the edits by all the references' characters, so that a long row counts for more."""
    edits = [fewest_edits(*pair) for pair in _answered(records)]
    length = sum(each.length for each in edits)
    return {"cer": sum(each.edits for each in edits) / length if length else math.nan}


def _rouge(records: Sequence[Record]) -> dict[str, float]:
    scores = [best_rouge(*pair) for pair in _answered(records)]
    return {kind: _mean(each[kind] for each in scores) for kind in ROUGE_KINDS}


def _mean_reward(name: str, records: Sequence[Record]) -> dict[str, float]:
    return {name: _mean(BUILT_IN[name](*pair) for pair in _answered(records))}


def _answered(records: Iterable[Record]) -> Iterator[tuple[str, object]]:
    return ((record["predict"], record["label"]) for record in records if record["label"] is not None)


def _mean(values: Iterable[float | None]) -> float:
    return fmean([value for value in values if value is not None] or [math.nan])
