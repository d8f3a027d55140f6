"""The history's averaging, the throughput meter and the progress display."""

import io
import json
import math
import re

import torch
from rich.console import Console

from tigon.metrics import progress
from tigon.metrics.history import History, StepRecord
from tigon.metrics.progress import ProgressDisplay, ThroughputMeter


def record(number, loss=1.0, grad_norm=2.0):
    return StepRecord(number, number / 4, 0.1, tokens=100, flops=1e3, loss=loss, grad_norm=grad_norm)


def shown(records, *, terminal):
    console = Console(file=io.StringIO(), force_interactive=terminal, force_terminal=terminal, width=120)
    with ProgressDisplay(console, History(len(records), logging_steps=3), torch.device("cpu")) as display:
        for each in records:
            display.show(each)
    return console.file.getvalue()


def test_an_entry_averages_the_loss_since_the_last_and_leaves_out_skipped_steps():
    history = History(total_steps=5, logging_steps=2)
    numbers = [(1, 5), (2, 6), (3, 7), (math.nan, math.inf), (math.nan, math.nan)]
    for number, (loss, grad_norm) in enumerate(numbers, start=1):
        history.add(record(number, loss, grad_norm))
    state = json.loads(json.dumps(history.trainer_state(train_batch_size=1), allow_nan=False))
    assert state["log_history"] == [
        {"loss": 1.5, "grad_norm": 6, "learning_rate": 0.1, "epoch": 0.5, "step": 2},
        {"loss": 3, "grad_norm": 7, "learning_rate": 0.1, "epoch": 1, "step": 4, "skipped_steps": 1},
        {"loss": None, "grad_norm": None, "learning_rate": 0.1, "epoch": 1.25, "step": 5, "skipped_steps": 1},
    ]
    assert (state["global_step"], state["num_input_tokens_seen"]) == (5, 500)


def test_the_speed_forgets_a_slow_first_step():
    speed = ThroughputMeter(clock=iter([0, *range(50, 100)]).__next__)
    speed.add(record(1))
    assert speed.per_second(lambda step: step.tokens) == 2
    for number in range(2, 30):
        speed.add(record(number))
    assert speed.per_second(lambda step: step.tokens) == 100


def test_without_a_terminal_progress_is_plain_lines():
    output = shown([record(1), record(2, grad_norm=math.inf), record(3), record(4)], terminal=False)
    lines = re.findall(r"^step (\d)/4  loss 1.0000  [\d,]+ tokens/s  [\d.]+ GiB  [\d:]+ left$", output, re.M)
    assert lines == ["1", "3", "4"]
    assert "step 2 skipped: its gradient norm is inf" in output
    assert "\x1b" not in output


def test_on_a_terminal_the_bar_shows_mfu_if_the_peak_is_known(monkeypatch):
    monkeypatch.setattr(progress, "peak_flops", lambda device: 1e15)
    assert re.search(r"━.*2/2  loss 1.0000 .* 0% of peak", shown([record(1), record(2)], terminal=True))
