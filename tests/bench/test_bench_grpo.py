"""The GRPO workloads, scaled down."""

from dataclasses import replace
from functools import partial

import pytest

from support.families import make_config
from tigon.bench.grpo.workloads import GRPO_WORKLOADS
from tigon.bench.workloads import Turn


@pytest.fixture
def small_grpo(monkeypatch):
    for name, workload in GRPO_WORKLOADS.items():
        architecture = make_config("qwen3_vl_moe" if "moe" in name else "qwen3_vl").to_dict()
        small = replace(
            workload, architecture=architecture, prompts=2, new_tokens=10, prompt=Turn((2, 3), 7, 0)
        )
        monkeypatch.setitem(GRPO_WORKLOADS, name, small)


def test_the_workloads_have_their_published_sizes():
    sizes = {
        name: (w.prompts, w.generations, w.prompt.tokens, w.new_tokens) for name, w in GRPO_WORKLOADS.items()
    }
    assert sizes == {
        "grpo-dense": (16, 5, 320, 512),
        "grpo-moe-lora": (16, 5, 320, 512),
        "grpo-moe-lora-spread": (16, 5, 320, 512),
        "grpo-moe-rank": (12, 5, 1024, 2048),
        "grpo-page": (16, 8, 32 * 40 + 2 + 126, 128),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", GRPO_WORKLOADS)
def test_a_step_decodes_every_token_and_trains_on_it(name, small_grpo, bench_lines):
    (line,) = bench_lines(name, *["--profile"] * (name == "grpo-page"))
    assert (line["slots"], line["steps"]) == (2 * GRPO_WORKLOADS[name].generations, 10)
    assert 0 < line["rollout_seconds"] < line["step_seconds"]
    assert name == "grpo-moe-rank" or (line["rollout_gap"] < 0.05 and line["floor_seconds"] > 0)
    assert bool(line["profile"]) == (name == "grpo-page")


@pytest.mark.parametrize(
    ("name", "multiple"), [("grpo-dense", None), ("grpo-dense", 8), ("grpo-moe-lora", 8), ("grpo-page", None)]
)
def test_trl_runs_the_same_shapes_however_it_pads(name, multiple, monkeypatch, small_grpo, bench_lines):
    trl = pytest.importorskip("trl")
    monkeypatch.setattr(trl, "GRPOConfig", partial(trl.GRPOConfig, pad_to_multiple_of=multiple))
    (line,) = bench_lines(name, "--system", "trl")
    assert line["prompt_and_new_tokens"] == [15, 10] and line["is_comparable"]
    assert 0 < line["rollout_seconds"] < line["step_seconds"]
