"""`tigon doctor`."""

import json
import shutil
import textwrap
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from tigon.doctor.findings import Finding
from tigon.errors import TigonError

_JSON_VERSION = 1
_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}
_STATUS_WIDTH, _CHECK_WIDTH = 9, 12


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print every result as one JSON object.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds after which a check counts as hung.")] = 60,
) -> None:
    """Check the driver, GPUs, versions, kernels and links, and say how to fix what fails."""
    from tigon.doctor.checks import run_checks

    if not timeout > 0:
        raise TigonError(f"--timeout is {timeout:g}, but must be a positive number of seconds.")
    findings = []
    for finding in run_checks(timeout):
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
