"""Rehearses a job of many GPUs on one: its layout on a cut-down model, a save, and a resume on fewer ranks.

The same steps run in one process and on the ranks, and must give the same losses. Like the other checks, this
process never imports torch.
"""

import json
import math
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tigon.doctor.children import Job, first_error, run_each, run_together
from tigon.doctor.findings import REPORT, Finding, failure
from tigon.runtime.environment import LOOPBACK_ADDRESS

_STEPS, _SAVED_STEP = 4, 2
_TIMEOUTS_PER_RUN = 10  # A stalled rank is found sooner, by the run's own watchdog.
_MAX_STALL_TIMEOUT = 10**6
_NO_STAND_IN = "Fix what the message names. `tigon plan` takes the same options, and shows what would fit."
_FAILING = f"Run `tigon doctor` without a config, to check the machine. If that passes, {REPORT}."


class _Bounds(NamedTuple):
    loss: float  # This is in nats.
    grad_norm: float  # This is a share of the largest norm.


# These leave room for another layout's order of summation, and for the rounding that follows from it.
_BOUNDS = {"fp32": _Bounds(5e-4, 1e-3), "bf16": _Bounds(5e-3, 0.02), "fp8": _Bounds(0.05, 0.1)}
_PAIRS_SLACK = 4  # A pair's loss sums its tokens' rounding errors, where a mean over tokens evens them out.


@dataclass(frozen=True)
class Rehearsal:
    """A job to rehearse. `gpu` names the kind of GPU that it is for, if that is not the local one."""

    config: str
    overrides: Sequence[str]
    gpus: int
    gpu: str | None = None
    per_node: int | None = None


def rehearse(rehearsal: Rehearsal, parent: Path | None, timeout: float) -> Iterator[Finding]:
    """Yields each finding as soon as it is known. The runs save in a temporary folder in `parent`."""
    with tempfile.TemporaryDirectory(prefix="tigon-rehearsal-", dir=parent) as name:
        folder, started = Path(name).absolute(), time.monotonic()
        job = Job("reference", vars(rehearsal) | {"folder": str(folder), "steps": _STEPS})
        (outcomes,) = run_each([job], _TIMEOUTS_PER_RUN * timeout)
        error = first_error(outcomes)
        if not (stand_in := outcomes["layout"].value if "layout" in outcomes else None):
            yield failure("layout", error, _NO_STAND_IN if "layout" in outcomes else _FAILING)
            return
        yield Finding("layout", "ok", stand_in["summary"])
        if error:
            yield failure("reference", error, _FAILING)
            return
        reference = _log_of(folder / "reference")
        seconds = time.monotonic() - started
        yield _assess_reference(reference, seconds)

        out, stall_timeout = folder / "ranks", min(max(1, 2 * timeout), _MAX_STALL_TIMEOUT)
        resumed = {"resume_from_checkpoint": str(out / f"checkpoint-{_SAVED_STEP}")}
        runs = (
            ("training", stand_in["first"], range(_SAVED_STEP), {"save_strategy": "steps"}),
            ("resuming", stand_in["resumed"], range(_SAVED_STEP, _STEPS), resumed),
        )
        for check, layout, steps, own in runs:
            settings = own | {"output_dir": str(out), "max_steps": steps.stop, "stall_timeout": stall_timeout}
            started = time.monotonic()
            if error := _train(stand_in, layout, settings, _TIMEOUTS_PER_RUN * timeout):
                yield failure(check, f"{layout['summary']}: {error}", _FAILING)
                return
            ours, theirs = (log[steps.start : steps.stop] for log in (_log_of(out), reference))
            seconds = time.monotonic() - started
            yield _compare(check, layout["summary"], ours, theirs, _bounds_for(stand_in), seconds)


def _bounds_for(stand_in: Mapping[str, Any]) -> _Bounds | None:
    """Returns None where the runs cannot be compared, since any rounding changes a sampled completion."""
    if stand_in["rolls_out"] and stand_in["precision"] != "fp32":
        return None
    slack = _PAIRS_SLACK if stand_in["has_pairs"] else 1
    return _Bounds(*(slack * bound for bound in _BOUNDS[stand_in["precision"]]))


def _train(
    stand_in: Mapping[str, Any], layout: Mapping[str, Any], settings: Mapping[str, object], timeout: float
) -> str:
    """Trains on the layout's ranks, and returns the error that ended them, if any."""
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"settings": stand_in["settings"] | layout["settings"] | settings, "port": port}
    shared |= {key: layout[key] for key in ("size", "node", "memory_bytes")}
    jobs = [Job("training", shared | {"rank": rank}) for rank in range(layout["size"])]
    rank_failure = run_together(jobs, timeout)[1]
    return f"rank {rank_failure.ranks[0]}: {rank_failure.error}" if rank_failure else ""


def _log_of(output_dir: Path) -> list[dict[str, Any]]:
    """Returns each step's entry. A skipped step has no loss, which here counts as NaN."""
    entries = json.loads((output_dir / "trainer_state.json").read_bytes())["log_history"]
    return [{key: math.nan if value is None else value for key, value in each.items()} for each in entries]


def _figures(log: Sequence[Mapping[str, float]], seconds: float) -> dict[str, Any]:
    series = {key: [each[key] for each in log] for key in ("loss", "grad_norm")}
    finite = {
        key: [each if math.isfinite(each) else None for each in values] for key, values in series.items()
    }
    return finite | {"seconds": seconds}


def _listed(log: Sequence[Mapping[str, float]], key: str = "loss") -> str:
    return ", ".join(f"{entry[key]:.4f}" for entry in log)


def _assess_reference(log: Sequence[Mapping[str, float]], seconds: float) -> Finding:
    detail = f"one process has the losses {_listed(log)} and the gradient norms {_listed(log, 'grad_norm')}"
    figures = _figures(log, seconds)
    if all(entry["grad_norm"] > 0 for entry in log):
        return Finding("reference", "ok", detail, figures=figures)
    fix = "Check that the config trains something, on data that has a loss."
    return Finding("reference", "failed", f"{detail}, but a step has no gradient", fix, figures=figures)


def _compare(
    check: str,
    layout: str,
    log: Sequence[Mapping[str, float]],
    reference: Sequence[Mapping[str, float]],
    bounds: _Bounds | None,
    seconds: float,
) -> Finding:
    """Compares a run's steps with one process's. Without `bounds`, they need only be finite."""
    detail, figures = f"{layout}: the losses are {_listed(log)}", _figures(log, seconds)
    if len(log) != len(reference) or None in (*figures["loss"], *figures["grad_norm"]):
        return Finding(check, "failed", f"{detail}, and a step has none", _FAILING, figures=figures)
    if bounds is None:
        return Finding(check, "ok", f"{detail}. Only in fp32 are sampled completions alike", figures=figures)
    loss, norm = (
        max(abs(ours[key] - theirs[key]) for ours, theirs in zip(log, reference, strict=True))
        for key in _Bounds._fields
    )
    norm /= max(entry["grad_norm"] for entry in reference) or 1
    figures |= {"loss_error": loss, "grad_norm_error": norm}
    detail += f", within {loss:.1g} of one process's, and the gradient norms are within {norm:.2%}"
    if loss <= bounds.loss and norm <= bounds.grad_norm:
        return Finding(check, "ok", detail, figures=figures)
    detail += f". Only {bounds.loss:g} and {bounds.grad_norm:.1%} are allowed"
    return Finding(check, "failed", detail, _FAILING, figures=figures)
