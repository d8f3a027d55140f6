"""Python programs that use `tigon.Trainer`, run as the ranks of a job."""

import atexit
import os
import runpy
import sys
import time
from pathlib import Path

import torch

import tigon
from support.parallel.clusters import free_port
from support.parallel.ranks import fork_context, has_gloo_threads

EXAMPLE = Path(__file__).parents[2] / "examples/train_from_python.py"


def run_example(model, output_dir):
    """Returns the example's variables."""
    arguments, sys.argv = sys.argv, [str(EXAMPLE), str(model), str(output_dir)]
    try:
        return runpy.run_path(str(EXAMPLE), run_name="__main__")
    finally:
        sys.argv = arguments


def generate_on_rank0_only(config):
    """The ranks first idle for longer than `stall_timeout`, which is no stall."""
    trainer = tigon.Trainer(config)
    trainer.generate("Say a number")
    time.sleep(config["stall_timeout"] + 2)
    if os.environ["RANK"] == "0":
        trainer.generate("Say a number")


def train_with_a_loss_by_sample(config):
    def loss(log_probs, labels, lengths):
        means = torch.cat([each.mean().expand(len(each)) for each in log_probs.split(lengths)])
        return -(log_probs + means) * (1 + labels % 3)

    return tigon.Trainer(config, loss=loss).train()["train_loss"]


def on_two_ranks(folder, program, *arguments):
    """Returns each rank's exit status, and all that they printed."""
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    log = folder / "ranks.log"
    ranks = [
        fork_context().Process(
            target=_rank, args=(variables | {"RANK": rank}, log, program, arguments), daemon=True
        )
        for rank in "01"
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(240)
        rank.kill()
    return [rank.exitcode for rank in ranks], log.read_text()


def _rank(variables, log, program, arguments):
    os.environ.update(variables, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    variables_at_exit = program(*arguments)  # noqa: F841  # A script's Trainer is still alive when it ends.
    atexit._run_exitfuncs()  # A forked process would skip them.
    deadline = time.monotonic() + 10
    while has_gloo_threads():
        assert time.monotonic() < deadline, "A process group has outlived the job."
        time.sleep(0.1)
