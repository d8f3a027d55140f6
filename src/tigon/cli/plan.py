"""`tigon plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tigon.cli.common import ConfigFile, Overrides
from tigon.errors import TigonError

if TYPE_CHECKING:
    from tigon.plan.cluster import Cluster

_MAX_GPUS = 2**16


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="A GPU such as h100, or a .toml file. The default is the recipe's or this node's."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=_MAX_GPUS, help="The number of GPUs on all nodes together.")
    ] = None,
    per_node: Annotated[
        int | None, typer.Option(min=1, help="The number of GPUs in a node. The default is up to 8.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Assume this many tokens a sample, instead of reading the data.")
    ] = None,
    images: Annotated[
        int | None, typer.Option(min=0, help="Assume this many images a sample, instead of reading the data.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, max=100, help="How many settings to show.")] = 5,
    write: Annotated[
        Path | None, typer.Option(help="Write the best setting to this new config file.")
    ] = None,
    pick: Annotated[
        int, typer.Option(min=1, max=100, help="With --write, which of the listed settings to write.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Predict a run's memory and speed, and search for its best settings.

    It needs no GPU and no weights. Example: tigon plan sft.yaml --gpu h100 --gpus 8
    """
    from tigon.config.load import read_config, recipe_at
    from tigon.runtime.gpus import find_gpu

    # Only a config that is written needs to say where its run goes.
    settings, _ = read_config(config, [*(overrides or ()), *([] if write else ["output_dir=unused"])])
    if recipe := recipe_at(config):
        gpu, gpus = gpu or recipe.gpu, gpus or recipe.gpus
    if gpu:
        find_gpu(gpu)
    if write and write.exists():
        raise TigonError(f"--write: {write} exists. Choose another name, or remove it.")
    if pick > 1 and not write:
        raise TigonError("--pick chooses the setting that --write writes. Add --write FILE.")

    from tigon.plan import report
    from tigon.plan.what_if import answer

    found = answer(settings, _cluster(gpu, gpus, per_node), max(top, pick), tokens, images)
    print(json.dumps(report.as_json(found)) if as_json else "\n".join(report.as_lines(found)))
    if write:
        fitting = [option for option in found.options if option.choice and option.choice.fits]
        if pick > len(fitting):
            raise TigonError(f"--write: {len(fitting)} settings fit, so there is no number {pick} to write.")
        with write.open("x", encoding="utf-8") as file:  # It may have appeared during the search.
            file.write(fitting[pick - 1].as_yaml())
        typer.echo(f"Wrote {write}", err=True)


def _cluster(name: str | None, gpus: int | None, per_node: int | None) -> "Cluster":
    import torch

    from tigon.plan.cluster import hypothetical_cluster, local_gpu
    from tigon.runtime.gpus import find_gpu, known_gpus

    if not name and not torch.cuda.is_available():
        raise TigonError(f"This machine has no GPU. Give --gpu, one of {', '.join(sorted(known_gpus()))}.")
    gpus = gpus or (1 if name else torch.cuda.device_count())
    if per_node and gpus % per_node:
        raise TigonError(f"--per-node {per_node} must divide --gpus {gpus}.")
    return hypothetical_cluster(
        find_gpu(name) if name else local_gpu(torch.device("cuda", 0)), gpus, per_node
    )
