"""A run's start costs little more for a million rows than for a tenth of them."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import yaml

from support.jobs import chat_row
from tigon.demo.model import save_untrained_model

# A child's peak memory starts at its parent's, so the run's parent is this small program and not pytest.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""
# Left to itself, glibc keeps tens of megabytes of freed memory, by how threads happen to interleave.
_STEADY_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
_ROW = json.dumps(chat_row("What comes after %d? " + "Think it over. " * 8, "It is %d. " + "I am sure. " * 8))
_INDEX_BYTES_PER_ROW = 40  # A row's text is eight times as long.


class Cost(NamedTuple):
    cpu_seconds: float  # Unlike the clock's, they do not depend on what else the machine runs.
    peak_bytes: float


def train_one_step(folder, rows):
    dataset, output = folder / "rows.jsonl", folder / f"out-{rows}"
    with dataset.open("w") as file:
        file.writelines(f"{_ROW % (number, number + 1)}\n" for number in range(rows))
    settings = {
        "model_name_or_path": str(folder / "model"),
        "dataset": str(dataset),
        "output_dir": str(output),
    }
    settings |= {"finetuning_type": "full", "max_steps": 1, "logging_steps": 1, "use_cpu": True}
    (folder / "run.yaml").write_text(yaml.safe_dump(settings))
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "tigon", "train", folder / "run.yaml"]
    environment = os.environ | _STEADY_ALLOCATOR
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment).stdout
    dataset.unlink()
    assert f"{rows // 8:,} an epoch" in said
    assert json.loads((output / "trainer_state.json").read_text())["global_step"] == 1
    return Cost(*map(float, said.splitlines()[-1].split()))


def test_a_million_rows_start_within_a_minute_in_nearly_the_same_memory(tmp_path):
    save_untrained_model(tmp_path / "model", ["What comes after? Think it over. It is. I am sure."], seed=0)
    few, many = (train_one_step(tmp_path, rows) for rows in (100_000, 1_000_000))
    print(f"100,000 rows: {few}\n1,000,000 rows: {many}")
    assert many.cpu_seconds < 60
    assert many.peak_bytes - few.peak_bytes < 900_000 * _INDEX_BYTES_PER_ROW
