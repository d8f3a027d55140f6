"""The process in which a user's reward functions run, so that one which hangs or crashes can be replaced."""

import asyncio
import inspect
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tigon.rewards.conventions import CompletionGroup, GroupScores, InvalidResult, InvalidReward, Reward
from tigon.rewards.redaction import Redactor


def main(descriptor: int) -> None:
    """Answers each message with a result and an error message, of which one is None.

    The reward's arguments come through the connection, since others can read a command line.
    """
    connection, loop = Connection(descriptor), asyncio.new_event_loop()
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def wait(result: Any) -> Any:
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    with suppress(EOFError, ConnectionError):
        path, name, options, settings = connection.recv()
        redactor = Redactor(options)
        try:
            reward = Reward(path, name, options, settings)
        except BaseException as error:
            return connection.send((None, _describe(error, path, redactor)))
        connection.send(((reward.scores_groups, reward.required_columns()), None))
        while True:
            request = connection.recv()
            answer: tuple[object, str | None]
            try:
                if isinstance(request, CompletionGroup):
                    answer = _for_logging(reward.score_group(request, wait), redactor), None
                else:
                    answer = reward.score_one(request, wait), None
            except BaseException as error:
                answer = None, _describe(error, path, redactor)
            connection.send(answer)


def _for_logging(scores: GroupScores, redactor: Redactor) -> GroupScores:
    """Turns logged objects into text, since the trainer cannot import the classes of a reward's file."""

    def plain(value: object) -> object:
        return value if value is None or type(value) in (bool, int, float) else redactor.hide(str(value))

    return scores._replace(extras={name: list(map(plain, values)) for name, values in scores.extras.items()})


def _describe(error: BaseException, path: Path, redactor: Redactor) -> str:
    """Returns an error message. Secrets are hidden first, since truncating could leave a part of one."""
    if isinstance(error, InvalidReward):
        return str(error)
    if isinstance(error, InvalidResult):
        result, message = error.args
        return f"returned {redactor.hide(repr(result)):.80}, which {message}"
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    place = f" at line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}{place}: {' '.join(redactor.hide(str(error)).split()):.300}"


def _end_with_parent(parent: int) -> None:
    """Kills this process, and any that the reward started, once the trainer has gone."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
