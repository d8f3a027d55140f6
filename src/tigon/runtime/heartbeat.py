"""What the watchdog can see of a process: whether its work advances, and whether it waits for others.

Long work beats now and then, so that slow is not taken for stuck.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, TypeVar

import psutil

F = TypeVar("F", bound=Callable[..., Any])

_PERIOD = 1.0
_MIN_BYTES_PER_PERIOD = 2**18  # A progress bar writes less.
# A thread that stays in one of these packages is waiting for other ranks or for the GPU.
_BLOCKING_PACKAGES = ("torch.distributed.", "torch.cuda.", "torch.autograd.")
_blocking_code: set[CodeType] = set()

count = 0


def beat() -> None:
    """Records that the process has made progress."""
    global count
    count += 1


def may_block(function: F) -> F:
    """Declares that a function waits for other ranks or for the GPU in a native call, such as `Work.wait`.

    Such a call has no Python frame of its own to recognise. The function is returned as it is, so calling it
    costs nothing more.
    """
    _blocking_code.add(function.__code__)
    return function


def is_blocking(frame: FrameType) -> bool:
    """Whether a thread that is stuck with this innermost frame waits for other ranks or for the GPU."""
    module = frame.f_globals.get("__name__")
    return frame.f_code in _blocking_code or f"{module}.".startswith(_BLOCKING_PACKAGES)


@contextmanager
def beating_on_io() -> Iterator[None]:
    """Beats while the process reads or writes, for libraries that download or unpack silently."""
    process, done = psutil.Process(), threading.Event()

    def bytes_moved() -> int:
        if not hasattr(process, "io_counters"):  # Linux may be built without them.
            return 0
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)

    def follow() -> None:
        before = bytes_moved()
        while not done.wait(_PERIOD):
            if (now := bytes_moved()) - before >= _MIN_BYTES_PER_PERIOD:
                beat()
            before = now

    thread = threading.Thread(target=follow, name="tigon-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
