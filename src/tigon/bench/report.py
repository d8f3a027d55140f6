"""Prints results as JSON lines or as tables."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tigon.bench.results import OURS, Measurement, OperatorResult, RankResult, Result, WorkloadResult

if TYPE_CHECKING:
    from tigon.runtime.kernel_trace import KernelProfile

_WIDTH_WITHOUT_TERMINAL = 160
_LINK_GIGABYTES = 300  # This assumes two thirds of an H100's NVLink in one direction.
_HIDDEN_BY = {
    "all-to-all": "one chunk of tokens or of heads is sent while another is computed",
    "all-gather": "weights are prefetched a layer ahead; tokens and activations go in chunks",
    "reduce-scatter": "gradients overlap the next layer; tokens and activations go in chunks",
    "all-reduce": "a layer's gradients overlap the rest of the last backward pass",
    "point-to-point": "other micro-batches compute meanwhile, but the pipeline's bubble is not counted here",
}


class Report:
    """Prints results as they arrive. Those that belong in one table are held until `finish`."""

    def __init__(self, as_json: bool) -> None:
        self.results: list[Result] = []
        self._as_json = as_json
        self._console = Console()
        if not self._console.is_terminal:
            self._console.width = _WIDTH_WITHOUT_TERMINAL

    def add(self, result: Result) -> None:
        self.results.append(result)
        if self._as_json:
            print(json_line(result), flush=True)
        elif isinstance(result, WorkloadResult):  # These take minutes, so their progress is shown.
            outcome = result.error or f"{result.tokens_per_second:,.0f} tokens/s"
            print(f"{result.system} on {result.workload}: {outcome}", file=sys.stderr)
        elif not isinstance(result, OperatorResult):
            if result.profile:
                self._console.print(profile_table(result.workload, result.profile))
            lines = rank_lines(result) if isinstance(result, RankResult) else measurement_lines(result)
            print("\n".join(lines), flush=True)

    def finish(self) -> None:
        if self._as_json:
            return
        steps = [result for result in self.results if isinstance(result, WorkloadResult)]
        for result in steps:
            if result.profile:
                self._console.print(profile_table(f"{result.system} on {case_label(result)}", result.profile))
        if steps:
            self._console.print(workload_table(steps))
        if operators := [result for result in self.results if isinstance(result, OperatorResult)]:
            self._console.print(operator_table(operators))


def json_line(result: Result) -> str:
    fields = asdict(result)
    metrics = fields.pop("metrics", {})
    return json.dumps(_rounded(fields | metrics))


def measurement_lines(result: Measurement) -> Iterator[str]:
    yield f"{result.system} on {result.workload} ({result.gpu})" + (
        f": {result.error}" if result.error else ""
    )
    for name, value in _rounded(result.metrics, digits=4).items():
        if value is not None:
            yield f"  {name}: {value}"


def workload_table(results: Sequence[WorkloadResult]) -> Table:
    """Returns a table with a section for each case, and a row for each system."""
    columns = ("Tokens/s", "Spread", "Of limit", "Peak GiB", "First step", "Loss")
    table = _table(results[0].gpu, ("Workload", "System"), columns, "Setting")
    cases = list(dict.fromkeys(case_label(result) for result in results))
    for case in cases:
        for index, result in enumerate(result for result in results if case_label(result) == case):
            note = Text(result.setting or "")
            if problem := result.error or (result.loss_agrees is False and "its loss differs from Tigon's"):
                note = Text.assemble((problem, "red"), "; " if note else "", note)
            table.add_row(
                "" if index else case,
                result.system,
                _cell(result.tokens_per_second, "{:,.0f}"),
                _cell(result.spread, "{:.1%}"),
                _cell(result.share_of_limit, "{:.0%}"),
                _cell(result.peak_memory_gib, "{:.1f}"),
                _cell(result.first_step_seconds, "{:.1f} s"),
                _cell(result.loss, "{:.4f}"),
                note,
            )
        table.add_section()
    return table


def rank_lines(result: RankResult) -> Iterator[str]:
    """Describes one rank's result, and the traffic that it would have had."""
    yield f"{result.workload}, rank 0 of {result.ranks} on {result.gpu}{_held(result.held_sms)}"
    load = f", with {result.expert_load} times the experts' mean load" if result.expert_load > 1 else ""
    yield f"  in {result.precision}: {result.layout}{load}"
    yield (
        f"  {result.tokens_per_second:,.0f} tokens/s for each GPU, compute only "
        f"({result.step_seconds:.2f} s a step, spread {result.spread:.1%})"
    )
    peak = _cell(result.peak_memory_gib, "{:.1f} GiB at most, ")
    yield f"  {peak}through a save of its {result.gigabytes_saved:.1f} GB of a checkpoint; {result.setting}"
    yield f"  In a step it would send, with the time predicted at {_LINK_GIGABYTES} GB/s:"
    for kind, gigabytes in result.gigabytes_sent.items():
        yield f"  {gigabytes:8.2f} GB {gigabytes / _LINK_GIGABYTES:6.3f} s  {kind}: {_HIDDEN_BY[kind]}"


def profile_table(label: str, profile: KernelProfile) -> Table:
    """Returns a table of the kernels that took longest."""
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
    """Returns a table with a section for each shape, and a row for each implementation."""
    columns = ("ms", "Spread", "Over Tigon", "Rate", "Peak GiB")
    table = _table(results[0].gpu, ("Operator", "System"), columns, "")
    for (operator, shape), group in groupby(results, key=lambda result: (result.operator, result.shape)):
        rows = list(group)
        ours = next((row.milliseconds for row in rows if row.system == OURS), None)
        for index, row in enumerate(rows):
            table.add_row(
                (operator, shape, "")[min(index, 2)],
                row.system,
                _cell(row.milliseconds, "{:.4g}"),
                _cell(row.spread, "{:.0%}"),
                _cell(row.milliseconds / ours if row.milliseconds and ours else None, "{:.2f}"),
                _cell(row.teraflops_per_second, "{:.0f} TFLOP/s")
                or _cell(row.terabytes_per_second, "{:.2f} TB/s"),
                _cell(row.peak_memory_gib, "{:.2f}"),
                Text(row.error or "", style="red"),
            )
        table.add_section()
    return table


def _table(title: str, labels: Sequence[str], columns: Sequence[str], note: str) -> Table:
    return Table(
        *labels,
        *(Column(name, justify="right", no_wrap=True) for name in columns),
        Column(note, overflow="fold"),
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )


def case_label(result: WorkloadResult) -> str:
    """Names a result's workload, and how its case differs from the default."""
    fresh = ", fresh shapes" if result.fresh_shapes else ""
    masters = ", fp32 masters" if result.precision == "bf16" else ""
    return (
        result.workload
        + fresh
        + masters
        + ", FP8" * result.fp8
        + _held(result.held_sms)
        + (f", in {result.host}" if result.host else "")
    )


def _held(count: int) -> str:
    return f", {count} SMs held" if count else ""


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _rounded(value: Any, digits: int = 7) -> Any:
    """Seven digits hold all of an fp32 loss. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: _rounded(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item, digits) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else str(value)
    return value
