"""Writes LLaMA-Factory's result files, and plots a run's curves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from tigon.metrics.history import History, Timestamp, for_json
from tigon.runtime.publishing import Publisher, draft_in, write_json

RESULT_FILES = ("train_results.json", "all_results.json", "eval_results.json")
PLOT_FILES = {
    name: f"training_{name.replace('/', '_')}.png"
    for name in ("loss", "eval_loss", "rewards/accuracies", "reward", "eval_reward", "speed")
}

Curve = Sequence[tuple[int, float]]


def write_results(
    files: Publisher,
    history: History,
    seconds: float,
    skipped_rows: int,
    evaluation: Mapping[str, float] | None,
) -> tuple[Path, dict[str, Any]]:
    """Writes the result files. Returns their folder, which is new if any name was taken, and all results."""
    totals = history.totals
    training = {
        **history.disclaimer,
        "epoch": history.epoch,
        "num_input_tokens_seen": totals.tokens,
        "skipped_rows": skipped_rows,
        "skipped_steps": totals.skipped_steps,
        "total_flos": totals.flops,
        "train_loss": totals.loss / totals.steps_with_loss if totals.steps_with_loss else None,
        "train_runtime": seconds,
        "train_samples_per_second": totals.samples / seconds,
        "train_steps_per_second": history.step / seconds,
        "train_tokens_per_second": totals.tokens / seconds,
    }
    evaluated = {**history.disclaimer, "epoch": history.epoch} | for_json(evaluation) if evaluation else {}
    with draft_in(files.folder) as draft:
        for name, results in zip(RESULT_FILES, (training, training | evaluated, evaluated), strict=True):
            if results:
                write_json(draft / name, results)
        return files.publish(draft), training | evaluated


def draw_plots(files: Publisher, history: History) -> Path:
    """Writes the plots, and returns their folder, which is a new one if any name was taken."""
    with draft_in(files.folder) as draft:
        for name, file_name in PLOT_FILES.items():
            if name == "speed":
                draw_curve(list(_speeds(history)), "tokens a second", draft / file_name)
            else:
                curve = [(each["step"], each[name]) for each in history.entries if each.get(name) is not None]
                draw_curve(curve, name, draft / file_name)
        return files.publish(draft)


def _speeds(history: History) -> Iterator[tuple[int, float]]:
    """Yields the tokens per second since the previous entry of any kind, which excludes evaluation time."""
    spans = pairwise([Timestamp(0.0, 0), *history.timestamps])
    for entry, (before, after) in zip(history.entries, spans, strict=True):
        if "loss" in entry and after.tokens > before.tokens:
            yield entry["step"], (after.tokens - before.tokens) / (after.seconds - before.seconds)


def draw_curve(curve: Curve, label: str, path: Path) -> None:
    """Plots a metric against the step. An empty curve gives no file."""
    if not curve:
        return
    from matplotlib.figure import Figure  # pyplot would look for a display.

    steps, values = zip(*curve, strict=True)
    decay = 0.9 * math.tanh(len(values) / 40)  # Longer curves are smoothed more, as in LLaMA-Factory.
    smoothed = list(accumulate(values, lambda mean, value: decay * mean + (1 - decay) * value))
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, values, color="C0", alpha=0.35, label="logged")
    axes.plot(steps, smoothed, color="C0", marker="." if len(steps) < 30 else "", label="smoothed")
    axes.set(xlabel="step", ylabel=label)
    axes.grid(alpha=0.2)
    axes.legend()
    figure.savefig(path, dpi=120)
