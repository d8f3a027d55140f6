"""Scores completions in the background. A reward that fails costs only the completions that it was given."""

import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import LifoQueue
from typing import IO, Any, NamedTuple

from tigon.data.formats.turns import RewardInputs
from tigon.errors import TigonError
from tigon.rewards.builtin import BUILT_IN, NEEDS_GROUND_TRUTH
from tigon.rewards.conventions import (
    DEFAULT_FUNCTION,
    VERL_ARGUMENTS,
    CompletionGroup,
    DecodedCompletion,
    columns_of,
)
from tigon.rewards.redaction import Redactor
from tigon.runtime import heartbeat
from tigon.runtime.files import expand_home

_LOADING_SECONDS = 600.0
_LAST_OUTPUT_SECONDS = 1.0
_STANDARD_ERROR = 2
# The current folder is searched last, or a user's math.py would replace Python's.
_PROGRAM = """
import sys
sys.path.sort(key=lambda folder: not folder)
from tigon.rewards.worker import main
main(int(sys.argv[1]))
"""


class RewardResult(NamedTuple):
    """The reward of one completion."""

    score: float | None  # None if a reward failed, or if none applies.
    metrics: Mapping[str, float]  # Their means are logged beside the reward.
    error: str = ""  # Why there is no score.
    extras: Mapping[str, object] = {}  # These are written beside the completion.


def sum_results(results: Sequence[RewardResult]) -> RewardResult:
    """Adds up the rewards that apply to a completion. If one has failed, the completion has no reward."""
    if failed := [each for each in results if each.error]:
        return failed[0]
    scores = [each.score for each in results if each.score is not None]
    metrics = {name: value for each in results for name, value in each.metrics.items()}
    extras = {name: value for each in results for name, value in each.extras.items()}
    return RewardResult(sum(scores) if scores else None, metrics, "", extras)


class RewardRunner:
    """Computes the weighted sum of some rewards, each named as a built-in or as `file.py:function`.

    A user's rewards run in worker processes. `options` are the run's `reward_kwargs`, and `settings` are the
    attributes of the `args` that ms-swift's classes are made with.
    """

    def __init__(
        self,
        names: Sequence[str],
        weights: Sequence[float] | None = None,
        options: Mapping[str, object] | None = None,
        timeout: float = 60.0,
        workers: int = 4,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._weights = dict(zip(names, weights or [1.0] * len(names), strict=True))
        self._workers = {
            name: [_Worker(*_locate(name), options or {}, settings or {}, timeout) for _ in range(workers)]
            for name in names
            if name not in BUILT_IN
        }
        self._pool = ThreadPoolExecutor(workers if self._workers else 1, thread_name_prefix="tigon-reward")
        self.close = weakref.finalize(self, _close, self._pool, list(self._workers.values()))
        # The most recently used worker is taken first, so quick rewards need few processes.
        self._idle: LifoQueue[int] = LifoQueue()
        for index in reversed(range(workers)):
            self._idle.put(index)
        for name, (first, *_) in self._workers.items():
            if error := first.start():
                self.close()
                raise TigonError(f"reward_function: {name} {error}.")
        self._group_rewards = [name for name, (first, *_) in self._workers.items() if first.scores_groups]
        self._completion_rewards = [name for name in names if name not in self._group_rewards]
        self._blank_row: dict[str, object] = {}
        self.scores_groups = bool(self._group_rewards)
        self.trainer_state: dict[str, float] = {"global_step": 0, "max_steps": 1, "epoch": 0.0}

    def expect_columns(self, rows: Iterable[RewardInputs]) -> None:
        """Refuses a reward that takes a column which no row has. A row without the column gives None."""
        if not self.scores_groups:
            return
        self._blank_row |= dict.fromkeys(name for inputs in rows for name in columns_of(inputs))
        for name in self._group_rewards:
            if missing := [
                each for each in self._workers[name][0].required_columns if each not in self._blank_row
            ]:
                raise TigonError(
                    f"reward_function: {name} takes {', '.join(missing)}, but the rows have only "
                    f"{', '.join(self._blank_row)}. Add the column, or give the value in reward_kwargs."
                )

    def submit(self, inputs: RewardInputs, completion: str) -> Future[RewardResult]:
        """Starts the rewards that score one completion at a time."""
        return self._pool.submit(self._score, inputs, completion)

    def submit_group(
        self, inputs: RewardInputs, completions: Sequence[DecodedCompletion]
    ) -> Future[list[RewardResult]]:
        """Starts the rewards that score all of a prompt's completions together."""
        group = CompletionGroup(
            inputs, completions, self._blank_row | columns_of(inputs), dict(self.trainer_state)
        )
        return self._pool.submit(self._score_group, group)

    def _score(self, inputs: RewardInputs, completion: str) -> RewardResult:
        results = []
        for name in self._completion_rewards:
            output, error = self._call(name, inputs, completion)
            heartbeat.beat()
            if error:
                return RewardResult(None, {}, f"{name} {error}")
            results.append(self._weighted(name, output.pop("score"), output))
        return sum_results(results)

    def _score_group(self, group: CompletionGroup) -> list[RewardResult]:
        results: list[list[RewardResult]] = [[] for _ in group.completions]
        for name in self._group_rewards:
            output, error = self._call_worker(name, group)
            heartbeat.beat()
            if error:
                return [RewardResult(None, {}, f"{name} {error}")] * len(results)
            for index, score in enumerate(output.scores):
                extras = {key: values[index] for key, values in output.extras.items() if index < len(values)}
                results[index].append(self._weighted(name, score, output.metrics)._replace(extras=extras))
        return list(map(sum_results, results))

    def _weighted(self, name: str, score: float | None, metrics: Mapping[str, float]) -> RewardResult:
        if score is None:
            return RewardResult(None, metrics)
        by_name = {name.rpartition("/")[2]: score} if len(self._weights) > 1 else {}
        return RewardResult(self._weights[name] * score, {**metrics, **by_name})

    def _call(self, name: str, inputs: RewardInputs, completion: str) -> tuple[Any, str | None]:
        if name in BUILT_IN:
            if inputs.ground_truth is None and name in NEEDS_GROUND_TRUTH:
                return None, "has no answer to compare with"
            return {"score": BUILT_IN[name](completion, inputs.ground_truth)}, None
        values = (inputs.data_source, completion, inputs.ground_truth, inputs.extra_info)
        return self._call_worker(name, dict(zip(VERL_ARGUMENTS, values, strict=True)))

    def _call_worker(self, name: str, request: object) -> tuple[Any, str | None]:
        index = self._idle.get()
        try:
            return self._workers[name][index].call(request)
        finally:
            self._idle.put(index)


class _Worker:
    """One process that runs one reward. It is restarted after a crash or a timeout."""

    def __init__(
        self,
        path: Path,
        name: str,
        options: Mapping[str, object],
        settings: Mapping[str, object],
        timeout: float,
    ) -> None:
        self._load_request, self._timeout = (path, name, dict(options), dict(settings)), timeout
        self._redactor = Redactor(options)
        self._process: subprocess.Popen[bytes] | None = None
        self._relay: threading.Thread | None = None
        # The process reports these once it has loaded the reward.
        self.scores_groups = False
        self.required_columns: list[str] = []

    def start(self) -> str | None:
        """Starts the process and loads the reward. Returns an error message if that fails."""
        self._connection, worker_end = Pipe()
        with worker_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(worker_end.fileno())],
                stdin=subprocess.DEVNULL,
                # What a reward prints must not mix with results.
                stdout=subprocess.PIPE if self._redactor.has_secrets else _STANDARD_ERROR,
                stderr=subprocess.STDOUT,
                pass_fds=[worker_end.fileno()],
                start_new_session=True,  # It must survive Ctrl-C, after which the step still finishes.
            )
        if output := self._process.stdout:
            self._relay = threading.Thread(target=_relay_output, args=(output, self._redactor), daemon=True)
            self._relay.start()
        loaded, error = self._exchange(self._load_request, _LOADING_SECONDS)
        if error:
            self.stop()
        else:
            self.scores_groups, self.required_columns = loaded
        return error

    def call(self, request: object) -> tuple[Any, str | None]:
        if self._process is None and (error := self.start()):
            return None, error
        return self._exchange(request, self._timeout)

    def stop(self) -> int | None:
        """Kills the process and its children, and returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if self._relay:  # A process that the reward has detached may keep the pipe open for ever.
            self._relay.join(_LAST_OUTPUT_SECONDS)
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


def _relay_output(output: IO[bytes], redactor: Redactor) -> None:
    """Copies what a reward prints, such as a traceback or a request's URL, without the secrets in it."""
    with output, open(_STANDARD_ERROR, "wb", buffering=0, closefd=False) as standard_error:
        for line in output:
            with suppress(OSError):  # The pipe must be drained even then, or the reward would block.
                standard_error.write(redactor.hide(line.decode(errors="replace")).encode())


def _locate(name: str) -> tuple[Path, str]:
    file, _, function = (name, "", DEFAULT_FUNCTION) if name.endswith(".py") else name.rpartition(":")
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
