"""`tigon bench` from its arguments to its output. The measurements themselves are tested elsewhere."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from tigon.bench import compare, measure, systems
from tigon.bench.operators import catalogue, loss
from tigon.cli import bench as command
from tigon.errors import TigonError
from tigon.runtime import timing

CPU = torch.device("cpu")


def run(*arguments):
    app = typer.Typer()
    app.command()(command.bench)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture
def small_cpu_run(monkeypatch, small_workloads):
    """Shrinks the problems, and measures in this process, since starting another takes seconds."""

    def compare_here(names, cases, device, profile, precompile):
        return (measure.measure(systems.SYSTEMS[n], case, device, profile) for n in names for case in cases)

    monkeypatch.setattr(command, "WORKLOADS", small_workloads)
    monkeypatch.setattr(timing, "require_gpu", lambda: CPU)
    monkeypatch.setattr(compare, "compare", compare_here)
    monkeypatch.setitem(catalogue.PROBLEMS, "loss", lambda device: [loss.problem(16, 64, 128, device)])


def test_json_has_a_line_for_each_system_and_case(small_cpu_run):
    result = run("llama-1b", "--json", "--both-shapes", "--system", "tigon", "--system", "transformers")
    lines = [json.loads(line) for line in result.stdout.splitlines()]

    assert result.exit_code == 0
    assert [(line["system"], line["fresh_shapes"]) for line in lines] == [
        (system, fresh) for system in ("tigon", "transformers") for fresh in (False, True)
    ]
    for line in lines:
        assert line.keys() >= {"workload", "system", "gpu", "tokens_per_second", "peak_memory_gib", "loss"}
        assert line["tokens_per_second"] > 0


def test_tables_show_steps_kernels_and_operators(small_cpu_run):
    result = run("llama-1b", "loss", "--profile", "--master-weights")
    assert result.exit_code == 0
    for text in ("llama-1b, fp32 masters", "Tokens/s", "launches", "three bare products", "TFLOP/s"):
        assert text in result.stdout


def test_a_loss_that_differs_is_flagged_and_fails_the_command(small_cpu_run, monkeypatch):
    compare_here = compare.compare
    monkeypatch.setattr(
        compare, "compare", lambda *args: (replace(row, loss_agrees=False) for row in compare_here(*args))
    )
    result = run("llama-1b", "--system", "transformers")
    assert result.exit_code == 1
    assert "its loss differs" in result.stdout


def test_a_missing_peer_gets_a_row_that_says_so(small_cpu_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    result = run("llama-1b", "--system", "liger", "--json")
    assert result.exit_code == 0
    assert "pip install liger-kernel" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["moe"], "Unknown workload 'moe'. Choose from moe-full"),
        (["moe-full", "--system", "hf"], "Unknown system 'hf'. Choose from tigon"),
        (["loss", "--fresh-shapes"], "only --peers and --json"),
        (["moe-full"], "measures a CUDA GPU"),
    ],
)
def test_bad_requests_get_one_clear_message(monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TigonError, match=message):
        run(*arguments)


def test_the_command_lists_what_exists():
    assert list(command.SYSTEMS) == list(systems.SYSTEMS)
    assert list(command.OPERATORS) == list(catalogue.PROBLEMS)


def test_importing_the_command_does_not_import_torch():
    script = "import sys, tigon.cli.bench; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("keys", [[], ["pipeline_parallel_size=2", "tensor_parallel_size=2"]])
def test_one_rank_of_a_job_is_timed_with_what_it_would_send(small_cpu_run, keys):
    result = run("moe-whole", "--ranks", "8", "--json", *keys)
    assert result.exit_code == 0, result.exception
    line = json.loads(result.stdout)
    assert line["compute_only"] and line["tokens_per_second"] > 0 and line["gigabytes_saved"] > 0
    assert line["gigabytes_sent"].keys() >= {"all-to-all", "all-gather", "reduce-scatter"}
    assert ("point-to-point" in line["gigabytes_sent"]) == bool(keys)
    assert keys or line["loss"] == pytest.approx(math.log(512), rel=0.02)


def test_one_rank_follows_a_users_config(small_cpu_run, shared):
    said = run("moe-whole", "--ranks", "8", "--config", str(shared / "data/users/moe-30b-zero3.yaml")).stdout
    assert "in bf16: expert_parallel_size: 8" in said and "compute only" in said
