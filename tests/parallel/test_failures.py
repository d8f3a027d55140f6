"""Whatever happens to one rank, all stop, and say which it was."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from support.object_store import impatient_in
from support.parallel.clusters import (
    Cluster,
    during_step,
    free_port,
    in_a_layer,
    log_of,
    publishing_fails,
    slow_hub,
    train_on,
    write_config,
)
from support.runs import saved_steps
from tigon.cli.train import train

pytestmark = pytest.mark.timed

KILL, FREEZE = (partial(signal.raise_signal, number) for number in (signal.SIGKILL, signal.SIGSTOP))
SLEEP = partial(time.sleep, 600)
TIGON = [sys.executable, "-m", "tigon"]


def assert_all_say(ended, pattern, but=None):
    for rank, each in enumerate(ended):
        assert rank == but or (each.status == 1 and re.search(f"error: {pattern}", each.output)), (rank, each)


@pytest.mark.parametrize(
    ("rank", "act", "pattern"),
    [
        (2, KILL, "Rank 2 on .* has died"),
        (0, KILL, "Rank 0 has died"),
        (1, FREEZE, "Rank 1 on .* has given no sign of life for 8 s"),
        (0, FREEZE, "Rank 0 has not answered for 8 s"),
        (3, SLEEP, "Rank 3 on .* has stalled in tigon.engine.step_queue.add for 8 s"),
        (
            1,
            partial(in_a_layer, SLEEP),
            "Rank 1 on .* has stalled in tigon.models.layers._mixer_half for 8 s",
        ),
        (2, partial(int, "x"), r"Rank 2 on .* has failed:\nTraceback(.|\n)*invalid literal"),
        (2, partial(in_a_layer, partial(torch.empty, 2**50)), r"Out of memory on rank 2\. Any of these"),
    ],
    ids=[
        "killed",
        "first killed",
        "frozen",
        "first frozen",
        "stalled",
        "stalled in a layer",
        "defect",
        "no memory",
    ],
)
def test_a_rank_that_fails_is_named_by_all(inputs, tmp_path, rank, act, pattern):
    config = write_config(inputs, tmp_path / "out", stall_timeout=8, ddp_timeout=180_000_000)
    ended = Cluster(4, config, partial(during_step, [rank], 2, act)).wait(but=[rank], seconds=90)
    assert_all_say(ended, pattern, but=rank)


def test_ranks_that_all_stall_at_once_stop(inputs, tmp_path):
    config = write_config(inputs, tmp_path / "out", stall_timeout=8)
    ended = Cluster(2, config, partial(during_step, [0, 1], 2, SLEEP)).wait(seconds=60)
    assert_all_say(ended, "Rank 0 on .*, like rank 1, has stalled in tigon.engine.step_queue.add for 8 s")


def test_a_download_may_outlast_the_timeout_while_its_bytes_come(inputs, tmp_path):
    config = write_config(inputs, tmp_path / "out", model_name_or_path="a/b", stall_timeout=8, max_steps=1)
    ended = Cluster(2, config, partial(slow_hub, inputs / "model", 600, 0)).wait(seconds=60)
    assert_all_say(ended, "Rank 1 on .* has stalled in tigon.checkpoint.hub.find_model for 8 s")
    train_on(2, config, partial(slow_hub, inputs / "model", 13, 2**20))


def test_a_failure_to_publish_loses_a_checkpoint_but_ends_the_run_only_for_the_model(inputs, tmp_path):
    out = tmp_path / "out"
    failure = partial(during_step, (0, 1), 1, publishing_fails)
    ended = Cluster(2, write_config(inputs, out, save_steps=1, max_steps=2), failure).wait()
    assert all(f"checkpoint-{step} was not saved: [Errno 5]" in ended[0].output for step in (1, 2))
    assert_all_say(ended, ".*Cannot save the model in .*Input/output error. There is no checkpoint")
    assert not list(out.rglob("*.safetensors"))


def test_a_folder_that_cannot_be_written_ends_the_run_before_it_trains(inputs, tmp_path):
    ended = Cluster(2, write_config(inputs, tmp_path / "out"), publishing_fails).wait()
    assert_all_say(ended, r".*Cannot write in .*out: .*Input/output error")
    assert "step 1/" not in ended[0].output


def test_a_rank_that_never_comes_is_named(inputs, tmp_path):
    ended = Cluster(3, write_config(inputs, tmp_path / "out", stall_timeout=3), absent=[2]).wait()
    assert_all_say(ended, "Rank 2 has not joined for 3 s")


def test_a_layout_that_cannot_work_is_refused_before_the_weights_are_opened(inputs, tmp_path):
    model = shutil.copytree(
        inputs / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = write_config(inputs, tmp_path / "out", model_name_or_path=model, expert_parallel_size=4)
    assert_all_say(Cluster(2, config).wait(), r"expert_parallel_size \(4\) .* with expert_parallel_size: 2\.")


@pytest.mark.parametrize(
    ("key", "name", "pattern"),
    [
        ("dataset", "rows.json", "Rank 1 has read other rows"),
        ("output_dir", "out", "On rank 1: .* shared file"),
    ],
)
def test_nodes_that_see_different_files_are_told(inputs, tmp_path, key, name, pattern):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / f"{rank}/rows.json").write_text(
            (inputs / "rows.json").read_text().replace("Say", "Say " * (rank + 1))
        )
    config = write_config(inputs, tmp_path / "out", **{key: name})
    assert_all_say(Cluster(2, config, partial(impatient_in, tmp_path)).wait(), pattern)


def started(command, **variables):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"} | variables
    return subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


LISTS_THREADS = """
import gc, sys, threading, time, torch
sys.path.append(sys.argv[1])
from support.parallel.ranks import has_gloo_threads
from tigon.parallel.process_group import join_job

def threads():
    return has_gloo_threads(), threading.active_count() > 1

def hold_while_watched(group):
    time.sleep(2.5)

gc.disable()
with join_job(False, None, 60) as (host_group, _):
    for_thread = host_group.for_another_thread()
    hold_while_watched(torch.distributed.group.WORLD)
    print("inside", *threads())
print("after", *threads())
"""


def test_no_thread_of_a_host_group_or_the_watchdog_is_left_to_abort_the_exit():
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    output = started([sys.executable, "-c", LISTS_THREADS, Path(__file__).parents[1]], **place).communicate(
        timeout=120
    )[0]
    assert "inside True True\nafter False False\n" in output, output


def test_the_launcher_passes_on_a_stop_and_names_a_killed_rank(inputs, tmp_path):
    out, in_background = tmp_path / "out", ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    for act, status, words in (
        (lambda launcher: launcher.send_signal(signal.SIGINT), 130, "Stopped by SIGINT"),
        (
            lambda launcher: max(launcher.children(), key=lambda p: p.pid).kill(),
            1,
            "Rank 1 on .* killed by SIGKILL",
        ),
    ):
        with started(
            [*in_background, *TIGON, "train", write_config(inputs, out, max_steps=9999)], NPROC_PER_NODE="2"
        ) as process:
            assert any(line.startswith("step ") for line in process.stdout)
            workers = psutil.Process(process.pid).children()
            act(psutil.Process(process.pid))
            output = process.stdout.read()
        assert (process.returncode, len(re.findall(words, output))) == (status, 1), output
        assert len(saved_steps(out)) == 1 and not any(worker.is_running() for worker in workers)


@pytest.fixture
def two_nodes(tmp_path):
    """Yields a command prefix for each of two network namespaces, which reach only each other.

    As Debian sets a machine up, each one's own host name resolves to a loopback address.
    """
    unshare = ["unshare", "--net", "--uts", "--mount"]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    holders = [started([*unshare, "sh", "-c", "echo; exec sleep 600"]) for _ in range(2)]
    try:
        enter = [["nsenter", f"-t{each.pid}", "-n", "-u", "-m"] for each in holders if each.stdout.readline()]
        link = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.run([*enter[0], *link.split()], capture_output=True).returncode:
            pytest.skip("needs the kernel's veth devices")
        for node, prefix in enumerate(enter):
            hosts = tmp_path / f"hosts{node}"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n10.0.0.{2 - node} node{1 - node}\n")
            script = f"ip addr add 10.0.0.{node + 1}/24 dev wire && ip link set wire up && ip link set lo up"
            script += f" && hostname node{node} && mount --bind {hosts} /etc/hosts"
            subprocess.run([*prefix, "sh", "-c", script], check=True)
        yield enter
    finally:
        for holder in holders:
            holder.kill()
            holder.communicate()


def test_two_nodes_whose_names_resolve_to_loopback_train_together(inputs, tmp_path, two_nodes):
    config = write_config(inputs, tmp_path / "out", expert_parallel_size=4, stall_timeout=120)
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr node0"
    command = ["env", "-u", "GLOO_SOCKET_IFNAME", sys.executable, *torchrun.split()]
    nodes = [
        started([*enter, *command, f"--node-rank={node}", "-m", "tigon", "train", config])
        for node, enter in enumerate(two_nodes)
    ]
    output = [node.communicate()[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], output
    assert "4 processes on 2 nodes" in output[0]

    train(write_config(inputs, tmp_path / "one", gradient_accumulation_steps=4))
    assert log_of(tmp_path / "out") == [pytest.approx(entry, rel=1e-4) for entry in log_of(tmp_path / "one")]
