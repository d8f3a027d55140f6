"""Under Trainer on two ranks, however it shards, Tigon trains as the stock model does in one process."""

import json
import socket
from functools import cache
from pathlib import Path

import pytest
import torch

from support.bounds import assert_tensors_match
from support.families import MULTIMODAL
from support.hosts.environments import environment
from support.hosts.hosted import assert_patched, assert_same_curve
from support.hosts.trainer_cases import CASES, model_of, trainer_of

pytestmark = pytest.mark.timeout(1200)

SCRIPT = Path(__file__).parent / "scripts/trainer_ranks.py"
THOROUGH = ("ddp", "fsdp2", "zero3")
OTHERS = ("zero1", "zero2", "zero2_offload", "zero3_offload", "zero3_defaults")
BRIEF = ("images", "ranks_differ_in_media", "idle_experts", "tied_head")
RUNS = [(sharding, name) for sharding in THOROUGH for name in CASES]
RUNS += [(sharding, name) for sharding in OTHERS for name in BRIEF]
# The stock model hangs where ranks differ in media.
STOCK_RUNS = [(sharding, "images") for sharding in ("fsdp2", "zero3", *OTHERS[2:])] + [("zero3", "tied_head")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(folder, command, belongs, **options):
    runs = [(*run, "tigon") for run in RUNS] + [(*run, "stock") for run in STOCK_RUNS]
    (folder / "runs.json").write_text(json.dumps([run for run in runs if belongs(run[0])]))
    address = ("--master_addr=127.0.0.1", f"--master_port={free_port()}")
    output = environment("trainer").run(
        *command, *address, SCRIPT, "runs.json", cwd=folder, tigon=True, seconds=900, **options
    )
    assert_patched(output)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, ("torchrun", "--nproc-per-node=2"), lambda sharding: "zero" not in sharding)
    two_devices = {"LOCAL_SIZE": "2"}  # DeepSpeed counts a CPU's devices by this variable.
    launch(folder, ("deepspeed",), lambda sharding: "zero" in sharding, liger=True, settings=two_devices)
    return lambda sharding, name, system="tigon": torch.load(folder / f"{sharding}-{name}-{system}.pt")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def train(name):
        case, folder = CASES[name], tmp_path_factory.mktemp("stock")
        # Trainer pools the ranks' labels for the text families, and averages their means for the others.
        batches = {
            "gradient_accumulation_steps": 4,
            "per_device_eval_batch_size": 1 + (case.family not in MULTIMODAL),
        }
        trainer = trainer_of(case, model_of(case), folder, use_cpu=True, **batches)
        trainer.train()
        trainer.evaluate()
        return {"weights": trainer.model.state_dict(), "log": trainer.state.log_history}

    return train


def assert_same_training(name, actual, expected):
    assert_same_curve(actual["log"], expected["log"])
    assert actual["log"][-1]["eval_loss"] == pytest.approx(expected["log"][-1]["eval_loss"], rel=1e-4)
    start = model_of(CASES[name]).state_dict()
    ours, theirs = ({key: run["weights"][key] - start[key] for key in start} for run in (actual, expected))
    # A weight in fp32 holds only a few digits of so small a change. What must not move must be exact.
    assert_tensors_match(ours, theirs, 2e-3)


@pytest.mark.parametrize(("sharding", "name"), RUNS)
def test_two_ranks_train_as_one_stock_process(sharding, name, result, reference):
    assert_same_training(name, result(sharding, name), reference(name))


@pytest.mark.parametrize(("sharding", "name"), STOCK_RUNS)
def test_two_ranks_train_as_they_do_without_tigon(sharding, name, result):
    assert_same_training(name, result(sharding, name), result(sharding, name, "stock"))


@pytest.mark.parametrize("sharding", THOROUGH + OTHERS)
def test_idle_experts_do_not_move_and_a_tied_head_stays_tied(sharding, result):
    name = "model.layers.0.mlp.experts.down_proj"
    moved = (
        result(sharding, "idle_experts")["weights"][name]
        != model_of(CASES["idle_experts"]).state_dict()[name]
    )
    assert 0 < moved.flatten(1).any(1).sum() < len(moved)
    weights = result(sharding, "tied_head")["weights"]
    assert torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


@pytest.mark.parametrize(("sharding", "name"), STOCK_RUNS)
def test_parameters_are_gathered_no_more_than_without_tigon(sharding, name, result):
    ours, stock = (result(sharding, name, system)["gathered"] for system in ("tigon", "stock"))
    assert 0 < ours["calls"] <= stock["calls"] and ours["values"] <= stock["values"]
