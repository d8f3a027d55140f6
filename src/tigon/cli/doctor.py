"""`tigon doctor`."""

import json
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tigon.cli.common import Overrides
from tigon.doctor.findings import Finding
from tigon.errors import TigonError

_JSON_VERSION = 1
_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}
_STATUS_WIDTH, _CHECK_WIDTH = 9, 12
_USUAL_GPUS, _MAX_GPUS = 8, 2**16


def doctor(
    config: Annotated[
        Path | None,
        typer.Argument(help="A config or a recipe to rehearse, in place of the machine's checks."),
    ] = None,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=2, max=_MAX_GPUS, help="The GPUs of the job to rehearse. The default is the recipe's, or 8."
        ),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="Their kind, such as h100. The default is the recipe's or this node's.")
    ] = None,
    per_node: Annotated[
        int | None, typer.Option(min=1, help="The number of them in a node. The default is up to 8.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="Rehearse the saves in this folder, not in a temporary one."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every result as one JSON object.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds after which a check counts as hung.")] = 60,
) -> None:
    """Check the driver, GPUs, versions, kernels and links, and say how to fix what fails.

    With a config, rehearse its job on one GPU instead. Example: tigon doctor sft.yaml --gpus 8
    """
    from tigon.doctor.checks import run_checks

    if not timeout > 0:
        raise TigonError(f"--timeout is {timeout:g}, but must be a positive number of seconds.")
    if config is None and (gpus or gpu or per_node or folder):
        raise TigonError("--gpus, --gpu, --per-node and --folder describe a rehearsal. Give its config too.")
    checks = (
        _rehearse(config, overrides or [], gpus, gpu, per_node, folder, timeout)
        if config
        else run_checks(timeout)
    )
    findings = []
    for finding in checks:
        findings.append(finding)
        if not as_json:
            typer.echo(_row(finding))
    counts = Counter[str](finding.status for finding in findings)
    if as_json:
        report = {
            "version": _JSON_VERSION,
            "ok": not counts["failed"],
            "findings": list(map(asdict, findings)),
        }
        typer.echo(json.dumps(report))
    else:
        typer.echo("\n" + ", ".join(f"{counts[status]} {status}" for status in _COLOURS if status in counts))
    if counts["failed"]:
        raise typer.Exit(1)


def _rehearse(
    config: Path,
    overrides: list[str],
    gpus: int | None,
    gpu: str | None,
    per_node: int | None,
    folder: Path | None,
    timeout: float,
) -> Iterator[Finding]:
    """Refuses a bad config or option at once, before any process starts."""
    from tigon.config.load import read_config, recipe_at
    from tigon.doctor.rehearsal import Rehearsal, rehearse
    from tigon.runtime.gpus import find_gpu

    read_config(config, [*overrides, "output_dir=unused"])
    if recipe := recipe_at(config):
        gpu, gpus = gpu or recipe.gpu, gpus or recipe.gpus
    if gpu:
        find_gpu(gpu)
    if (gpus := gpus or _USUAL_GPUS) == 1:
        raise TigonError(f"{config} is for one GPU. To rehearse it on more, give --gpus.")
    if per_node and gpus % per_node:
        raise TigonError(f"--per-node {per_node} must divide --gpus {gpus}.")
    return rehearse(Rehearsal(str(config), overrides, gpus, gpu, per_node), folder, timeout)


def _row(finding: Finding) -> str:
    where = f"GPU {','.join(map(str, finding.gpus))}: " if finding.gpus else ""
    paragraphs = (where + finding.detail).splitlines() + ([f"Fix: {finding.fix}"] if finding.fix else [])
    margin = _STATUS_WIDTH + _CHECK_WIDTH
    width = max(40, shutil.get_terminal_size((120, 0)).columns - margin)
    lines = (
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    )
    status = typer.style(finding.status.ljust(_STATUS_WIDTH), fg=_COLOURS[finding.status])
    return status + finding.check.ljust(_CHECK_WIDTH) + ("\n" + " " * margin).join(lines)
