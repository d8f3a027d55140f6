"""A count that long work raises now and then, so that slow is not taken for stuck."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_PERIOD = 1.0
_LEAST_BYTES = 2**18  # in a period. A progress bar writes less.

count = 0


def beat() -> None:
    global count
    count += 1


@contextmanager
def following_files() -> Iterator[None]:
    """Beats while the process reads or writes, for libraries that download or unpack without a word."""
    process, over = psutil.Process(), threading.Event()

    def moved() -> int:
        if not hasattr(process, "io_counters"):  # Linux may be built without them.
            return 0
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)

    def follow() -> None:
        before = moved()
        while not over.wait(_PERIOD):
            if (now := moved()) - before >= _LEAST_BYTES:
                beat()
            before = now

    thread = threading.Thread(target=follow, name="tigon-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
