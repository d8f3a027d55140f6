"""Sends log entries to trainer_log.jsonl and to tracking services. None of them can end a run."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tigon.config.schema import TrainConfig
from tigon.errors import TigonError
from tigon.metrics.history import History, LogEntry
from tigon.metrics.trainer_arguments import TrainerArguments, run_name
from tigon.runtime.publishing import Publisher

LOG_FILE = "trainer_log.jsonl"

_LOGIN_SECONDS = 30  # On a terminal, wandb would wait for a key for ever.


class _Reporter(Protocol):
    def report(self, index: int) -> None:
        """Sends the history's entry at `index`."""

    def close(self) -> None: ...


class Reporters:
    """Sends the history to the log file and to each service in `report_to`.

    A failing reporter is mentioned once, and training continues.
    """

    def __init__(
        self,
        config: TrainConfig,
        history: History,
        output_files: Publisher,
        run_id: str,
        say: Callable[[str], None],
        enabled: bool = True,
    ) -> None:
        self._history, self._say = history, say
        self._sent = len(history.entries)
        self._failing: set[str] = set()
        self._open: dict[str, _Reporter] = {}
        openers: dict[str, Callable[[], _Reporter]] = {
            LOG_FILE: partial(_LogFile, history, output_files),
            "tensorboard": partial(
                _TensorBoard, history, config.logging_dir or config.output_dir / "runs" / run_id
            ),
            "wandb": partial(_WeightsAndBiases, history, config, run_id),
            "swanlab": partial(_SwanLab, history, config),
        }
        for name in dict.fromkeys((LOG_FILE, *(config.report_to or ()))) if enabled else ():
            if name != "none":
                with self._tolerating_failure(name), _without_command_line():
                    self._open[name] = (
                        openers[name]() if name in openers else _Integration(name, history, config)
                    )

    def report(self) -> None:
        """Sends the entries that have not been sent yet."""
        for index in range(self._sent, len(self._history.entries)):
            for name, reporter in self._open.items():
                with self._tolerating_failure(name):
                    reporter.report(index)
        self._sent = len(self._history.entries)

    def close(self) -> None:
        for name, reporter in self._open.items():
            with self._tolerating_failure(name):
                reporter.close()

    @contextmanager
    def _tolerating_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each service's client has errors of its own.
            if name not in self._failing:
                cause = " ".join(str(error).split()).rstrip(".")
                self._say(
                    f"Training continues, but is not reported to {name}: {cause}. {_advice(name, error)}"
                )
            self._failing.add(name)
        else:
            self._failing.discard(name)


@contextmanager
def _without_command_line() -> Iterator[None]:
    """Services upload the command line as they start, and its overrides may hold secrets."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def _advice(name: str, error: Exception) -> str:
    if isinstance(error, ImportError):
        package = f"'tigon[{name}]'" if name in ("tensorboard", "wandb") else name
        return f"Install it with `pip install {package}`."
    # Tigon's own messages already have a remedy, and so do those of transformers' callbacks.
    if isinstance(error, TigonError) or name not in (LOG_FILE, "tensorboard", "wandb"):
        return ""
    if name == "wandb":
        return "Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
    return "Check that its folder can be written to and has free space."


class _LogFile:
    """Writes LLaMA-Factory's trainer_log.jsonl.

    The file is rewritten after a resume or a failed write, so it has no gaps or repeats.
    """

    def __init__(self, history: History, files: Publisher) -> None:
        self._history, self._files = history, files
        self._lines = 0  # The file is known to hold this many lines.

    def report(self, index: int) -> None:
        first, self._lines = self._lines, 0
        lines = "".join(self._line(each) for each in range(first, index + 1)).encode()
        if first:
            self._files.append(LOG_FILE, lines)
        else:
            self._files.require_free([LOG_FILE], "output_dir")
            self._files.write(LOG_FILE, lines, is_log=True)
        self._lines = index + 1

    def close(self) -> None:
        if self._lines < len(self._history.entries):
            self.report(len(self._history.entries) - 1)

    def _line(self, index: int) -> str:
        entry, (seconds, tokens) = self._history.entries[index], self._history.timestamps[index]
        step, total = entry["step"], self._history.total_steps
        line = {
            **self._history.disclaimer,
            "current_steps": step,
            "total_steps": total,
            "loss": entry.get("loss"),
            "eval_loss": entry.get("eval_loss"),
            "accuracy": entry.get("rewards/accuracies"),
            "reward": entry.get("reward"),
            "eval_reward": entry.get("eval_reward"),
            "lr": entry.get("learning_rate"),
            "epoch": entry["epoch"],
            "percentage": round(100 * step / total, 2),
            "elapsed_time": str(timedelta(seconds=int(seconds))),
            "remaining_time": str(timedelta(seconds=int(seconds / step * (total - step)))) if step else None,
            "throughput": round(tokens / seconds, 2),
            "total_tokens": tokens,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None}) + "\n"


class _TensorBoard:
    def __init__(self, history: History, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._history = history
        # purge_step hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=history.step + 1, flush_secs=30)

    def report(self, index: int) -> None:
        entry = self._history.entries[index]
        for tag, value in _with_trainer_tags(entry).items():
            self._writer.add_scalar(tag, value, entry["step"])

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, history: History, config: TrainConfig, run_id: str) -> None:
        import wandb

        self._history = history
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tigon"),
            name=config.run_name or os.environ.get("WANDB_NAME") or config.output_dir.resolve().name,
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume="allow",
            config=config.public_settings(),
            allow_val_change=True,
            settings=wandb.Settings(login_timeout=_LOGIN_SECONDS),
        )
        if self._run.disabled:
            raise RuntimeError("wandb is disabled, or nobody is logged in")
        # wandb's own step counter cannot go back, as a resumed run's step may.
        self._run.define_metric("train/global_step")
        self._run.define_metric("*", step_metric="train/global_step")

    def report(self, index: int) -> None:
        entry = self._history.entries[index]
        self._run.log(_with_trainer_tags(entry) | {"train/global_step": entry["step"]})

    def close(self) -> None:
        self._run.finish()


class _Integration:
    """Any other service, through transformers' own callback for it. It gets the log, and no checkpoints."""

    def __init__(self, name: str, history: History, config: TrainConfig) -> None:
        from transformers.integrations.integration_utils import get_reporting_integration_callbacks

        self._history, self._batch_size = history, config.per_device_train_batch_size
        self._arguments = TrainerArguments(config)
        (callback_class,) = get_reporting_integration_callbacks([name])
        self._callback = callback_class()
        self._call("on_init_end")
        self._call("on_train_begin")

    def report(self, index: int) -> None:
        logs = {name: value for name, value in self._history.entries[index].items() if value is not None}
        self._call("on_log", logs=logs, step=logs.pop("step"))

    def close(self) -> None:
        self._call("on_train_end")

    def _call(self, event: str, step: int | None = None, **keywords: object) -> None:
        from transformers import TrainerControl, TrainerState

        state: dict[str, Any] = self._history.trainer_state(self._batch_size)
        state |= {} if step is None else {"global_step": step}
        getattr(self._callback, event)(
            self._arguments, TrainerState(**state), TrainerControl(), model=None, **keywords
        )


class _SwanLab(_Integration):
    """Starts and finishes the run itself, since transformers' callback cannot start one in SwanLab 0.10."""

    def __init__(self, history: History, config: TrainConfig) -> None:
        os.environ.setdefault("SWANLAB_PROBE_RUNTIME", "false")  # It reads the command line from /proc.
        import swanlab

        users_run = None
        with suppress(RuntimeError):  # Some releases raise if there is no run, and others return None.
            users_run = swanlab.get_run()
        self._own_run = None
        if users_run is None:
            project = os.environ.get("SWANLAB_PROJECT", "tigon")
            self._own_run = swanlab.init(project=project, experiment_name=run_name(config))
        super().__init__("swanlab", history, config)

    def close(self) -> None:
        super().close()
        if self._own_run:
            self._own_run.finish()


def _with_trainer_tags(entry: LogEntry) -> dict[str, float]:
    """Names the metrics as transformers' Trainer does, so that runs of both share their charts."""
    return {
        f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in entry.items()
        if name != "step" and value is not None
    }
