"""The real workloads, shrunk until a step takes milliseconds on a CPU."""

import json
from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from tigon.bench import device
from tigon.bench.workloads import WORKLOADS, Turn
from tigon.cli.bench import bench

_TEXT = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0],
}
_MARKERS = {
    "vision_start_token_id": 508,
    "vision_end_token_id": 509,
    "image_token_id": 510,
    "video_token_id": 511,
}
_MOE_BATCH = ((Turn((2, 2), prompt=6, answer=20),) * 2,)
_IMAGE_BATCH = ((Turn((2, 5), prompt=4, answer=12),), (Turn((4, 5), prompt=4, answer=30),))
_OTHER_BATCHES = {
    "llama-1b": ((Turn(None, prompt=0, answer=40),),) * 2,
    "video-lora": ((*[Turn((2, 2), prompt=2, answer=0)] * 3, Turn(None, prompt=4, answer=40)),),
}


def _small_batch(name):
    return _OTHER_BATCHES.get(name, _MOE_BATCH if "moe" in name and "doc" not in name else _IMAGE_BATCH)


def _shrink(architecture):
    if "vision_config" not in architecture:
        return architecture | _TEXT
    text = architecture["text_config"] | _TEXT
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [6, 5, 5]}
    if "num_experts" in text:
        text |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if "linear_num_key_heads" in text:
        text |= {"full_attention_interval": 2}
        text |= {"shared_expert_intermediate_size": 32} if "num_experts" in text else {}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    vision = architecture["vision_config"] | _VISION
    return architecture | _MARKERS | {"text_config": text, "vision_config": vision}


@pytest.fixture(scope="session")
def shrink():
    """Scales an architecture down."""
    return _shrink


@pytest.fixture
def tigon_bench(monkeypatch):
    """Runs the command with the CPU in the GPU's place, and returns typer's result."""
    monkeypatch.setattr(device, "require_gpu", lambda: torch.device("cpu"))
    app = typer.Typer()
    app.command()(bench)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def bench_lines(tigon_bench):
    """Runs the command with --json, and returns its lines, none of which may have an error."""

    def run(*arguments):
        result = tigon_bench(*arguments, "--json")
        lines = [json.loads(line) for line in result.stdout.splitlines()]
        assert (result.exit_code, [line["error"] for line in lines if line.get("error")]) == (0, []), (
            result.stderr
        )
        assert all(line["kernel_path"] == ("cpu" if line["system"] == "tigon" else None) for line in lines)
        return lines

    return run


@pytest.fixture(scope="session")
def small_workloads():
    return {
        name: replace(
            workload,
            architecture=_shrink(workload.architecture),
            micro_batch=_small_batch(name),
            micro_batches_per_step=2,
        )
        for name, workload in WORKLOADS.items()
    }


@pytest.fixture(params=list(WORKLOADS))
def small_workload(request, small_workloads):
    return small_workloads[request.param]
