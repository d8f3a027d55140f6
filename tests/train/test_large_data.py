"""A run's start costs little more for a million rows than for a tenth of them."""

import json
import sys
import time
from typing import NamedTuple

import psutil
import pytest
import yaml

from support.data.jobs import chat_row
from tigon.demo.model import save_untrained_model

pytestmark = pytest.mark.timed

_ROW = json.dumps(chat_row("What comes after %d? " + "Think it over. " * 8, "It is %d. " + "I am sure. " * 8))
_INDEX_BYTES_PER_ROW = 40  # A row's text is eight times as long.


class Cost(NamedTuple):
    cpu_seconds: float  # Unlike wall time, this does not depend on what else the machine runs.
    peak_bytes: float


def measured(command, log):
    """Runs a command and samples its private memory.

    The system's own peak counts shared libraries' pages, which vary by tens of megabytes.
    """
    with log.open("w") as output, psutil.Popen(command, stdout=output) as run:
        peak = 0
        while run.status() != psutil.STATUS_ZOMBIE:
            memory = run.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.002)
        seconds = sum(run.cpu_times()[:4])
    assert run.returncode == 0
    return Cost(seconds, peak)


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
    cost = measured([sys.executable, "-m", "tigon", "train", folder / "run.yaml"], folder / "log")
    dataset.unlink()
    assert f"{rows // 8:,} an epoch" in (folder / "log").read_text()
    assert json.loads((output / "trainer_state.json").read_text())["global_step"] == 1
    return cost


def test_a_million_rows_start_within_a_minute_in_nearly_the_same_memory(tmp_path):
    save_untrained_model(tmp_path / "model", ["What comes after? Think it over. It is. I am sure."], seed=0)
    few, many = (train_one_step(tmp_path, rows) for rows in (100_000, 1_000_000))
    print(f"100,000 rows: {few}\n1,000,000 rows: {many}")
    assert many.cpu_seconds < 60
    assert many.peak_bytes - few.peak_bytes < 900_000 * _INDEX_BYTES_PER_ROW
