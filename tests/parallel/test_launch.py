"""Which processes a command starts, and where they listen."""

import os
import subprocess
import sys

import pytest

from tigon import TigonError
from tigon.doctor.children import _environment
from tigon.runtime.environment import is_on_one_node, is_rank, node_rank, processes_to_start


def set_variables(monkeypatch, text):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in text.split()))


@pytest.mark.parametrize(
    ("variables", "node"),
    [
        ("", 0),
        ("NNODES=2 NODE_RANK=1", 1),
        ("WORLD_SIZE=2 RANK=1 NNODES=2 NODE_RANK=1", 1),
        ("WORLD_SIZE=2 RANK=1 NNODES=2", 1),
        ("WORLD_SIZE=2 RANK=1 NNODES=2 NODE_RANK=1 LOCAL_RANK=0", 1),
        ("WORLD_SIZE=16 RANK=1 NNODES=2 NODE_RANK=1", 1),
        ("WORLD_SIZE=1 RANK=0 NNODES=1 NODE_RANK=0", 0),
        ("WORLD_SIZE=1 RANK=0 NPROC_PER_NODE=8", 0),
    ],
)
def test_the_only_process_of_a_node_starts_one_for_each_gpu(monkeypatch, variables, node):
    set_variables(monkeypatch, variables)
    assert (is_rank(), processes_to_start(8), node_rank()) == (False, 8, node)


@pytest.mark.parametrize(
    "variables",
    [
        "WORLD_SIZE=2 RANK=1",
        "WORLD_SIZE=8 RANK=1 NNODES=1 NODE_RANK=0",
        "WORLD_SIZE=16 RANK=9 LOCAL_RANK=1 NNODES=2 NODE_RANK=1 NPROC_PER_NODE=8",
        "WORLD_SIZE=2 RANK=1 LOCAL_RANK=0 NNODES=2 NODE_RANK=1 TORCHELASTIC_RUN_ID=a",
        "WORLD_SIZE=2 RANK=1 LOCAL_RANK=0 NNODES=2 NODE_RANK=1 TIGON_LAUNCHED=1",
    ],
)
def test_a_rank_starts_no_processes(monkeypatch, variables):
    set_variables(monkeypatch, variables)
    assert (is_rank(), processes_to_start(8)) == (True, 0)


def test_a_world_size_that_may_count_nodes_is_refused(monkeypatch):
    set_variables(monkeypatch, "WORLD_SIZE=2 RANK=0 NPROC_PER_NODE=8")
    with pytest.raises(TigonError, match="Set NNODES and NODE_RANK"):
        is_rank()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("LOCAL_WORLD_SIZE=4 MASTER_ADDR=node0", True),
        ("MASTER_ADDR=localhost", True),
        ("LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost", False),
        ("NNODES=2 MASTER_ADDR=localhost", False),
        ("MASTER_ADDR=node0", False),
    ],
)
def test_only_a_job_that_is_known_to_have_one_node_leaves_the_network(monkeypatch, variables, expected):
    set_variables(monkeypatch, f"WORLD_SIZE=4 {variables}")
    assert is_on_one_node() == expected


def test_the_doctor_s_ranks_meet_on_loopback(monkeypatch):
    set_variables(monkeypatch, "GLOO_SOCKET_IFNAME=absent NCCL_SOCKET_IFNAME=absent")
    assert [_environment()[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL")] == ["lo", "lo"]


LAUNCHER = """
import subprocess, sys
from tigon.parallel.launch import launch
popen = subprocess.Popen
subprocess.Popen = lambda _, **options: popen([sys.executable, "-c", sys.argv[1]], **options)
launch([], 2, 120)
"""
RANK = """
import os, psutil
from tigon.parallel.process_group import join_job
with join_job(False, None, 120):
    nccl = [os.environ[f"NCCL_{name}"] for name in ("SOCKET_IFNAME", "GRAPH_REGISTER", "RUNTIME_CONNECT")]
    for process in (psutil.Process().parent(), psutil.Process()):
        addresses = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        os.write(1, f"{addresses} {' '.join(nccl)}\\n".encode())
"""


def test_a_job_on_one_node_listens_only_on_loopback_and_sets_nccl_up():
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "absent", "NCCL_SOCKET_IFNAME": "absent"}
    command = [sys.executable, "-c", LAUNCHER, RANK]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=240)
    assert (ended.returncode, ended.stdout) == (0, "{'127.0.0.1'} lo 0 0\n" * 4), ended.stderr
