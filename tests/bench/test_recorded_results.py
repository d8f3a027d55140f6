"""The results in bench/results, and the scripts that add to them and draw the docs' tables from them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tigon.bench.report import json_line
from tigon.bench.results import Measurement, WorkloadResult

REPOSITORY = Path(__file__).parents[2]


def script(root, name, *arguments):
    command = [sys.executable, root / "bench" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_pages_are_up_to_date():
    result = script(REPOSITORY, "render.py", "--check")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("bench/results/*.json")), ids=lambda path: path.name)
def test_every_run_says_how_it_was_measured(path):
    for run in json.loads(path.read_text()):
        assert run.keys() == {"hardware", "versions", "commit", "command", "method", "results"}
        assert all(run[key] for key in ("hardware", "commit", "method", "results"))


def test_a_new_run_replaces_its_figures_and_a_failed_one_does_not(tmp_path):
    shutil.copytree(REPOSITORY / "bench", tmp_path / "bench")
    page, lines = tmp_path / "page.md", tmp_path / "run.jsonl"
    tables = ("training.headline", "training.overview", "workloads.dpo")
    page.write_text("".join(f"<!-- table: {name} -->\n<!-- /table -->\n" for name in tables))
    script(tmp_path, "render.py", page)
    before = page.read_text()
    case = ("tigon", "NVIDIA H100 80GB HBM3", False, "pure_bf16")
    results = [
        WorkloadResult("llama-1b", *case, tokens_per_second=123_456.0, kernel_path="hopper"),
        WorkloadResult("moe-full", *case, error="its process died"),
        Measurement("dpo-page", *case[:2], "hopper", {"tokens_per_second": 4321.0, "peak_memory_gib": 3.0}),
    ]
    lines.write_text("\n".join(map(json_line, results)))

    recorded = script(tmp_path, "record.py", lines, "--commit=abc", "--command=x", "--versions", "torch=2")
    assert recorded.returncode == 0, recorded.stderr
    assert "Out of date" in script(tmp_path, "render.py", "--check", page).stderr
    assert page.read_text() == before
    script(tmp_path, "render.py", page)
    changed = set(page.read_text().splitlines()) - set(before.splitlines())
    assert sum("123,500" in row for row in changed) == 2 and sum("4,320" in row for row in changed) == 1
    assert len(changed) == 3
