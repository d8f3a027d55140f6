"""Ends every rank, with the name of the one at fault, when a rank fails, dies or stalls.

Every second, each rank posts its status in the job's store and checks the store for a failure. The first and
the last rank also monitor the others' statuses, so one monitor is left whichever rank dies.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import NamedTuple, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from tigon.runtime import heartbeat

FAILURE_KEY = "failure"  # The store's key for the message with which the job ends.
_PERIOD = 1.0
_SILENCE_AFTER_FAILURE = 4 * _PERIOD


class RankStatus(NamedTuple):
    """What a rank posts every second."""

    posts: int  # It rises as long as the process is alive.
    progress: int  # The heartbeat's count, which rises as long as work gets done.
    gathers: int  # The calls of `HostGroup.gather` so far, which tell the rank that is behind.
    is_blocked: bool  # Whether a thread waits for other ranks or for the GPU.
    hostname: str
    function: str  # Where the main thread is.


class Watchdog:
    """Watches the job from two threads of this rank.

    `store_owner` names the process that serves the store. Unless this rank `prints` the failure, its launcher
    does.
    """

    def __init__(
        self, store: Store, rank: int, size: int, timeout: float, store_owner: str, *, prints: bool
    ) -> None:
        self.count_gathers: Callable[[], int] = lambda: 0
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._store_owner, self._prints = store_owner, prints
        self._stopped, self._exiting = threading.Event(), threading.Lock()
        self._store_answered_at = self._progress_at = time.monotonic()
        self._statuses: list[RankStatus | None] = [None] * size
        self._heard_at = [self._progress_at] * size
        self._threads = [
            threading.Thread(target=target, name="tigon-watchdog", daemon=True)
            for target in (self._watch_ranks, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Joins the threads, since one that returns from the store while Python exits aborts the process."""
        self._stopped.set()
        for thread in self._threads:
            thread.join(_SILENCE_AFTER_FAILURE)

    def fail(self, cause: str, *, may_be_another: bool = False) -> NoReturn:
        """Ends the job with this cause.

        When a rank dies, collectives raise on all the others. So if the error `may_be_another` rank's, this
        first looks for a rank that has gone silent, and blames that one.
        """
        try:
            if may_be_another:
                before = self._read_statuses()
                time.sleep(_SILENCE_AFTER_FAILURE)
                dead = [rank for rank, status in enumerate(self._read_statuses()) if status == before[rank]]
                cause = f"{_name_ranks(dead, before)} has died" if dead else cause
            self._exit(self._publish(cause))
        except dist.DistError:
            self._exit(f"{self._store_owner} has died" if may_be_another else cause)

    def _watch_ranks(self) -> None:
        posts = 0
        try:
            while not self._stopped.is_set():
                posts += 1
                self._store.set(f"status/{self._rank}", json.dumps(self._own_status(posts)))
                if self._store.check([FAILURE_KEY]):
                    self._exit(self._store.get(FAILURE_KEY).decode())
                if self._rank in (0, self._size - 1) and (cause := self._find_failure()):
                    self._exit(self._publish(cause))
                self._store_answered_at = time.monotonic()
                self._stopped.wait(_PERIOD)
        except dist.DistError:
            self._exit(f"{self._store_owner} has died")

    def _watch_store(self) -> None:
        # This fires later than the monitoring ranks do, because their message says more.
        while not self._stopped.wait(_PERIOD):
            if time.monotonic() - self._store_answered_at > self._timeout + _SILENCE_AFTER_FAILURE:
                self._exit(f"{self._store_owner} has not answered {self._for_too_long}")

    @property
    def _for_too_long(self) -> str:
        return f"for {self._timeout:g} s, which is stall_timeout"

    def _own_status(self, posts: int) -> RankStatus:
        frames = sys._current_frames()
        # This thread's own frame would form a cycle, and keep the others' locals alive after they return.
        del frames[threading.get_ident()]
        is_blocked = any(map(heartbeat.is_blocking, frames.values()))
        function = _innermost_tigon_function(frames.get(threading.main_thread().ident or 0))
        return RankStatus(
            posts, heartbeat.count, self.count_gathers(), is_blocked, socket.gethostname(), function
        )

    def _read_statuses(self) -> list[RankStatus | None]:
        keys = [f"status/{rank}" for rank in range(self._size)]
        present = keys if self._store.check(keys) else [key for key in keys if self._store.check([key])]
        found = dict(zip(present, self._store.multi_get(present), strict=True))
        return [RankStatus(*json.loads(found[key])) if key in found else None for key in keys]

    def _find_failure(self) -> str | None:
        now, before, self._statuses = time.monotonic(), self._statuses, self._read_statuses()
        # If this process was itself suspended, perhaps with all the others, the clocks start again.
        if now - self._store_answered_at > _SILENCE_AFTER_FAILURE:
            self._progress_at, self._heard_at = now, [now] * self._size
        for rank, (old, new) in enumerate(zip(before, self._statuses, strict=True)):
            if new != old:
                self._heard_at[rank] = now
            if new and (not old or new.progress != old.progress):
                self._progress_at = now
        if silent := [rank for rank, heard in enumerate(self._heard_at) if now - heard > self._timeout]:
            what = "has given no sign of life" if self._statuses[silent[0]] else "has not joined"
            return f"{_name_ranks(silent, self._statuses)} {what} {self._for_too_long}"
        # A rank that fell silent just after the last progress is about to be reported as silent instead.
        if now - self._progress_at <= self._timeout or now - min(self._heard_at) > _SILENCE_AFTER_FAILURE:
            return None
        return self._describe_stall([status for status in self._statuses if status])

    def _describe_stall(self, statuses: Sequence[RankStatus]) -> str:
        """Blames the ranks that wait for nobody, and among them those that are furthest behind."""
        fewest = min(status.gathers for status in statuses)
        busy = [rank for rank, status in enumerate(statuses) if not status.is_blocked]
        behind = [rank for rank, status in enumerate(statuses) if status.gathers == fewest]
        stalled = [rank for rank in behind if rank in busy] or busy or behind
        if len(stalled) == self._size and not busy:
            return f"All ranks have waited {self._for_too_long}, so a GPU or a link between them hangs"
        function = statuses[stalled[0]].function
        return f"{_name_ranks(stalled, statuses)} has stalled in {function} {self._for_too_long}"

    def _publish(self, cause: str) -> str:
        """Stores the cause unless another rank has stored one, and returns the one that stands."""
        return self._store.compare_set(FAILURE_KEY, "", cause).decode()

    def _exit(self, message: str) -> NoReturn:
        self._exiting.acquire()
        if self._stopped.is_set():  # The store has gone because the job is done.
            raise SystemExit
        with suppress(OSError):
            sys.stdout.flush()
            if self._prints:
                os.write(2, f"error: {message}\n".encode(errors="replace"))
        if self._rank == 0:
            time.sleep(2 * _PERIOD)  # It may serve the store, where the others have yet to read the message.
        os._exit(1)  # The main thread may be stuck in a collective, which nothing interrupts.


def _name_ranks(ranks: Sequence[int], statuses: Sequence[RankStatus | None]) -> str:
    first, status = ranks[0], statuses[ranks[0]]
    others = f", like rank {', '.join(map(str, ranks[1:9]))}," if ranks[1:] else ""
    return f"Rank {first}{f' on {status.hostname}' if status else ''}{others}"


def _innermost_tigon_function(frame: FrameType | None) -> str:
    while frame and frame.f_back and not frame.f_globals.get("__name__", "").startswith("tigon."):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else "its exit"
