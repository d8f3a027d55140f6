"""Results as JSON lines or as tables."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from tigon.bench.results import OURS, OperatorResult, Profile, RankResult, WorkloadResult

_LINK_GIGABYTES = 300  # Assumed: two thirds of an H100's NVLink in one direction.
_HIDDEN_BY = {
    "all-to-all": "one wave of tokens travels while another is computed; attention's heads are not hidden",
    "all-gather": "weights come while the layer before computes; tensor parallelism's rows are not hidden",
    "reduce-scatter": "gradients leave behind the next layer; tensor parallelism's rows are not hidden",
    "all-reduce": "a layer's gradients leave during the rest of the last backward pass",
    "point-to-point": "other micro-batches compute meanwhile, but the pipeline's bubble is not counted here",
}


def json_line(result: WorkloadResult | RankResult | OperatorResult) -> str:
    return json.dumps(_rounded(asdict(result)))


def workload_table(results: Sequence[WorkloadResult]) -> Table:
    figures = ("Tokens/s", "Spread", "Of limit", "Peak GiB", "First step", "Loss")
    table = _table(results[0].gpu, ("Workload", "System"), figures, "Setting")
    cases = list(dict.fromkeys(case_label(result) for result in results))
    for case in cases:
        for index, result in enumerate(result for result in results if case_label(result) == case):
            note = Text(result.setting or "")
            if problem := result.error or (result.loss_agrees is False and "its loss differs from Tigon's"):
                note = Text.assemble((problem, "red"), "; " if note else "", note)
            table.add_row(
                "" if index else case,
                result.system,
                _figure(result.tokens_per_second, "{:,.0f}"),
                _figure(result.spread, "{:.1%}"),
                _figure(result.share_of_limit, "{:.0%}"),
                _figure(result.peak_memory_gib, "{:.1f}"),
                _figure(result.first_step_seconds, "{:.1f} s"),
                _figure(result.loss, "{:.4f}"),
                note,
            )
        table.add_section()
    return table


def rank_lines(result: RankResult) -> Iterator[str]:
    yield f"{result.workload}, rank 0 of {result.ranks} on {result.gpu}"
    yield f"  in {result.precision}: {result.layout}"
    yield (
        f"  {result.tokens_per_second:,.0f} tokens/s for each GPU, compute only "
        f"({result.step_seconds:.2f} s a step, spread {result.spread:.1%})"
    )
    peak = _figure(result.peak_memory_gib, "{:.1f} GiB at most, ")
    yield f"  {peak}through a save of its {result.gigabytes_saved:.1f} GB of a checkpoint; {result.setting}"
    yield f"  In a step it would send, with the time predicted at {_LINK_GIGABYTES} GB/s:"
    for kind, gigabytes in result.gigabytes_sent.items():
        yield f"  {gigabytes:8.2f} GB {gigabytes / _LINK_GIGABYTES:6.3f} s  {kind}: {_HIDDEN_BY[kind]}"


def profile_table(label: str, profile: Profile) -> Table:
    title = (
        f"{label}: {profile.launches:,} launches "
        f"in {profile.milliseconds:.1f} ms, busy {profile.busy_share:.1%}"
    )
    table = _table(title, (), ("ms", "Share", "Calls"), "Kernel")
    for kernel in profile.kernels:
        share = kernel.milliseconds / profile.milliseconds
        table.add_row(f"{kernel.milliseconds:.2f}", f"{share:.1%}", f"{kernel.calls:,}", Text(kernel.name))
    return table


def operator_table(results: Sequence[OperatorResult]) -> Table:
    figures = ("ms", "Spread", "Over Tigon", "Rate", "Peak GiB")
    table = _table(results[0].gpu, ("Operator", "System"), figures, "")
    for (operator, shape), group in groupby(results, key=lambda result: (result.operator, result.shape)):
        rows = list(group)
        ours = next((row.milliseconds for row in rows if row.system == OURS), None)
        for index, row in enumerate(rows):
            table.add_row(
                (operator, shape, "")[min(index, 2)],
                row.system,
                _figure(row.milliseconds, "{:.4g}"),
                _figure(row.spread, "{:.0%}"),
                _figure(row.milliseconds / ours if row.milliseconds and ours else None, "{:.2f}"),
                _figure(row.teraflops_per_second, "{:.0f} TFLOP/s")
                or _figure(row.terabytes_per_second, "{:.2f} TB/s"),
                _figure(row.peak_memory_gib, "{:.2f}"),
                Text(row.error or "", style="red"),
            )
        table.add_section()
    return table


def _table(title: str, labels: Sequence[str], figures: Sequence[str], note: str) -> Table:
    return Table(
        *labels,
        *(Column(figure, justify="right", no_wrap=True) for figure in figures),
        Column(note, overflow="fold"),
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )


def case_label(result: WorkloadResult) -> str:
    fresh = ", fresh shapes" if result.fresh_shapes else ""
    masters = ", fp32 masters" if result.precision == "bf16" else ""
    return (
        result.workload
        + fresh
        + masters
        + ", FP8" * result.fp8
        + (f", in {result.host}" if result.host else "")
    )


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _rounded(value: Any) -> Any:
    """Seven digits hold all of an fp32 loss. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else str(value)
    return value
