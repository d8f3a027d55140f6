"""Layouts on each kernel path: under NCCL with one rank, and with two that share a device over gloo."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from support.bounds import LOW_PRECISION_RATIO
from support.chats import long_chats
from support.devices import ONE_GPU_PATH, TUNED
from support.families import round_weights, separate_routing
from support.parallel.clusters import log_of, write_config
from support.parallel.divided import Case, alone, as_a_rank, assert_same_training, gradient_error
from tigon.config.step_settings import Lora

LAYOUTS = {
    "every collective": (1, {}, {}),
    "two stages": (1, {"virtual": 2}, {}),
    "replicated": (2, {}, {}),
    "sharded": (2, {"shard": 2}, {"offload": "all"}),
    "experts": (2, {"expert": 2, "shard": 2}, {"recompute": "products"}),
    "experts, first GEMM recomputed": (2, {"expert": 2}, {"recompute": "mlp"}),
    "experts with lora": (2, {"expert": 2}, {"method": Lora(("all", "experts"))}),
    "context": (2, {"context": 2, "expert": 2}, {}),
    "tensor": (2, {"tensor": 2}, {}),
    "hybrid experts": (2, {"expert": 2, "shard": 2}, {}),
    "hybrid context": (2, {"context": 2}, {"recompute": "layer"}),
}


@pytest.mark.slow
@ONE_GPU_PATH
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_exact_in_fp32_and_as_accurate_as_one_process_in_bf16(name, device, pool, tmp_path):
    size, layout, settings = LAYOUTS[name]
    if name == "two stages" and device.type == "cpu":
        pytest.skip("gloo cannot send to itself")
    ranks = pool(size, "nccl" if size == 1 and device.type == "cuda" else "gloo")
    family = "qwen3_5_moe" if name.startswith("hybrid") else "qwen3_vl_moe"
    chats = long_chats(family)
    steps = [[chats[:2], chats[2:]], [chats[1:2]]]
    case = Case(
        layout,
        family,
        settings=settings,
        model={"wide": True},
        steps=steps,
        keeps_model_gathered=size == 1,
        keeps_blocks=True,
        device=device,
    )
    # torch cannot evaluate neighbouring stages on one rank, which no real layout has.
    case = replace(case, evaluates=name != "two stages")
    folder = case.save(tmp_path, lambda model: round_weights(separate_routing(model), torch.bfloat16))
    exact = alone(case, folder)
    assert_same_training(ranks.run(as_a_rank, case, folder), exact)

    case = replace(case, settings=settings | {"precision": "bf16"})
    parallel, single = ranks.run(as_a_rank, case, folder), alone(case, folder)
    assert gradient_error(parallel, exact) < LOW_PRECISION_RATIO * gradient_error([single], exact)
    assert parallel[0].metrics == [pytest.approx(step, rel=2e-2) for step in exact.metrics]


@pytest.mark.slow
@ONE_GPU_PATH
@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "two stages"])
def test_in_fp8_a_layout_is_as_accurate_as_one_process(name, device, pool, tmp_path):
    size, layout, settings = LAYOUTS[name]
    ranks = pool(size, "nccl" if size == 1 and device.type == "cuda" else "gloo")
    family = "qwen3_5_moe" if name.startswith("hybrid") else "qwen3_vl_moe"
    chats = long_chats(family)
    steps = [[chats[:2], chats[2:]], [chats[1:2]]]
    case = Case(
        layout, family, settings, {"wide": True}, steps, keeps_model_gathered=size == 1, device=device
    )
    folder = case.save(tmp_path, lambda model: round_weights(separate_routing(model), torch.bfloat16))
    exact = alone(case, folder)
    case = replace(case, settings=settings | {"precision": "bf16", "fp8": True})
    parallel, single = ranks.run(as_a_rank, case, folder), alone(case, folder)
    assert 0.03 < gradient_error(parallel, exact) < LOW_PRECISION_RATIO * gradient_error([single], exact)
    # The second step shows whether every copy of a weight has followed the update.
    assert [step[0] for step in parallel[0].metrics] == pytest.approx(
        [step[0] for step in single.metrics], rel=5e-3
    )


@pytest.mark.parametrize("device", [TUNED], indirect=True)
def test_two_ranks_on_one_gpu_save_and_resume(inputs, tmp_path, device):
    def train(name, **settings):
        config = write_config(
            inputs, tmp_path / name, use_cpu=False, bf16=True, ddp_backend="gloo", **settings
        )
        variables = os.environ | {"NPROC_PER_NODE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([sys.executable, "-m", "tigon", "train", config], env=variables, check=True)
        return [entry["loss"] for entry in log_of(tmp_path / name)]

    parallel = train("parallel", expert_parallel_size=2, data_shard_size=2, save_steps=2)
    replicated = train("replicated", resume_from_checkpoint=tmp_path / "parallel/checkpoint-2")
    assert replicated == pytest.approx(parallel, rel=2e-3)
