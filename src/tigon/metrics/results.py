"""LLaMA-Factory's files of results, and plots of a run's curves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from tigon.checkpoint.output_dir import run_files
from tigon.checkpoint.saved_names import PLOT_FILES, RESULT_FILES
from tigon.metrics.history import History, Mark, for_json
from tigon.runtime.publishing import draft_in, write_json

Curve = Sequence[tuple[int, float]]


def write_results(
    folder: Path, history: History, seconds: float, skipped_rows: int, evaluation: Mapping[str, float] | None
) -> Path:
    """Returns the folder that the results are in, which is another if one of their names is taken."""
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
    with draft_in(folder) as draft:
        for name, results in zip(RESULT_FILES, (training, training | evaluated, evaluated), strict=True):
            if results:
                write_json(draft / name, results)
        return run_files(folder).publish(draft)


def draw_plots(folder: Path, history: History) -> Path:
    """Returns the folder that the plots are in, which is another if one of their names is taken."""
    with draft_in(folder) as draft:
        for name, file_name in PLOT_FILES.items():
            if name == "speed":
                _draw(list(_speeds(history)), "tokens a second", draft / file_name)
            else:
                curve = [(each["step"], each[name]) for each in history.entries if each.get(name) is not None]
                _draw(curve, name, draft / file_name)
        return run_files(folder).publish(draft)


def _speeds(history: History) -> Iterator[tuple[int, float]]:
    """From one entry to the next, of either kind, so that an evaluation's time counts for nothing."""
    spans = pairwise([Mark(0.0, 0), *history.marks])
    for entry, (before, after) in zip(history.entries, spans, strict=True):
        if "loss" in entry and after.tokens > before.tokens:
            yield entry["step"], (after.tokens - before.tokens) / (after.seconds - before.seconds)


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
