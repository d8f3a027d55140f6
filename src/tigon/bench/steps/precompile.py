"""Fills the peers' caches on disk before anything is timed.

Compiling and tuning keep a few cores busy for minutes while the GPU waits, and whole models do not fit on
it side by side. A model's layers share their compiled code, so one layer of each is enough, and those fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tigon.bench.architectures import with_one_layer
from tigon.bench.results import COMPILED, LIGER_FLA, LIGER_SONICMOE
from tigon.bench.workloads import Case


def warm_up_runs(systems: Sequence[str], cases: Sequence[Case]) -> list[tuple[str, Case]]:
    """Returns short runs that together compile what these systems need for these cases."""
    short = [_shorten(case) for case in cases]
    runs = [(COMPILED, case) for case in short]
    # These kernels serve every length, and two processes that tuned the same one would disturb each other.
    once = {case.workload.name: case for case in reversed(short)}.values()
    runs += [(system, case) for system in ("liger", LIGER_SONICMOE, LIGER_FLA) for case in once]
    return [(system, case) for system, case in runs if system in systems]


def _shorten(case: Case) -> Case:
    workload = replace(case.workload, architecture=with_one_layer(case.workload.architecture))
    return replace(case, workload=workload, steps=1, outer_trainer=None)
