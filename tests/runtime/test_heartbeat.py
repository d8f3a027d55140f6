"""The watchdog can tell a thread that waits for other ranks from one that is busy."""

import sys
import threading

import pytest
import torch

from tigon.parallel.gradients import GradientReducer
from tigon.parallel.token_dispatch import _AllToAll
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


def test_the_token_dispatch_and_the_gradient_all_reduce_declare_their_waits():
    transfer, reducer = _AllToAll(None, [], [], [], []), GradientReducer((), torch.float32, None)
    for waiter, wait in ((transfer, transfer.wait), (reducer, lambda: reducer.finish_step(saw_media=True))):
        waiter._works = [work := NativeWork()]
        assert is_seen_as_blocking(wait, work)


@pytest.mark.parametrize(
    ("module", "expected"),
    [("torch.distributed.distributed_c10d", True), ("torch.cuda", True), ("torch.distributions", False)],
)
def test_torchs_own_waits_are_known_by_their_package(module, expected):
    frame = eval("sys._getframe()", {"__name__": module, "sys": sys})
    assert heartbeat.is_blocking(frame) == expected
