"""The process in which a user's reward functions run, so that one which hangs or crashes can be replaced."""

import asyncio
import importlib.util
import inspect
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def main(descriptor: int) -> None:
    """Answers each message with a result and a fault, of which one is None."""
    connection, loop = Connection(descriptor), asyncio.new_event_loop()
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        path, name, options = connection.recv()
        try:
            function = _load(path, name, options)
        except BaseException as error:
            return connection.send((None, _describe(error, path)))
        connection.send(({}, None))
        while True:
            arguments = connection.recv()
            try:
                result = function(**arguments, **options)
                answer: Any = (
                    _figures(loop.run_until_complete(result) if inspect.isawaitable(result) else result),
                    None,
                )
            except BaseException as error:
                answer = None, _describe(error, path)
            connection.send(answer)


class _Refused(Exception):
    pass


def _load(path: Path, name: str, options: Mapping[str, object]) -> Callable[..., Any]:
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location("tigon_reward", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise _Refused(f"has no function {name}")
    try:
        inspect.signature(function).bind(**dict.fromkeys(ARGUMENTS), **options)
    except TypeError as error:
        raise _Refused(f"must take {', '.join([*ARGUMENTS, *options])} by keyword ({error})") from None
    return function


def _figures(result: object) -> dict[str, float]:
    """`score`, and whichever extras are numbers."""
    given = result if isinstance(result, Mapping) else {"score": result}
    figures = {str(key): number for key, value in given.items() if (number := _finite(value)) is not None}
    if "score" not in figures:
        raise _Refused(f"returned {result!r:.80}, which is no finite number and no dict with one as `score`")
    return figures


def _finite(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    return None


def _describe(error: BaseException, path: Path) -> str:
    if isinstance(error, _Refused):
        return str(error)
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    place = f" at line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}{place}: {' '.join(str(error).split()):.300}"


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
