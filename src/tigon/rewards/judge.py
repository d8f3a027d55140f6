"""Scores completions in the background. A reward that fails costs its completion, never the run."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import LifoQueue
from typing import Any, NamedTuple

from tigon import pulse
from tigon.data.files import expand_home
from tigon.data.turns import Question
from tigon.errors import TigonError
from tigon.rewards.builtin import BUILT_IN, NEEDS_TRUTH
from tigon.rewards.worker import ARGUMENTS

_USUAL_NAME = "compute_score"
_LOADING_SECONDS = 600.0
_STANDARD_ERROR = 2
# The current folder is searched last, or a user's math.py would replace Python's.
_PROGRAM = """
import sys
sys.path.sort(key=lambda folder: not folder)
from tigon.rewards.worker import main
main(int(sys.argv[1]))
"""


class Verdict(NamedTuple):
    score: float | None  # None if a reward failed.
    figures: Mapping[str, float]  # to log beside it
    fault: str = ""


class Judge:
    """The weighted sum of rewards, each a built-in's name or `file.py:function`."""

    def __init__(
        self,
        names: Sequence[str],
        weights: Sequence[float] | None = None,
        options: Mapping[str, object] | None = None,
        timeout: float = 60.0,
        workers: int = 4,
    ) -> None:
        self._weights = dict(zip(names, weights or [1.0] * len(names), strict=True))
        self._workers = {
            name: [_Worker(*_located(name), options or {}, timeout) for _ in range(workers)]
            for name in names
            if name not in BUILT_IN
        }
        self._pool = ThreadPoolExecutor(workers if self._workers else 1, thread_name_prefix="tigon-reward")
        self.close = weakref.finalize(self, _close, self._pool, list(self._workers.values()))
        # The latest one used is taken first, so quick rewards need few processes.
        self._idle: LifoQueue[int] = LifoQueue()
        for index in reversed(range(workers)):
            self._idle.put(index)
        for name, (first, *_) in self._workers.items():
            if fault := first.start():
                self.close()
                raise TigonError(f"reward_function: {name} {fault}.")

    def submit(self, question: Question, completion: str) -> Future[Verdict]:
        return self._pool.submit(self._judge, question, completion)

    def _judge(self, question: Question, completion: str) -> Verdict:
        total = 0.0
        figures: dict[str, float] = {}
        for name, weight in self._weights.items():
            found, fault = self._ask(name, question, completion)
            pulse.beat()
            if fault:
                return Verdict(None, {}, f"{name} {fault}")
            total += weight * (score := found.pop("score"))
            figures |= found | ({name.rpartition("/")[2]: score} if len(self._weights) > 1 else {})
        return Verdict(total, figures)

    def _ask(self, name: str, question: Question, completion: str) -> tuple[Any, str | None]:
        if name in BUILT_IN:
            if question.ground_truth is None and name in NEEDS_TRUTH:
                return None, "has no answer to compare with"
            return {"score": BUILT_IN[name](completion, question.ground_truth)}, None
        values = (question.data_source, completion, question.ground_truth, question.extra_info)
        index = self._idle.get()
        try:
            return self._workers[name][index].ask(dict(zip(ARGUMENTS, values, strict=True)))
        finally:
            self._idle.put(index)


class _Worker:
    def __init__(self, path: Path, name: str, options: Mapping[str, object], timeout: float) -> None:
        self._setting, self._timeout = (path, name, dict(options)), timeout
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> str | None:
        """Says what is wrong, if anything."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # What a reward prints must not mix with results.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # It outlives the Ctrl-C that lets a step finish.
            )
        if fault := self._exchange(self._setting, _LOADING_SECONDS)[1]:
            self.stop()
        return fault

    def ask(self, arguments: Mapping[str, object]) -> tuple[Any, str | None]:
        if self._process is None and (fault := self.start()):
            return None, fault
        return self._exchange(arguments, self._timeout)

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _exchange(self, message: object, seconds: float) -> tuple[Any, str | None]:
        try:
            self._connection.send(message)
            if self._connection.poll(seconds):
                answer: tuple[Any, str | None] = self._connection.recv()
                return answer
        except (EOFError, OSError):
            return None, f"ended its process, with status {self.stop()}"
        self.stop()
        return None, f"did not return within {seconds:g} s"


def _located(name: str) -> tuple[Path, str]:
    file, _, function = (name, "", _USUAL_NAME) if name.endswith(".py") else name.rpartition(":")
    if not file.endswith(".py"):
        raise TigonError(
            f"reward_function: {name} is unknown. Use {', '.join(BUILT_IN)}, or file.py:function."
        )
    if not (path := expand_home(file)).is_file():
        raise TigonError(f"reward_function: there is no file {path.absolute()}.")
    return path.absolute(), function


def _close(pool: ThreadPoolExecutor, workers: Sequence[Sequence[_Worker]]) -> None:
    pool.shutdown(wait=False, cancel_futures=True)
    for each in workers:
        for worker in each:
            worker.stop()
