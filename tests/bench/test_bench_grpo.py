from dataclasses import replace
from functools import partial

import pytest
import torch

from support.families import make_config
from tigon.bench.grpo import measure
from tigon.bench.grpo_peer import measure_trl
from tigon.bench.grpo_workloads import GRPO_WORKLOADS
from tigon.bench.workloads import Turn

CPU = torch.device("cpu")


def small(name):
    architecture = make_config("qwen3_vl" if name == "dense" else "qwen3_vl_moe").to_dict()
    workload = GRPO_WORKLOADS[name]
    return replace(workload, architecture=architecture, prompts=2, new_tokens=10, prompt=Turn((2, 3), 7, 0))


def test_the_workloads_have_their_published_sizes():
    sizes = {
        name: (w.prompts, w.generations, w.prompt.tokens, w.new_tokens) for name, w in GRPO_WORKLOADS.items()
    }
    assert sizes == {
        "dense": (16, 5, 320, 512),
        "moe-lora": (16, 5, 320, 512),
        "moe-lora-spread": (16, 5, 320, 512),
        "moe-rank": (12, 5, 1024, 2048),
    }


@pytest.mark.parametrize("name", GRPO_WORKLOADS)
def test_a_step_decodes_every_token_and_trains_on_it(name):
    figures = measure(small(name), CPU)
    assert (figures["rows"], figures["steps"]) == (10, 10)
    assert 0 < figures["rollout_seconds"] < figures["step_seconds"]
    assert name == "moe-rank" or (figures["rollout_gap"] < 0.05 and figures["floor_seconds"] > 0)


@pytest.mark.parametrize(("name", "multiple"), [("dense", None), ("dense", 8), ("moe-lora", 8)])
def test_trl_runs_the_same_shapes_however_it_pads(name, multiple, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.setattr(trl, "GRPOConfig", partial(trl.GRPOConfig, pad_to_multiple_of=multiple))
    figures = measure_trl(small(name), CPU)
    assert figures["prompt_and_new_tokens"] == [15, 10] and figures["is_comparable"]
    assert 0 < figures["rollout_seconds"] < figures["step_seconds"]
