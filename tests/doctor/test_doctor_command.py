"""The whole command and its real jobs, healthy and with faults planted in the child processes."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tigon
from support.devices import TUNED
from tigon.cli import app
from tigon.doctor.children import Job, Outcome, run_each
from tigon.doctor.install import assess_library
from tigon.doctor.ranks import check_ranks
from tigon.errors import TigonError
from tigon.reference.catalogue import checks_for

ON_A_GPU = pytest.mark.parametrize("device", [TUNED], indirect=True)
NO_DRIVER = {"driver": Outcome(None)}


def run_doctor_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; import tigon.cli as c; c.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "doctor", "--json"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["version"], report["ok"]) == (1, True)
    return {finding["check"]: finding for finding in report["findings"]}


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_a_healthy_cpu_passes_on_two_ranks():
    found = run_doctor_without_importing_torch()
    healthy = ("versions", "torch", "library", "kernels", "speed", "all-reduce", "all-to-all", "gradients")
    assert {found[check]["status"] for check in healthy} == {"ok"}
    assert found["driver"]["status"] == "warning"
    assert found["kernels"]["figures"] == {"cpu": len(checks_for("cpu"))}
    assert "2 CPU processes" in found["all-to-all"]["detail"] and found["all-to-all"]["figures"]["gb_s"] > 0
    assert 0 < found["gradients"]["figures"]["error_summed"] < 2e-5


@ON_A_GPU
@pytest.mark.timed
def test_a_healthy_gpu_passes_within_a_minute(device, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    start = time.monotonic()
    found = run_doctor_without_importing_torch()
    paths = ["portable", "hopper"] if torch.cuda.get_device_capability(device)[0] == 9 else ["portable"]
    assert found["kernels"]["figures"] == {path: len(checks_for(path)) for path in paths}
    assert {found[check]["status"] for check in ("driver", "all-reduce", "all-to-all", "gradients")} == {"ok"}
    assert time.monotonic() - start < 60


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_wrong_raising_and_crashing_kernels_and_a_wrong_rank_are_each_named(plant):
    plant("""
        if request["job"] in ("device", "rank"):
            from tigon.ops.library import kernels
            right = kernels.norm_backward
            if request["job"] == "device":
                layout = kernels.dispatch_layout
                kernels.dispatch_layout = lambda *arguments: [part + 1 for part in layout(*arguments)]
                kernels.rotate = lambda *_: 1 / 0
                kernels.sort_by_expert = lambda chosen, *rest, right=kernels.sort_by_expert: (
                    os.abort() if len(chosen) == 2100 else right(chosen, *rest)
                )
            elif request["arguments"]["rank"] == 1:
                kernels.norm_backward = lambda *arguments: right(*arguments) * 1.001
    """)
    result = CliRunner().invoke(app, ["doctor"])
    text = " ".join(result.output.split())
    assert result.exit_code == 1
    assert f"failed kernels 4 of {len(checks_for('cpu'))} checks fail" in text
    assert "cpu: rotate in fp32: ZeroDivisionError" in text
    assert "cpu: sort_by_expert: the process died of SIGABRT" in text
    assert "failed gradients on rank 1, they are 0.001 from stock" in text
    assert text.count("Fix: Do not train") == 1 and text.endswith("2 failed")


@ON_A_GPU
def test_the_checks_go_on_after_a_fault_that_corrupts_the_cuda_context(device, plant):
    plant("""
        import torch
        from tigon.reference import catalogue
        def fault(device):
            torch._assert_async(torch.zeros((), device=device))
            return []
        catalogue.checks_for = lambda path, layout=catalogue.check_dispatch_layout: (
            {"fault": fault, "layout": layout} if path == "portable" else {}
        )
    """)
    (outcomes,) = run_each([Job("device", {"gpu": device.index, "has_kernels": True})], 60)
    assert "assert" in outcomes["portable: fault"].error, outcomes
    assert outcomes["portable: layout"] == Outcome([]), outcomes


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(("contents", "error"), [(None, "libtigon.so is missing"), (b"x", "file too short")])
def test_a_missing_or_damaged_library_is_named(plant, tmp_path, contents, error):
    copy = tmp_path / "tigon"
    shutil.copytree(Path(tigon.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    if contents:
        (copy / "libtigon.so").write_bytes(contents)
    plant(f"import tigon; tigon.__path__[:] = [{str(copy)!r}]")
    finding = assess_library(*run_each([Job("library", {})], 60), NO_DRIVER)
    assert finding.status == "failed" and error in finding.detail and "Install Tigon again" in finding.fix


@pytest.mark.usefixtures("no_gpu")
def test_a_torch_that_crashes_on_import_is_named(plant, tmp_path):
    (tmp_path / "torch.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGILL)")
    plant(f"sys.path.insert(0, {str(tmp_path)!r})")
    result = CliRunner().invoke(app, ["doctor", "--json"])
    report = json.loads(result.output)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert (result.exit_code, report["ok"]) == (1, False)
    assert "died of SIGILL" in found["torch"]["detail"] and "force-reinstall torch" in found["torch"]["fix"]
    assert found["library"]["status"] == found["kernels"]["status"] == "skipped"


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.timed
def test_a_rank_that_corrupts_values_and_then_hangs_is_named(plant):
    plant("""
        import torch.distributed as dist
        from tigon.doctor.jobs import rank
        if request["arguments"]["rank"] == 1:
            right = dist.all_reduce
            dist.all_reduce = lambda values: (right(values), values[-1:].add_(1))
            rank._Rank.all_to_all = lambda _: time.sleep(600)
    """)
    summed, exchanged, gradients = check_ranks({None: {"device": Outcome(None)}}, 4)
    assert (summed.status, summed.detail) == ("failed", "rank 1 received wrong values")
    assert (exchanged.check, exchanged.detail) == ("all-to-all", "rank 1: no answer in 4 s")
    assert "without rank 1" in exchanged.fix and gradients.status == "skipped"


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_a_timeout_must_be_positive(seconds):
    with pytest.raises(TigonError, match="must be a positive number"):
        CliRunner().invoke(app, ["doctor", f"--timeout={seconds}"], catch_exceptions=False)
