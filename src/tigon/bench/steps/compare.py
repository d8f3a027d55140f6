"""Runs several systems on several cases, each system in a process of its own.

Liger rebinds globals in transformers and a faulty kernel poisons its CUDA context, so no two systems
share a process. A system's cases do share one, and with it the imports, compiled code and tuning.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch

from tigon.bench.results import OURS, UNSLOTH, WorkloadResult
from tigon.bench.steps.precompile import warm_up_runs
from tigon.bench.workloads import Case
from tigon.runtime.timing import device_name

# With random weights the loss is near log(vocabulary) whatever the model computes. Over a step's tokens
# an unrelated model is about 1e-3 away, so the usual bf16 tolerance would let anything pass.
LOSS_TOLERANCE = 2.5e-4


def compare(
    systems: Sequence[str],
    cases: Sequence[Case],
    device: torch.device,
    profile: bool = False,
    precompile: bool = False,
) -> Iterator[WorkloadResult]:
    """Yields each result as soon as it is known. Tigon goes first, as the reference for the losses."""
    our_losses: dict[int, float | None] = {}
    with ExitStack() as stack:
        # All workers start now, to do their imports in parallel. None touches the GPU before its turn.
        workers = {
            system: stack.enter_context(_start_worker(system))
            for system in sorted(dict.fromkeys(systems), key=lambda system: system != OURS)
        }
        if precompile:
            _run_in_parallel(warm_up_runs(systems, cases), device)
        for system, worker in workers.items():
            for index, case in enumerate(cases):
                try:
                    result = worker.submit(_measure, system, case, device, profile).result()
                except BrokenProcessPool:
                    result = _died(system, case, device)
                if system == OURS:
                    our_losses[index] = result.loss
                    yield result
                else:
                    yield replace(result, loss_agrees=losses_agree(result.loss, our_losses.get(index)))
            worker.shutdown()


def losses_agree(theirs: float | None, ours: float | None) -> bool | None:
    """Returns whether two first losses agree, or None if either is missing."""
    return None if theirs is None or ours is None else math.isclose(theirs, ours, rel_tol=LOSS_TOLERANCE)


def _run_in_parallel(runs: Sequence[tuple[str, Case]], device: torch.device) -> None:
    """Waits for all the runs and drops their results. One that fails only leaves more to compile later."""
    with ExitStack() as stack:
        for system, case in runs:
            stack.enter_context(_start_worker(system)).submit(_measure, system, case, device, False)


def _start_worker(system: str) -> ProcessPoolExecutor:
    worker = ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn"))
    worker.submit(_set_up_worker, system)
    return worker


def _set_up_worker(system: str) -> None:
    os.dup2(2, 1)  # Standard output carries only results, whatever a library prints.
    if system != UNSLOTH:
        importlib.import_module("tigon.bench.steps.measure")


def _import_unsloth() -> None:
    """Unsloth must be imported before transformers, but only in its turn, because it takes GPU memory."""
    if "unsloth" not in sys.modules and importlib.util.find_spec("unsloth"):
        # It would write the modules that it generates into the current folder.
        folder = tempfile.mkdtemp(prefix="unsloth-")
        atexit.register(shutil.rmtree, folder)
        os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", folder)
        os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")  # It would report each run to the hub.
        with suppress(Exception):  # The measurement imports it again, and reports the failure in its result.
            importlib.import_module("unsloth")


def _measure(system: str, case: Case, device: torch.device, profile: bool) -> WorkloadResult:
    if system == UNSLOTH:
        _import_unsloth()
    # These are imported here, so that the parent process never spends seconds on transformers.
    from tigon.bench.steps.measure import measure
    from tigon.bench.systems import SYSTEMS

    return measure(SYSTEMS[system], case, device, profile)


def _died(system: str, case: Case, device: torch.device) -> WorkloadResult:
    """Returns the result of a case whose worker process died."""
    return WorkloadResult(
        case.workload.name,
        system,
        device_name(device),
        case.fresh_shapes,
        case.precision,
        error="its process died",
        host=case.outer_trainer,
        fp8=case.fp8,
        held_sms=case.held_sms,
    )
