"""`tigon train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from tigon.runtime.environment import is_rank, node_rank, processes_to_start

if TYPE_CHECKING:
    from tigon.config.schema import TrainConfig

ConfigFile = Annotated[
    Path, typer.Argument(help="A YAML file with LLaMA-Factory's keys, or a recipe's name.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that win over the file's.")
]


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model on chats, text, preferences or rewards. Any key may also be given as --key value."""
    from tigon.config.load import read_config
    from tigon.train.preflight import preflight, sources_of

    settings, no_effect = read_config(config, overrides or ())
    if is_rank():
        return _train_as_a_rank(settings, no_effect)
    if node_rank() == 0:
        preflight(settings)
    sources = sources_of(settings)

    import torch

    from tigon.parallel.launch import launch

    on_gpu = not settings.use_cpu and torch.cuda.is_available()
    if processes := processes_to_start(torch.cuda.device_count() if on_gpu else 1):
        return launch(["train", str(config), *(overrides or ())], processes, settings.stall_timeout)

    from tigon.train import run

    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    return run.train(settings, sources, no_effect, _console(), device)


def _train_as_a_rank(settings: "TrainConfig", no_effect: dict[str, str]) -> None:
    import torch

    from tigon.parallel.process_group import joined
    from tigon.train import run
    from tigon.train.preflight import preflight, sources_of

    on_gpu = not settings.use_cpu and torch.cuda.is_available()
    with joined(on_gpu, settings.ddp_backend, settings.stall_timeout) as (host_group, device):
        host_group.run_on_rank0(lambda: preflight(settings))
        sources = host_group.each(lambda: sources_of(settings))[host_group.rank]
        run.train(settings, sources, no_effect, _console(quiet=not host_group.is_rank0), device, host_group)


def _console(*, quiet: bool = False) -> Console:
    # Paths and dataset names are printed as they are: never wrapped, never read as markup.
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
