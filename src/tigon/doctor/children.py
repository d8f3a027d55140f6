"""Runs jobs in child processes, and reports a crash or a hang as the failure of the current step."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from tigon.doctor.worker import START
from tigon.runtime.environment import CHECK_KERNELS, LOOPBACK_INTERFACES, NCCL_SETTINGS, python_path

WORKER = [sys.executable, "-P", "-m", "tigon.doctor.worker"]
REMAINING_CHECKS = "the remaining checks"
_MAX_RESTARTS = 3
# This is added to a step's timeout when it imports libraries, since torch may be on a cold network disk.
_LOADING_SECONDS = 120.0
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.3
_QUOTED_BYTES = 2**14


class Job(NamedTuple):
    """A module of `tigon.doctor.jobs`, and the arguments of its `run`."""

    module: str
    arguments: dict[str, Any]


class Outcome(NamedTuple):
    """The value that a step returned, or the error that ended it."""

    value: Any = None
    error: str = ""


Outcomes = dict[str, Outcome]  # The keys are the steps' names, in the order in which they ran.


def first_error(outcomes: Outcomes) -> str:
    """Returns the error of the first step that failed, or an empty string."""
    return next((outcome.error for outcome in outcomes.values() if outcome.error), "")


def _environment() -> dict[str, str]:
    defaults = {"OMP_WAIT_POLICY": "PASSIVE"} | NCCL_SETTINGS
    # NVIDIA's containers turn TF32 on, and it keeps far too few bits for the fp32 bounds.
    fixed = {"NVIDIA_TF32_OVERRIDE": "0", "PYTHONPATH": python_path(), CHECK_KERNELS: "0"}
    return defaults | dict(os.environ) | fixed | LOOPBACK_INTERFACES


class _Child:
    """A running worker process, whose progress is read from its event log."""

    def __init__(self, job: Job, timeout: float, outcomes: Outcomes, cleanup: ExitStack) -> None:
        self.job, self.outcomes, self._timeout = job, outcomes, timeout
        self.finished = self.waits = False
        self._begin(START, essential=True, loads=True)
        self._log, self._output = (cleanup.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2))  # noqa: SIM115
        self._bytes_read = 0
        request = {"job": job.module, "arguments": job.arguments, "done": list(outcomes)}
        self._process = subprocess.Popen(
            [*WORKER, json.dumps(request | {"log": self._log.fileno()})],
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[self._log.fileno()],
        )
        cleanup.callback(self.end)

    def _begin(self, step: str | None, *, essential: bool = False, loads: bool = False) -> None:
        self.step, self.is_essential, self.waits = step, essential, False
        self._since, self._allowed = time.monotonic(), self._timeout + _LOADING_SECONDS * loads

    def poll(self) -> None:
        # The status is read before the log, so that nothing which a dead child wrote is missed.
        self.status = self._process.poll()
        text = os.pread(self._log.fileno(), 2**24, self._bytes_read)
        text = text[: text.rfind(b"\n") + 1]
        self._bytes_read += len(text)
        for event in map(json.loads, text.splitlines()):
            if "begins" in event:
                self._begin(event["begins"], essential=event["essential"], loads=event["loads"])
            elif "ends" in event:
                self.outcomes[event["ends"]] = Outcome(event.get("value"), event.get("error", ""))
                self._begin(None)
            elif "waits" in event:
                self.waits, self._since = event["waits"], time.monotonic()
            else:
                self.finished = True

    @property
    def has_died(self) -> bool:
        return not self.finished and self.status is not None

    @property
    def is_overdue(self) -> bool:
        return not self.finished and time.monotonic() - self._since > self._allowed

    def failure_reason(self) -> str:
        if self.status is None:
            return f"no answer in {self._allowed:g} s"
        names = {-number: number.name for number in signal.Signals}
        how = f"died of {names[self.status]}" if self.status in names else f"left with status {self.status}"
        size = os.fstat(self._output.fileno()).st_size
        tail = (
            os.pread(self._output.fileno(), _QUOTED_BYTES, max(0, size - _QUOTED_BYTES))
            .decode(errors="replace")
            .strip()
        )
        # A training run ends with a message of its own, which may hold a traceback.
        if (start := f"\n{tail}".rfind("\nerror: ")) >= 0:
            return tail[start:].removeprefix("error: ")
        return f"the process {how}" + (
            f" after saying: {tail.splitlines()[-1].strip()[-300:]}" if tail else ""
        )

    def end(self) -> None:
        self._process.kill()
        # A process that is stuck inside the driver cannot be killed.
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)


def run_each(jobs: Sequence[Job], timeout: float) -> list[Outcomes]:
    """Runs independent jobs in parallel, and returns the outcomes of each.

    If a process dies or hangs in a step that is not essential, a new one runs the remaining steps.
    """
    results = [Outcomes() for _ in jobs]
    with ExitStack() as cleanup:
        running = {_Child(job, timeout, own, cleanup): 0 for job, own in zip(jobs, results, strict=True)}
        while running:
            time.sleep(_POLL_SECONDS)
            for child in list(running):
                child.poll()
                if not (child.finished or child.has_died or child.is_overdue):
                    continue
                restarts = running.pop(child)
                if child.step and not child.finished:
                    child.outcomes[child.step] = Outcome(error=child.failure_reason())
                child.end()
                if child.finished or child.is_essential:
                    continue
                if restarts < _MAX_RESTARTS:
                    running[_Child(child.job, timeout, child.outcomes, cleanup)] = restarts + 1
                else:
                    child.outcomes[REMAINING_CHECKS] = Outcome(
                        error=f"not run, since {restarts + 1} processes were lost"
                    )
    return results


class RankFailure(NamedTuple):
    """The step in which a group of ranks failed, and the ranks that caused it."""

    step: str
    ranks: list[int]
    error: str


def run_together(jobs: Sequence[Job], timeout: float) -> tuple[list[Outcomes], RankFailure | None]:
    """Runs the jobs as ranks of one process group. The first failure ends them all."""
    with ExitStack() as cleanup:
        ranks = [_Child(job, timeout, {}, cleanup) for job in jobs]

        def poll(after: float) -> RankFailure | None:
            time.sleep(after)
            for rank in ranks:
                rank.poll()
            return _find_rank_failure(ranks)

        while not (rank_failure := poll(_POLL_SECONDS)) and not all(rank.finished for rank in ranks):
            pass
        if rank_failure:
            # A rank's death can be seen later than the errors that it causes in the others.
            rank_failure = poll(_GRACE_SECONDS) or rank_failure
        return [rank.outcomes for rank in ranks], rank_failure


def _find_rank_failure(ranks: Sequence[_Child]) -> RankFailure | None:
    """Blames the ranks that died, raised or hung, and not those that only wait for them."""
    died = [rank for rank in ranks if rank.has_died]
    raised = [rank for rank in ranks if first_error(rank.outcomes)]
    if raised and not died:
        step = next(name for name, outcome in raised[0].outcomes.items() if outcome.error)
        return RankFailure(step, [ranks.index(rank) for rank in raised], first_error(raised[0].outcomes))
    blamed = died or [rank for rank in ranks if rank.is_overdue and not rank.waits]
    if not blamed and all(rank.finished or rank.is_overdue for rank in ranks):
        blamed = [rank for rank in ranks if rank.is_overdue]
    if not blamed:
        return None
    return RankFailure(
        blamed[0].step or START, [ranks.index(rank) for rank in blamed], blamed[0].failure_reason()
    )
