"""`tigon bench`: times training steps, single operators and the other workloads."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tigon.bench.driver import ALL_OPERATORS, SUITES, TRAINING_STEPS, run_benchmarks
from tigon.bench.options import Options
from tigon.bench.report import Report
from tigon.bench.results import TRL, is_failure

_WORKLOADS_HELP = (
    "; ".join(f"for {suite.title}: {', '.join(suite.workloads)}" for suite in SUITES).replace("for", "For", 1)
    + f". '{ALL_OPERATORS}' names all single operators. With --ranks, also a config's keys as KEY=VALUE."
)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def _file(text: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=text)


def bench(
    names: Annotated[list[str], typer.Argument(metavar="WORKLOAD...", help=_WORKLOADS_HELP)],
    peers: Annotated[
        bool, _flag("--peers", "Also run every peer that is installed and suits the workload.")
    ] = False,
    system: Annotated[
        list[str] | None,
        typer.Option(help=f"Run only this system; repeatable. {', '.join(TRAINING_STEPS.systems)} or {TRL}."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Timed steps. The default is 5, or 1 for GRPO and 800 for convergence."),
    ] = None,
    profile: Annotated[
        bool, _flag("--profile", "Show the longest kernels and the busy share of one more step.")
    ] = False,
    fp8: Annotated[bool, _flag("--fp8", "Also time Tigon with its GEMMs in FP8.")] = False,
    fresh_shapes: Annotated[
        bool, _flag("--fresh-shapes", "Redraw lengths and image sizes at every step.")
    ] = False,
    both_shapes: Annotated[
        bool, _flag("--both-shapes", "Measure with fixed shapes, then with fresh ones.")
    ] = False,
    master_weights: Annotated[
        bool, _flag("--master-weights", "Keep fp32 master weights, as `tigon train` does by default.")
    ] = False,
    precompile: Annotated[
        bool, _flag("--precompile", "First compile and tune the peers in parallel, to warm their caches.")
    ] = False,
    in_trainer: Annotated[
        bool, _flag("--in-trainer", "Run each system inside transformers' Trainer.")
    ] = False,
    zero3: Annotated[
        bool, _flag("--zero3", "Run inside Trainer, under DeepSpeed ZeRO-3 with one rank.")
    ] = False,
    short: Annotated[bool, _flag("--short", "Make a step one sample of 256 tokens.")] = False,
    held_sms: Annotated[
        int | None, typer.Option(min=1, max=32, help="Hold this many SMs during each step, as NCCL would.")
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=2, max=4096, help="Time one rank of a job of this many GPUs, compute only."),
    ] = None,
    expert_load: Annotated[
        int | None,
        typer.Option(min=1, help="With --ranks, give the rank's experts this times the mean load."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="With --ranks, take all but the model and the data from this config.")
    ] = None,
    setting: Annotated[
        list[str] | None, typer.Option(help="For predictions, measure only this setting; repeatable.")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, help="For quantized, samples of 4,096 tokens a step. The default is 2."),
    ] = None,
    text: Annotated[Path | None, _file("For convergence, the text to train on.")] = None,
    held_out: Annotated[Path | None, _file("For convergence, the text to evaluate on.")] = None,
    seed: Annotated[
        list[int] | None, typer.Option(help="For convergence, a seed; repeatable. The default is 0, 1 and 2.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="For photos, a model's folder.")
    ] = None,
    photo: Annotated[list[Path] | None, _file("For photos, a JPEG file; repeatable.")] = None,
    as_json: Annotated[
        bool, _flag("--json", "Print a line for each result, as soon as it is known.")
    ] = False,
) -> None:
    """Time training steps, single operators and other workloads, beside the peers."""
    options = Options(
        peers=peers,
        system=system,
        steps=steps,
        profile=profile,
        fp8=fp8,
        fresh_shapes=fresh_shapes,
        both_shapes=both_shapes,
        master_weights=master_weights,
        precompile=precompile,
        in_trainer=in_trainer,
        zero3=zero3,
        short=short,
        held_sms=held_sms,
        ranks=ranks,
        expert_load=expert_load,
        config=config,
        setting=setting,
        samples=samples,
        text=text,
        held_out=held_out,
        seed=seed,
        model=model,
        photo=photo,
        overrides=[name for name in names if "=" in name],
    )
    report = Report(as_json)
    for result in run_benchmarks([name for name in names if "=" not in name], options):
        report.add(result)
    report.finish()
    if any(map(is_failure, report.results)):
        raise typer.Exit(1)
