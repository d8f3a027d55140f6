"""Layouts in bf16 and FP8 on the CPU, and ranks that share a GPU over gloo. test_on_nccl.py has the rest."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from support.bounds import LOW_PRECISION_RATIO
from support.chats import long_chats
from support.devices import TUNED
from support.families import round_weights, separate_routing
from support.parallel.clusters import log_of, write_config
from support.parallel.divided import Case, alone, as_a_rank, assert_same_training, gradient_error
from tigon.config.step_settings import Lora

LAYOUTS = {
    "pipeline": ({"pipeline": 2}, {}),
    "replicated": ({}, {}),
    "sharded": ({"shard": 2}, {"offload": "all"}),
    "experts": ({"expert": 2, "shard": 2}, {"recompute": "products"}),
    "experts, first GEMM recomputed": ({"expert": 2}, {"recompute": "mlp"}),
    "experts with lora": ({"expert": 2}, {"method": Lora(("all", "experts"))}),
    "context": ({"context": 2, "expert": 2}, {}),
    "tensor": ({"tensor": 2}, {}),
    "hybrid experts": ({"expert": 2, "shard": 2}, {}),
    "hybrid context": ({"context": 2}, {"recompute": "layer"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_exact_in_fp32_and_as_accurate_as_one_process_in_bf16(name, pool, tmp_path):
    layout, settings = LAYOUTS[name]
    ranks = pool(2)
    family = "qwen3_5_moe" if name.startswith("hybrid") else "qwen3_vl_moe"
    chats = long_chats(family)
    steps = [[chats[:2], chats[2:]], [chats[1:2]]]
    case = Case(layout, family, settings=settings, model={"wide": True}, steps=steps, keeps_blocks=True)
    folder = case.save(tmp_path, lambda model: round_weights(separate_routing(model), torch.bfloat16))
    exact = alone(case, folder)
    assert_same_training(ranks.run(as_a_rank, case, folder), exact)

    case = replace(case, settings=settings | {"precision": "bf16"})
    parallel, single = ranks.run(as_a_rank, case, folder), alone(case, folder)
    assert gradient_error(parallel, exact) < LOW_PRECISION_RATIO * gradient_error([single], exact)
    assert parallel[0].metrics == [pytest.approx(step, rel=2e-2) for step in exact.metrics]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_in_fp8_a_layout_is_as_accurate_as_one_process(name, pool, tmp_path):
    layout, settings = LAYOUTS[name]
    ranks = pool(2)
    family = "qwen3_5_moe" if name.startswith("hybrid") else "qwen3_vl_moe"
    chats = long_chats(family)
    steps = [[chats[:2], chats[2:]], [chats[1:2]]]
    case = Case(layout, family, settings, {"wide": True}, steps)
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
