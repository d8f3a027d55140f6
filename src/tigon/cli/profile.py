"""`tigon profile`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from tigon.cli.common import ConfigFile, Overrides
from tigon.errors import TigonError
from tigon.runtime import environment

if TYPE_CHECKING:
    from tigon.config.schema import TrainConfig


def profile(
    config: ConfigFile,
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option(help="The folder for the HTML report and the trace.")] = Path(
        "tigon-profile"
    ),
    steps: Annotated[int, typer.Option(min=1, max=100, help="How many steps to time.")] = 5,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run the same batches with Tigon's kernels off.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run a few steps, show where time and memory go, and rank the changes that would help.

    Example: tigon profile sft.yaml --compare
    """
    from tigon.config.load import read_config
    from tigon.data.readers.sources import sources_of
    from tigon.objectives.registry import objective_of

    settings, no_effect = read_config(config, overrides or ())
    objective = objective_of(settings)
    if objective.rolls_out:
        raise TigonError(
            "tigon profile does not time rollouts. For stage: grpo, tigon plan predicts their share."
        )
    output = output.expanduser()
    is_rank = environment.is_rank()
    if not is_rank and environment.node_rank() == 0:
        _check_folder(output, settings)
    if compare and (settings.ref_model or settings.ref_model_adapters) and objective.needs_reference:
        raise TigonError(
            "--compare does not load a ref_model or ref_model_adapters. Remove the option or the key."
        )
    if compare and settings.force_router_balance:
        raise TigonError("--compare cannot force a stock router's balance. Set force_router_balance=false.")
    sources = None if is_rank else sources_of(settings)

    import torch

    from tigon.parallel.launch import launch

    on_gpu = not settings.use_cpu and torch.cuda.is_available()
    if not torch.cuda.is_available():
        # Without this, the profiler would report the missing driver as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    processes = environment.processes_to_start(torch.cuda.device_count() if on_gpu else 1)
    if compare and (processes or is_rank):
        raise TigonError("--compare runs on one process. Start one, with NPROC_PER_NODE=1.")
    if processes:
        options = [f"--output={output}", f"--steps={steps}", *["--json"] * as_json]
        arguments = ["profile", *options, str(config), *(overrides or ())]
        return launch(arguments, processes, settings.stall_timeout)

    from tigon.parallel.process_group import join_job
    from tigon.profile import run
    from tigon.profile.report import show

    request = run.Request(output, steps, compare)
    if sources is not None:
        device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        result = run.profile(settings, sources, no_effect, request, _console(stderr=True), device)
    else:
        with join_job(on_gpu, settings.ddp_backend, settings.stall_timeout) as (host_group, device):
            host_group.run_on_rank0(lambda: _check_folder(output, settings))
            sources = host_group.run_on_all(lambda: sources_of(settings))[host_group.rank]
            console = _console(stderr=True, quiet=not host_group.is_rank0)
            result = run.profile(settings, sources, no_effect, request, console, device, host_group)
        if not host_group.is_rank0:
            return None
    return print(result.as_json()) if as_json else show(_console(), result, output)


def _check_folder(folder: Path, settings: "TrainConfig") -> None:
    from tigon.train.preflight import check_output_dir

    if folder.resolve().is_relative_to(settings.output_dir.resolve()):
        raise TigonError(
            f"--output: {folder} lies in output_dir ({settings.output_dir}), which a profile leaves alone. "
            "Choose another folder."
        )
    check_output_dir(folder, overwrite=True, key="--output")


def _console(*, stderr: bool = False, quiet: bool = False) -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr, quiet=quiet)
