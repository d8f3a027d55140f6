"""LLaMA-Factory's files of results, and plots of a run's curves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from tigon.train.history import History, Mark, for_json
from tigon.train.publishing import write_json

_PLOTTED = ("loss", "eval_loss", "rewards/accuracies", "reward", "eval_reward")

Curve = Sequence[tuple[int, float]]


def write_results(
    folder: Path, history: History, seconds: float, skipped_rows: int, evaluation: Mapping[str, float] | None
) -> None:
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
    write_json(folder / "train_results.json", training)
    write_json(folder / "all_results.json", training | evaluated)
    if evaluated:
        write_json(folder / "eval_results.json", evaluated)


def remove_results(folder: Path) -> None:
    """An earlier run's would pass for those of the model that has replaced it."""
    for name in ("train", "eval", "all"):
        (folder / f"{name}_results.json").unlink(missing_ok=True)
    for name in (*_PLOTTED, "speed"):
        _plot_file(folder, name).unlink(missing_ok=True)


def draw_plots(folder: Path, history: History) -> None:
    for name in _PLOTTED:
        curve = [(entry["step"], entry[name]) for entry in history.entries if entry.get(name) is not None]
        _draw(curve, name, _plot_file(folder, name))
    _draw(list(_speeds(history)), "tokens a second", _plot_file(folder, "speed"))


def _speeds(history: History) -> Iterator[tuple[int, float]]:
    """From one entry to the next, of either kind, so that an evaluation's time counts for nothing."""
    spans = pairwise([Mark(0.0, 0), *history.marks])
    for entry, (before, after) in zip(history.entries, spans, strict=True):
        if "loss" in entry and after.tokens > before.tokens:
            yield entry["step"], (after.tokens - before.tokens) / (after.seconds - before.seconds)


def _plot_file(folder: Path, name: str) -> Path:
    return folder / f"training_{name.replace('/', '_')}.png"


def _draw(curve: Curve, label: str, path: Path) -> None:
    if not curve:
        return
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    steps, values = zip(*curve, strict=True)
    memory = 0.9 * math.tanh(len(values) / 40)  # Longer curves are smoothed more, as in LLaMA-Factory.
    smoothed = list(accumulate(values, lambda mean, value: memory * mean + (1 - memory) * value))
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, values, color="C0", alpha=0.35, label="logged")
    axes.plot(steps, smoothed, color="C0", marker="." if len(steps) < 30 else "", label="smoothed")
    axes.set(xlabel="step", ylabel=label)
    axes.grid(alpha=0.2)
    axes.legend()
    figure.savefig(path, dpi=120)
