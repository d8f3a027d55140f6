"""The child process: it runs one job, and logs the start and end of each step for its parent."""

import ctypes
import importlib
import json
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from tigon.doctor.findings import describe

START = "start"  # A job is in this step until it begins one of its own.
_PR_SET_PDEATHSIG = 1


class _EssentialStepError(Exception):
    pass


class Log:
    """Runs a job's steps, and writes their events as JSON lines to a file that the parent polls."""

    def __init__(self, descriptor: int, done: Collection[str]) -> None:
        self._descriptor, self._done = descriptor, done

    def write(self, **event: object) -> None:
        os.write(self._descriptor, json.dumps(event).encode() + b"\n")

    def attempt(self, name: str, step: Callable[[], object]) -> bool:
        """Runs an optional step, and returns False if it fails. A restarted job skips steps already tried."""
        return name in self._done or self._run(name, step, essential=False, loads=False)

    def require(self, name: str, step: Callable[[], object], *, loads: bool = False) -> None:
        """Runs a step whose failure ends the job. A step that `loads` libraries gets a longer timeout."""
        if not self._run(name, step, essential=True, loads=loads):
            raise _EssentialStepError

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks, so that the parent can tell it from a hang."""
        self.write(waits=True)
        yield
        self.write(waits=False)

    def _run(self, name: str, step: Callable[[], object], *, essential: bool, loads: bool) -> bool:
        os.ftruncate(2, 0)  # The output is cleared, so that a crash is reported with this step's output only.
        self.write(begins=name, essential=essential, loads=loads)
        try:
            self.write(ends=name, value=step())
        except Exception as error:
            self.write(ends=name, error=describe(error))
            return False
        return True


def main() -> None:
    # Even a worker that hangs must die with its parent.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    request = json.loads(sys.argv[1])
    log = Log(request["log"], request["done"])
    try:
        importlib.import_module(f"tigon.doctor.jobs.{request['job']}").run(log, **request["arguments"])
    except _EssentialStepError:
        pass
    except Exception as error:
        log.write(ends=START, error=describe(error))
    log.write(finished=True)
    # The parent kills this process: other ranks may still need its memory, and a broken driver can hang an
    # exit.
    sys.stdin.read()


if __name__ == "__main__":
    main()
