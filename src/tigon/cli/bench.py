"""`tigon bench`: times training steps and single operators."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from tigon.bench.results import DOES_NOT_FIT, OURS, OperatorResult, WorkloadResult
from tigon.bench.workloads import WORKLOADS, Case, Host, Precision, shortened
from tigon.errors import TigonError

# Spelled out, because the modules that define them import torch and `--help` should not wait for that.
_COMPILED = "torch.compile"
SYSTEMS = (OURS, "transformers", "liger", _COMPILED)
OPERATORS = ("loss", "experts", "expert-shapes", "attention", "delta", "norm", "adamw")
_ALL_OPERATORS = "operators"
_WIDTH_WITHOUT_TERMINAL = 160

_Result = TypeVar("_Result", WorkloadResult, OperatorResult)


def bench(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD...",
            help=f"Training steps ({', '.join(WORKLOADS)}) or single operators "
            f"({', '.join(OPERATORS)}; '{_ALL_OPERATORS}' for all). "
            "With --ranks, also a config's keys as KEY=VALUE.",
        ),
    ],
    peers: Annotated[
        bool, typer.Option("--peers", help="Also run transformers, Liger and torch.compile.")
    ] = False,
    system: Annotated[
        list[str] | None, typer.Option(help=f"Run only this system; repeatable. One of {', '.join(SYSTEMS)}.")
    ] = None,
    fresh_shapes: Annotated[
        bool, typer.Option("--fresh-shapes", help="Redraw lengths and image sizes at every step.")
    ] = False,
    both_shapes: Annotated[
        bool, typer.Option("--both-shapes", help="Measure with fixed shapes, then with fresh ones.")
    ] = False,
    master_weights: Annotated[
        bool,
        typer.Option("--master-weights", help="Keep fp32 master weights, as `tigon train` does by default."),
    ] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="Also time Tigon with its products in FP8.")] = False,
    steps: Annotated[int, typer.Option(min=5, help="Timed steps, after the warm-up.")] = 5,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show the longest kernels and the busy share of one more step.")
    ] = False,
    precompile: Annotated[
        bool,
        typer.Option(
            "--precompile",
            help="First compile and tune the peers side by side. Their first step then shows a warm cache.",
        ),
    ] = False,
    in_trainer: Annotated[
        bool, typer.Option("--in-trainer", help="Run each system inside transformers' Trainer.")
    ] = False,
    zero3: Annotated[
        bool, typer.Option("--zero3", help="The same, under DeepSpeed ZeRO-3 with one rank.")
    ] = False,
    short: Annotated[bool, typer.Option("--short", help="Make a step one sample of 256 tokens.")] = False,
    ranks: Annotated[
        int | None,
        typer.Option(min=2, max=4096, help="Time one rank of a job of this many GPUs, compute only."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="With --ranks, take all but the model and the data from this config.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line for each result, as soon as it is known.")
    ] = False,
) -> None:
    """Time training steps or single operators on the GPU, beside the peers."""
    keys = [name for name in names if "=" in name]
    workloads, operators = _split_names([name for name in names if name not in keys])
    if (keys or config) and not ranks:
        raise TigonError("A config and its keys apply only with --ranks.")
    if ranks and (operators or peers or system or precompile or not workloads):
        raise TigonError("--ranks times Tigon's training steps. Name workloads, and no operators or peers.")
    if unknown := [name for name in system or () if name not in SYSTEMS]:
        raise TigonError(f"Unknown system {unknown[0]!r}. Choose from {', '.join(SYSTEMS)}.")
    if fp8 and (peers or set(system or ()) - {OURS} or ranks):
        raise TigonError(
            "--fp8 compares Tigon with itself. Drop the peers, or with --ranks, give precision=fp8."
        )
    host: Host | None = "Trainer with ZeRO-3" if zero3 else "Trainer" if in_trainer else None
    if host and (ranks or _COMPILED in (system or ())):
        raise TigonError(f"Inside Trainer, there is no --ranks or {_COMPILED}.")
    shapes = fresh_shapes or both_shapes or short
    if not workloads and (system or shapes or master_weights or fp8 or profile or precompile or host):
        raise TigonError("Single operators take only --peers and --json. Drop the other options.")
    precision: Precision = "bf16" if master_weights else "pure_bf16"
    cases = [
        Case(shortened(each) if short else each, fresh, precision, steps, host, in_fp8)
        for each in map(WORKLOADS.__getitem__, workloads)
        for fresh in ((False, True) if both_shapes else (fresh_shapes,))
        for in_fp8 in ((False, True) if fp8 else (False,))
    ]

    from tigon.runtime.timing import require_gpu

    device = require_gpu()
    if ranks:
        for case in cases:
            _time_one_rank(case, config, keys, ranks, profile, as_json)
        return
    workload_results: list[WorkloadResult] = []
    operator_results: list[OperatorResult] = []
    if cases:
        from tigon.bench.compare import compare

        systems = system or (
            [name for name in SYSTEMS if not (host and name == _COMPILED)] if peers else [OURS]
        )
        workload_results = _collect(compare(systems, cases, device, profile, precompile), as_json)
    if operators:
        from tigon.bench.operators.catalogue import time_operators

        operator_results = _collect(time_operators(operators, device, peers), as_json)
    if not as_json:
        _print_tables(workload_results, operator_results)

    results: list[WorkloadResult | OperatorResult] = [*workload_results, *operator_results]
    broken = any(result.system == OURS and result.error not in (None, DOES_NOT_FIT) for result in results)
    if broken or any(result.loss_agrees is False for result in workload_results):
        raise typer.Exit(1)


def _time_one_rank(
    case: Case, path: Path | None, keys: Sequence[str], ranks: int, profile: bool, as_json: bool
) -> None:
    from rich.console import Console

    from tigon.bench.one_rank import measure_rank, workload_settings
    from tigon.bench.report import json_line, profile_table, rank_lines
    from tigon.config.load import read_config
    from tigon.runtime.timing import require_gpu

    first, *rest = [str(path)] if path else workload_settings(case)
    result = measure_rank(case, read_config(Path(first), [*rest, *keys])[0], ranks, require_gpu(), profile)
    if result.profile and not as_json:
        Console(width=_WIDTH_WITHOUT_TERMINAL).print(profile_table(result.workload, result.profile))
    print(json_line(result) if as_json else "\n".join(rank_lines(result)), flush=True)


def _split_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    for name in names:
        if name not in (known := (*WORKLOADS, *OPERATORS, _ALL_OPERATORS)):
            raise TigonError(f"Unknown workload {name!r}. Choose from {', '.join(known)}.")
    workloads = [name for name in dict.fromkeys(names) if name in WORKLOADS]
    return workloads, [name for name in OPERATORS if name in names or _ALL_OPERATORS in names]


def _collect(results: Iterable[_Result], as_json: bool) -> list[_Result]:
    from tigon.bench.report import json_line

    collected = []
    for result in results:
        collected.append(result)
        if as_json:
            print(json_line(result), flush=True)
        elif isinstance(result, WorkloadResult):  # These take minutes, so show that they advance.
            outcome = result.error or f"{result.tokens_per_second:,.0f} tokens/s"
            typer.echo(f"{result.system} on {result.workload}: {outcome}", err=True)
    return collected


def _print_tables(workloads: Sequence[WorkloadResult], operators: Sequence[OperatorResult]) -> None:
    from rich.console import Console

    from tigon.bench.report import case_label, operator_table, profile_table, workload_table

    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_WITHOUT_TERMINAL
    for result in workloads:
        if result.profile:
            console.print(profile_table(f"{result.system} on {case_label(result)}", result.profile))
    if workloads:
        console.print(workload_table(workloads))
    if operators:
        console.print(operator_table(operators))
