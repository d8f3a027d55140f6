"""A child process: runs one job, and writes each step's start and end where its parent reads them."""

import ctypes
import importlib
import json
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from tigon.doctor.findings import describe

START = "start"  # The step that a job is in until it begins its first.
_PR_SET_PDEATHSIG = 1


class _CannotGoOnError(Exception):
    pass


class Log:
    def __init__(self, descriptor: int, done: Collection[str]) -> None:
        self._descriptor, self._done = descriptor, done

    def write(self, **event: object) -> None:
        os.write(self._descriptor, json.dumps(event).encode() + b"\n")

    def attempt(self, name: str, step: Callable[[], object]) -> bool:
        """False if it fails now. A process that follows a dead one skips the steps that were tried."""
        return name in self._done or self._run(name, step, essential=False, loads=False)

    def require(self, name: str, step: Callable[[], object], *, loads: bool = False) -> None:
        """The job ends if it fails. One that `loads` libraries is given time for a slow disk."""
        if not self._run(name, step, essential=True, loads=loads):
            raise _CannotGoOnError

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks, which tells them from the one that hangs."""
        self.write(waits=True)
        yield
        self.write(waits=False)

    def _run(self, name: str, step: Callable[[], object], *, essential: bool, loads: bool) -> bool:
        os.ftruncate(2, 0)  # So that the last words before a crash are this step's.
        self.write(begins=name, essential=essential, loads=loads)
        try:
            self.write(ends=name, value=step())
        except Exception as error:
            self.write(ends=name, error=describe(error))
            return False
        return True


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Even one that hangs dies with the doctor.
    order = json.loads(sys.argv[1])
    log = Log(order["log"], order["done"])
    try:
        importlib.import_module(f"tigon.doctor.jobs.{order['job']}").run(log, **order["arguments"])
    except _CannotGoOnError:
        pass
    except Exception as error:
        log.write(ends=START, error=describe(error))
    log.write(finished=True)
    # The parent ends it: other ranks may still need its memory, and a broken driver can hang an exit.
    sys.stdin.read()


if __name__ == "__main__":
    main()
