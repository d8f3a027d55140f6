"""The watchdog can tell a thread that waits for other ranks from one that is busy."""

import sys
import threading

import pytest

from tigon.parallel.transfers import Transfer
from tigon.runtime import heartbeat


class NativeWork:
    """Like torch's `Work`, it waits in a call that has no Python frame."""

    def __init__(self):
        self.lock = threading.Lock()
        self.lock.acquire()
        self.wait = self.lock.acquire


def is_seen_as_blocking(function, work):
    """Runs `function` in a thread, and looks at that thread once it has called `work.wait`."""
    entered = threading.Event()

    def note_call(frame, event, callee):
        if event == "c_call" and callee == work.wait:
            seen.append(heartbeat.is_blocking(frame))
            entered.set()

    def run():
        sys.setprofile(note_call)
        function()

    seen, thread = [], threading.Thread(target=run)
    thread.start()
    assert entered.wait(60)
    work.lock.release()
    thread.join()
    return seen[0]


def test_only_a_function_that_declares_it_is_blocking():
    first, second = NativeWork(), NativeWork()

    def undeclared():
        first.wait()

    def declared():
        second.wait()

    assert heartbeat.may_block(declared) is declared
    assert not is_seen_as_blocking(undeclared, first)
    assert is_seen_as_blocking(declared, second)


def test_a_transfer_declares_its_wait():
    work = NativeWork()
    assert is_seen_as_blocking(Transfer(None, lambda _: work, "result").wait, work)


@pytest.mark.parametrize(
    ("module", "expected"),
    [("torch.distributed.distributed_c10d", True), ("torch.cuda", True), ("torch.distributions", False)],
)
def test_torchs_own_waits_are_known_by_their_package(module, expected):
    frame = eval("sys._getframe()", {"__name__": module, "sys": sys})
    assert heartbeat.is_blocking(frame) == expected
