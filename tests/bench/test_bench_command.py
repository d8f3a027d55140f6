"""`tigon bench` from its arguments to its output. The measurements themselves are tested elsewhere."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tigon.bench import driver, systems
from tigon.bench.dpo import DPO_WORKLOADS
from tigon.bench.grpo.workloads import GRPO_WORKLOADS
from tigon.bench.operators import catalogue, loss
from tigon.bench.options import Options
from tigon.bench.steps import suite
from tigon.bench.steps.measure import measure
from tigon.errors import TigonError


@pytest.fixture
def run(tigon_bench, monkeypatch, small_workloads):
    """Shrinks the problems, and measures in this process, since starting another takes seconds."""

    def compare_here(names, cases, device, profile, precompile):
        return (measure(systems.SYSTEMS[name], case, device, profile) for name in names for case in cases)

    monkeypatch.setattr(suite, "WORKLOADS", small_workloads)
    monkeypatch.setattr(suite, "compare", compare_here)
    monkeypatch.setitem(catalogue.PROBLEMS, "loss", lambda device: [loss.problem(16, 64, 128, device)])
    return tigon_bench


def test_json_has_a_line_for_each_system_and_case(run):
    result = run("llama-1b", "--json", "--both-shapes", "--system", "tigon", "--system", "transformers")
    lines = [json.loads(line) for line in result.stdout.splitlines()]

    assert result.exit_code == 0
    assert [(line["system"], line["fresh_shapes"]) for line in lines] == [
        (system, fresh) for system in ("tigon", "transformers") for fresh in (False, True)
    ]
    for line in lines:
        assert line.keys() >= {"workload", "system", "gpu", "tokens_per_second", "peak_memory_gib", "loss"}
        assert line["tokens_per_second"] > 0
        assert line["kernel_path"] == ("cpu" if line["system"] == "tigon" else None)


def test_tables_show_steps_kernels_and_operators(run):
    result = run("llama-1b", "loss", "--profile", "--master-weights")
    assert result.exit_code == 0
    for text in ("llama-1b, fp32 masters", "Tokens/s", "launches", "three bare GEMMs", "TFLOP/s"):
        assert text in result.stdout


def test_a_loss_that_differs_is_flagged_and_fails_the_command(run, monkeypatch):
    compare_here = suite.compare
    monkeypatch.setattr(
        suite, "compare", lambda *args: (replace(row, loss_agrees=False) for row in compare_here(*args))
    )
    result = run("llama-1b", "--system", "transformers")
    assert result.exit_code == 1
    assert "its loss differs" in result.stdout


def test_a_missing_peer_gets_a_row_that_says_so(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    result = run("llama-1b", "--system", "liger", "--json")
    assert result.exit_code == 0
    assert "pip install liger-kernel" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["moe"], "Unknown workload 'moe'. Choose from moe-full"),
        (["moe-full", "--system", "hf"], "Unknown system 'hf'. Choose from tigon"),
        (["moe-full", "--system", "trl"], "Unknown system 'trl'"),
        (["loss", "--fresh-shapes"], "only --peers and --json"),
        (["grpo-page", "--fp8"], "Drop --fp8"),
        (["dpo", "--ranks", "2"], "--ranks times Tigon's training steps"),
        (["moe-full", "--steps", "2"], "needs at least 5"),
        (["convergence"], "needs --text and --held-out"),
        (["seed=1", "--ranks", "2"], "Name a workload"),
    ],
)
def test_bad_requests_get_one_clear_message(tigon_bench, arguments, message):
    with pytest.raises(TigonError, match=message):
        tigon_bench(*arguments)


def test_without_a_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TigonError, match="measures a CUDA GPU"):
        next(driver.run_benchmarks(["moe-full"], Options()))


def test_the_driver_lists_what_exists():
    assert list(driver.TRAINING_STEPS.systems) == list(systems.SYSTEMS)
    assert list(driver.OPERATORS.workloads) == list(catalogue.PROBLEMS)
    assert list(driver.GRPO.workloads) == list(GRPO_WORKLOADS)
    assert list(driver.DPO.workloads) == list(DPO_WORKLOADS)


def test_the_everyday_workloads_run_and_documents_always_have_fresh_shapes(run, bench_lines):
    documents = ["doc-lora", "doc-lora-dropout", "doc-lora-2b", "doc-lora-hybrid", "doc-lora-moe"]
    lines = bench_lines(*documents, "video-lora", "--both-shapes")
    assert [(line["workload"], line["fresh_shapes"]) for line in lines] == [
        *((name, True) for name in documents),
        ("video-lora", False),
        ("video-lora", True),
    ]
    assert all(line["tokens_per_second"] > 0 for line in lines)


def test_operators_name_their_kernel_path(run, bench_lines):
    assert [line["kernel_path"] for line in bench_lines("loss")] == ["cpu", None, None]


def test_importing_the_command_does_not_import_torch():
    script = "import sys, tigon.cli.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    "keys",
    [[], ["pipeline_parallel_size=2", "tensor_parallel_size=2", "expert_parallel_size=2", "--expert-load=2"]],
)
def test_one_rank_of_a_job_is_timed_with_what_it_would_send(run, keys):
    result = run("moe-whole", "--ranks", "8", "--json", *keys)
    assert result.exit_code == 0, result.exception
    line = json.loads(result.stdout)
    assert line["compute_only"] and line["tokens_per_second"] > 0 and line["gigabytes_saved"] > 0
    assert line["gigabytes_sent"].keys() >= {"all-gather", "reduce-scatter"}
    assert keys or "all-to-all" in line["gigabytes_sent"]
    assert ("point-to-point" in line["gigabytes_sent"]) == bool(keys)
    assert keys or line["loss"] == pytest.approx(math.log(512), rel=0.02)


def test_one_rank_follows_a_users_config(run, shared):
    printed = run(
        "moe-whole", "--ranks", "8", "--config", str(shared / "data/users/moe-30b-zero3.yaml")
    ).stdout
    assert "in bf16: expert_parallel_size: 8" in printed and "compute only" in printed
