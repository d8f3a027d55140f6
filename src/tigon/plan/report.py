"""What `tigon plan` prints: text for people, or JSON."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tigon.parallel.layout import KEYS
from tigon.plan.choice import Choice, layout_settings
from tigon.plan.cluster import GIB
from tigon.plan.what_if import Answer

_SHORT = dict(zip(KEYS, ("PP", "VP", "TP", "CP", "EP", "Shard"), strict=True))
_LOST_TO = {
    "recompute": "recomputing",
    "launches": "waiting for the host",
    "offload": "offloading",
    "communication": "communicating",
    "bubble": "in the pipeline's bubble",
    "optimizer": "in the optimizer",
}
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))
_NOTABLE = 0.005  # Smaller shares of a step are not worth naming.


def as_json(answer: Answer) -> dict[str, Any]:
    """Returns the object that `tigon plan --json` prints."""
    best, *others = _choices(answer)
    first = answer.options[0]
    return {
        "model": first.config.model_name_or_path,
        "gpu": answer.cluster.gpu.name,
        "gpus": answer.cluster.gpus,
        "per_node": answer.cluster.node,
        "predicted": True,
        "parameters": answer.parameters,
        "trained_parameters": answer.trained_parameters,
        "data": answer.data,
        "global_batch_size": first.batch.global_batch,
        "usable_memory_gib": round(answer.cluster.memory_budget / GIB, 2),
        **_prediction(best),
        "steps": answer.steps,
        "run_seconds": round(answer.steps * best.step_seconds, 3) if answer.steps and best.fits else None,
        "alternatives": [
            _prediction(choice) | {"reason": _reason_against(choice, best)} for choice in others
        ],
        "would_fit_with": answer.remedies,
        "caveats": answer.caveats,
        "layouts_searched": answer.layouts,
        "search_seconds": round(answer.search_seconds, 3),
    }


def as_lines(answer: Answer) -> Iterator[str]:
    """Yields the lines of the report."""
    best, *others = _choices(answer)
    first, cluster = answer.options[0], answer.cluster
    config, layout = first.config, best.layout
    precision = config.gemm_format or config.step_precision
    nodes = f" ({cluster.node} a node)" * (cluster.node < cluster.gpus)
    yield f"{config.model_name_or_path} on {cluster.gpus} x {cluster.gpu.name}{nodes}, in {precision}"
    yield f"  {answer.parameters:,} parameters; {answer.trained_parameters:,} train"
    yield f"  data: {answer.data}"
    yield f"  a step: a global batch of {first.batch.global_batch:,}, with {best.tokens:,} tokens"

    yield (
        "\nBest, as predicted"
        if best.fits
        else f"\nNothing fits. This lacks least, {_gib(best.missing_bytes)} GiB"
    )
    settings = {key: value for key, value in layout_settings(layout).items() if value != 1}
    for key, value in (settings | {"micro_batch_size": best.micro_batch_size}).items():
        yield f"  {key}: {','.join(map(str, value)) if isinstance(value, tuple) else value}"
    yield f"  in the largest micro-batch, {best.memory_summary}"
    if layout.shard > 1:
        yield f"  {best.gather_policy!s}"
    if best.host_bytes:
        yield f"  each process needs {_gib(best.host_bytes)} GiB of host memory"
    yield f"\nMemory: {_gib(best.peak_bytes)} GiB of {_gib(cluster.memory_budget)} usable"
    yield from _breakdown({name: size / GIB for name, size in best.bytes.items()}, ".1f")

    if best.fits:
        rate = best.tokens_per_second_per_gpu
        yield f"\nTime: {best.step_seconds:,.3f} s a step, {rate:,.0f} tokens/s a GPU"
        yield from _breakdown(best.seconds, ".3f")
        yield f"\nThe whole run: {_run_time(answer.steps, best.step_seconds)}"
    else:
        yield "\nIt would fit with any one of" if answer.remedies else "\nNo single change makes it fit."
        yield from (f"  {remedy}" for remedy in answer.remedies)
    if others:
        yield (
            f"\nThe best of {answer.layouts:,} layouts" if answer.layouts > 1 else "\nThe best micro-batches"
        )
        yield from _table([best, *others])
    if answer.caveats:
        yield "\n" + "\n".join(answer.caveats)


def _choices(answer: Answer) -> list[Choice]:
    return [option.choice for option in answer.options if option.choice]


def _prediction(choice: Choice) -> dict[str, Any]:
    """Returns a setting's part of the JSON. A setting that does not fit is given no speed."""
    offloads_activations = choice.offloads_activations or choice.early_offload_blocks > 0
    return {
        "fits": choice.fits,
        "peak_memory_gib": round(choice.peak_bytes / GIB, 2),
        "tokens_per_second_per_gpu": round(choice.tokens_per_second_per_gpu, 1) if choice.fits else None,
        "step_seconds": round(choice.step_seconds, 6) if choice.fits else None,
        "layout": layout_settings(choice.layout),
        "micro_batch_size": choice.micro_batch_size,
        "micro_batches": choice.micro_batches,
        "recompute": {level.name.lower(): count for level, count in choice.levels.items() if count},
        "offload": ["optimizer"] * choice.offloads_optimizer + ["activations"] * offloads_activations,
        "memory_gib": {name: round(size / GIB, 2) for name, size in choice.bytes.items()},
        "host_memory_gib": round(choice.host_bytes / GIB, 2),
        "seconds": {name: round(each, 6) for name, each in choice.seconds.items()} if choice.fits else None,
    }


def _reason_against(choice: Choice, best: Choice) -> str:
    """Says where a setting loses most time against the best one."""
    if choice.step_seconds < best.step_seconds * (1 + _NOTABLE):
        return "not enough faster to be worth the change"
    more = {name: choice.seconds[name] - best.seconds[name] for name in choice.seconds}
    losses = {words: more.pop(name) for name, words in _LOST_TO.items()}
    losses["in its kernels"] = sum(more.values())
    worst = sorted(losses.items(), key=lambda item: -item[1])[:2]
    shares = ((words, seconds / best.step_seconds) for words, seconds in worst)
    named = [f"+{share:.1%} {words}" for words, share in shares if share >= _NOTABLE]
    return ", ".join(named) or "a little slower in several parts"


def _run_time(steps: int | None, step_seconds: float) -> str:
    if not steps:
        return "its length is unknown without the data. Set max_steps to see its time"
    seconds = steps * step_seconds
    unit, size = next(((unit, size) for unit, size in _TIME_UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.1f} {unit} for {steps:,} steps, without loading, evaluating and saving"


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f}"


def _breakdown(amounts: Mapping[str, float], form: str) -> Iterator[str]:
    total = sum(amounts.values())
    for name, amount in amounts.items():
        if amount:
            yield f"  {name:<14}{amount:>10{form}}{amount / total:>6.0%}"


def _table(choices: Sequence[Choice]) -> Iterator[str]:
    sizes = [name for name in KEYS if any(getattr(choice.layout, name) > 1 for choice in choices)]
    rows = [["", *(_SHORT[name] for name in sizes), "Micro", "GiB", "Tokens/s"]]
    for number, choice in enumerate(choices, 1):
        cells = [
            choice.micro_batch_size,
            _gib(choice.peak_bytes),
            f"{choice.tokens_per_second_per_gpu:,.0f}",
        ]
        rows.append([*map(str, (number, *(getattr(choice.layout, name) for name in sizes), *cells))])
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    reasons = ["", "", *(_reason_against(choice, choices[0]) for choice in choices[1:])]
    for row, reason in zip(rows, reasons, strict=True):
        yield f"{''.join(map(str.rjust, row, widths))}  {reason}".rstrip()
