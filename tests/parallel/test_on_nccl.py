"""Every layout on real NCCL, with 2, 4 and 8 ranks that share one GPU, under seeded delays on every stream.

Each training step has a seed of its own, and TEST_DELAY_SEEDS sets their number. With that variable the
layouts also run on the CPU, over gloo. `--dist=loadgroup` runs the three sizes side by side.
"""

import os
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from support.bounds import LOW_PRECISION_RATIO
from support.chats import long_chats
from support.devices import TUNED
from support.families import round_weights, separate_routing
from support.parallel.clusters import Cluster, during_step, in_a_layer, log_of, train_on, write_config
from support.parallel.divided import Case, alone, as_a_rank, assert_same_training, gradient_error
from support.parallel.ranks import Pool
from support.rollouts import EVERYTHING, grpo_alone, grpo_as_a_rank, rollout_gap
from tigon.config.step_settings import Lora

SEEDS = int(os.environ.get("TEST_DELAY_SEEDS", "2"))
DEVICES = pytest.mark.parametrize(
    "device", [TUNED] + ["cpu"] * ("TEST_DELAY_SEEDS" in os.environ), indirect=True
)

LORA = {"method": Lora(("all", "experts"))}
HYBRID = "qwen3_5_moe"
FOUR_LAYERS = {"num_hidden_layers": 4}
TOP_4 = {"num_experts_per_tok": 4}  # With that, four ranks all-gather their tokens.
LAYOUTS = {
    2: {
        "experts, graphs": Case({"expert": 2}, chunks=2, replays_graphs=True),
        "experts and shards": Case({"expert": 2, "shard": 2}, settings={"recompute": "products"}, chunks=4),
        "interleaved": Case({"pipeline": 2, "virtual": 2}, model=FOUR_LAYERS | {"tied": True}),
        "tensor": Case({"tensor": 2}, "qwen3_vl", {"recompute": "layer"}, chunks=2),
        "hybrid tensor": Case({"tensor": 2}, HYBRID, chunks=2),
        "context": Case({"context": 2, "expert": 2}, settings={"recompute": "products"}, chunks=2),
        "hybrid context": Case({"context": 2}, HYBRID, {"recompute": "layer"}),
        "lora, graphs": Case({"expert": 2}, settings=LORA, replays_graphs=True),
        "replicated": Case({}, replays_graphs=True),
        "sharded": Case({"shard": 2}, settings={"offload": "all"}),
    },
    4: {
        "experts by all-to-all": Case({"expert": 4, "shard": 4}),
        "experts by all-gather": Case({"expert": 4}, settings={"recompute": "mlp"}, model=TOP_4, chunks=3),
        "pipeline": Case({"pipeline": 4}, model=FOUR_LAYERS),
        "context and tensor, lora": Case({"context": 2, "tensor": 2}, settings=LORA, chunks=2),
        "hsdp, reduced once": Case({"shard": 2}, keeps_model_gathered=True),
    },
    8: {
        "experts and shards": Case(
            {"expert": 8, "shard": 8}, model={"num_experts": 16, "num_experts_per_tok": 8}
        ),
        "tensor, pipeline and experts": Case({"tensor": 2, "pipeline": 2, "expert": 4, "shard": 2}),
        "experts on two nodes": Case({"expert": 8, "shard": 4, "node": 4}),
    },
}
IN_FP8 = {
    2: ["experts, graphs", "experts and shards", "interleaved", "hybrid tensor", "context", "lora, graphs"],
    4: ["experts by all-to-all"],
    8: ["tensor, pipeline and experts"],
}


def for_each(names):
    cases = [(size, name) for size, each in names.items() for name in each]
    groups = [pytest.param(*case, marks=pytest.mark.xdist_group(f"{case[0]} ranks")) for case in cases]
    return pytest.mark.parametrize(("size", "name"), groups)


@pytest.fixture(scope="module")
def pools():
    """Returns a function that gives a pool of ranks. All stay open, since each takes a while to start."""
    held = {}

    def get(size, device):
        key = size, "nccl" if device.type == "cuda" else "gloo"
        if not (key in held and held[key].is_open):
            held[key] = Pool(*key)
        return held[key]

    yield get
    for each in held.values():
        each.close()


def prepared(size, name, device, folder, **settings):
    """The case with its steps, and its model. One rank gets two micro-batches, and the others one."""
    case = LAYOUTS[size][name]
    data = size // (
        case.layout.get("pipeline", 1) * case.layout.get("tensor", 1) * case.layout.get("context", 1)
    )
    chats = [long_chats(case.family, batch) for batch in range(SEEDS + data + 1)]
    steps = [[[chats[step + n][(step + n) % 3]] for n in range(data + 1)] for step in range(SEEDS)]
    case = replace(
        case,
        settings=case.settings | {"learning_rate": 2e-3 / max(2, SEEDS)} | settings,
        model=case.model | {"wide": True},
        steps=steps,
        device=device,
        keeps_blocks=True,
        evaluates=False,
        delays=True,
    )
    return case, case.save(folder, lambda model: round_weights(separate_routing(model), torch.bfloat16))


def in_precision(case, **settings):
    return replace(case, settings=case.settings | {"precision": "bf16"} | settings)


@DEVICES
@for_each(LAYOUTS)
def test_a_layout_is_exact_in_fp32_and_as_accurate_as_one_process_in_bf16(
    size, name, device, pools, tmp_path
):
    ranks, (case, folder) = pools(size, device), prepared(size, name, device, tmp_path)
    exact = alone(case, folder)
    assert_same_training(ranks.run(as_a_rank, case, folder), exact)

    case = in_precision(case)
    parallel, single = ranks.run(as_a_rank, case, folder), alone(case, folder)
    assert gradient_error(parallel, exact) < LOW_PRECISION_RATIO * gradient_error([single], exact)
    assert parallel[0].metrics == [pytest.approx(step, rel=2e-2) for step in exact.metrics]


@DEVICES
@for_each({2: ["experts and shards", "interleaved"], 4: ["experts by all-to-all"]})
def test_a_step_in_which_a_rank_runs_out_of_memory_is_tried_again(size, name, device, pools, tmp_path):
    ranks, (case, folder) = pools(size, device), prepared(size, name, device, tmp_path, recompute="auto")
    case = replace(case, runs_out_of_memory=(1, "layer_backward", 2))
    assert_same_training(ranks.run(as_a_rank, case, folder), alone(case, folder))


@DEVICES
@for_each({2: ["experts and shards"], 4: ["experts by all-to-all"]})
def test_grpo_decodes_with_captured_collectives(size, name, device, pools, tmp_path):
    settings = {"objective": EVERYTHING, "moe_aux_loss_coef": 0.0}
    ranks, (case, folder) = pools(size, device), prepared(size, name, device, tmp_path, **settings)
    params = {"records_routes": True, "max_slots": 6}
    assert_same_training(ranks.run(grpo_as_a_rank, case, folder, params), grpo_alone(case, folder, params))
    assert max(ranks.run(rollout_gap, in_precision(case), folder, params)) < 0.02


@DEVICES
@for_each(IN_FP8)
def test_in_fp8_a_layout_is_as_accurate_as_one_process(size, name, device, pools, tmp_path):
    ranks, (case, folder) = pools(size, device), prepared(size, name, device, tmp_path)
    exact, case = alone(case, folder), in_precision(case, fp8=True)
    parallel, single = ranks.run(as_a_rank, case, folder), alone(case, folder)
    assert 0.03 < gradient_error(parallel, exact) < LOW_PRECISION_RATIO * gradient_error([single], exact)
    # The later steps show whether every copy of a weight has followed the update.
    losses = [[step[0] for step in outcome.metrics] for outcome in (parallel[0], single)]
    assert losses[0] == pytest.approx(losses[1], rel=5e-3)


def run_settings(device):
    """On a GPU, `auto` would split so small a batch's rows."""
    sizes = dict.fromkeys(["pipeline_parallel_size", "tensor_parallel_size", "context_parallel_size"], 1)
    return {"use_cpu": device.type == "cpu", "bf16": True, **sizes}


@DEVICES
@pytest.mark.xdist_group("saving")
def test_a_run_on_four_ranks_resumes_on_two(inputs, tmp_path, device):
    def train(size, name, **settings):
        config = write_config(inputs, tmp_path / name, **run_settings(device), **settings)
        train_on(size, config, shares_gpu=device.type == "cuda")
        return [entry["loss"] for entry in log_of(tmp_path / name)]

    whole = train(4, "whole", expert_parallel_size=2, data_shard_size=4, save_steps=2)
    resumed = train(2, "resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-2")
    assert resumed == pytest.approx(whole, rel=2e-3)


@DEVICES
@pytest.mark.xdist_group("failures")
@pytest.mark.parametrize(
    ("act", "words"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), ("has died", "has given no sign of life")),
        (partial(time.sleep, 600), ("has stalled in tigon.models.layers",)),
    ],
    ids=["killed", "stalled"],
)
def test_a_rank_that_waits_in_a_collective_names_the_one_that_has_failed(
    act, words, inputs, tmp_path, device
):
    settings = run_settings(device) | {"cuda_graphs": False}
    config = write_config(inputs, tmp_path / "out", expert_parallel_size=2, stall_timeout=15, **settings)
    before = partial(during_step, [1], 2, partial(in_a_layer, act))
    first, _ = Cluster(2, config, before, shares_gpu=device.type == "cuda").wait(but=[1])
    assert first.status == 1 and "error: Rank 1 on" in first.output, first
    assert any(each in first.output for each in words), first
