"""The metrics and the reward errors of scored completions, in a form that ranks can pool."""

from collections.abc import Callable, Sequence

from tigon.data.batching.prompts import PromptRecord
from tigon.generate.generator import ScoredCompletion

_MAX_REPORTED_ERRORS = 5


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
