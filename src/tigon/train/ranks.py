"""Keeps a process in its job over several calls of `Trainer`, between which the user's own code runs."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch
import torch.distributed as dist

from tigon.config.schema import TrainConfig
from tigon.errors import SharedError
from tigon.parallel.process_group import join_job
from tigon.runtime import heartbeat
from tigon.runtime.environment import is_rank
from tigon.runtime.host_group import SINGLE_PROCESS, DistributedHostGroup, HostGroup

_BEAT_SECONDS = 0.5


class _User(Protocol):
    """Something that holds the job's process groups until it is closed."""

    def close(self) -> None: ...


class _Membership:
    """This process as a rank. It joins once, since torch's default process group is the whole process's."""

    def __init__(self, config: TrainConfig, on_gpu: bool) -> None:
        self._stack = ExitStack()
        self.host_group, self.device = self._stack.enter_context(
            join_job(on_gpu, config.ddp_backend, config.stall_timeout)
        )
        self.users: weakref.WeakSet[_User] = weakref.WeakSet()
        self.open_calls = 0
        self._left = threading.Event()
        threading.Thread(target=self._beat_between_calls, name="tigon-heartbeat", daemon=True).start()

    def leave(self, error: BaseException | None) -> None:
        """Leaves together with the other ranks, or ends them all if there is an `error`."""
        self._left.set()
        for user in self.users if error is None or isinstance(error, SystemExit) else ():
            user.close()
        with self._stack:
            if error:
                raise error

    def _beat_between_calls(self) -> None:
        """The watchdog cannot see the progress of the user's code, and must not take it for a stall."""
        while not self._left.wait(_BEAT_SECONDS):
            if not self.open_calls:
                heartbeat.beat()


_membership: _Membership | None = None


@contextmanager
def with_all_ranks(call: str, config: TrainConfig, user: _User) -> Iterator[tuple[HostGroup, torch.device]]:
    """Yields the job's ranks and this one's device, for a `call` that all ranks make together.

    Where Tigon has joined the job, a failure inside ends every rank's process, with one message.
    """
    global _membership
    on_gpu = not config.use_cpu and torch.cuda.is_available()
    if _membership is None and (dist.is_initialized() or not is_rank()):
        host_group, device = _without_joining(on_gpu)
        _require_same_call(call, host_group)
        yield host_group, device
        return
    membership = _membership = _membership or _Membership(config, on_gpu)
    membership.users.add(user)
    membership.open_calls += 1
    try:
        _require_same_call(call, membership.host_group)
        yield membership.host_group, membership.device
    except BaseException as error:
        leave_job(error)
        raise
    finally:
        membership.open_calls -= 1


def leave_job(error: BaseException | None = None) -> None:
    """Leaves the job, if this process has joined one. That also happens when Python exits."""
    global _membership
    membership, _membership = _membership, None
    if membership:
        membership.leave(error)


# An exception that nothing caught must end the other ranks too, or they would wait for this one.
atexit.register(lambda: leave_job(getattr(sys, "last_value", None)))

# Each default process group of the user's gets one host group.
_host_groups: weakref.WeakKeyDictionary[object, HostGroup] = weakref.WeakKeyDictionary()


def _without_joining(on_gpu: bool) -> tuple[HostGroup, torch.device]:
    """Returns a single process, or else the ranks of a process group that the user has made."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        return SINGLE_PROCESS, device
    if dist.group.WORLD not in _host_groups:
        node = int(os.environ.get("LOCAL_WORLD_SIZE") or dist.get_world_size())
        _host_groups[dist.group.WORLD] = DistributedHostGroup(node)
    host_group = _host_groups[dist.group.WORLD]
    if not on_gpu:
        return host_group, torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK") or host_group.rank) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return host_group, torch.device("cuda", index)


def _require_same_call(call: str, host_group: HostGroup) -> None:
    calls = host_group.gather(call)
    if others := [rank for rank, each in enumerate(calls) if each != call]:
        raise SharedError(
            f"Rank {host_group.rank} has called Trainer.{call}, and rank {others[0]} has not. Every rank "
            "must make the same calls, since they compute together."
        )
