"""The CPU cores that a rank can count on."""

import math
import os
from pathlib import Path

from tigon.runtime.host_group import HostGroup

_CGROUP = Path("/sys/fs/cgroup")


def cores_of_rank(host_group: HostGroup) -> int:
    """Returns this rank's share of the cores that it may run on. All ranks must call it together."""
    own, first = os.sched_getaffinity(0), host_group.rank - host_group.rank % host_group.node
    # A scheduler may bind each rank to cores of its own, or leave all of a node's ranks the same ones.
    rivals = sum(bool(own & other) for other in host_group.gather(own)[first : first + host_group.node])
    return max(1, int(min(len(own) / rivals, _container_quota() / host_group.node)))


def _container_quota() -> float:
    """A container sees all of its machine's cores, but may be given the time of only a few."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
        except (OSError, ValueError):  # There is no such cgroup, or its quota is "max".
            continue
        if quota > 0:
            return quota / period
    return math.inf
