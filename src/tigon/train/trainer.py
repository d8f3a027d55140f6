"""`tigon.Trainer`: training, evaluation and generation from Python. `tigon train` runs this same object."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from tigon.config.load import config_from, read_config, read_settings
from tigon.config.schema import TrainConfig
from tigon.data.readers.sources import PYTHON_PREFIX, Source, python_source, sources_of
from tigon.errors import TigonError
from tigon.generate.metrics import Metric
from tigon.generate.prediction import as_lines
from tigon.objectives.custom import CustomLoss
from tigon.objectives.registry import objective_of
from tigon.runtime import heartbeat
from tigon.runtime.allocator import prefer_expandable_segments
from tigon.runtime.files import expand_home
from tigon.runtime.host_group import HostGroup
from tigon.runtime.terminal import plain_console
from tigon.runtime.timing import release_memory
from tigon.train import run
from tigon.train.callbacks import checked_callbacks
from tigon.train.out_of_memory import explaining_out_of_memory
from tigon.train.preflight import preflight
from tigon.train.ranks import with_all_ranks
from tigon.train.replies import replies_to, with_generation_settings
from tigon.train.setup import Job, UserCode, prepare

Row = Mapping[str, Any]
Rows = Iterable[Row]
_ReadConfig = tuple[TrainConfig, dict[str, str]]  # The commands pass what `read_config` has returned.

_TRAIN, _EVAL, _NO_DATASET = "train_dataset", "eval_dataset", f"{PYTHON_PREFIX}none"


class Trainer:
    """Trains, evaluates and runs the model that a config describes. docs/python.md is the guide.

    Under torchrun, every rank makes the same Trainer and the same calls, and gets the same results.

    Args:
        config: The path of a YAML config, the name of a recipe, or a dict of config keys.
        train_dataset: Rows to train on in place of the config's `dataset`: a list, an iterable or a
            `datasets` object. They have the formats of rows in files, and an image may be a PIL image.
        eval_dataset: Rows to evaluate on, or a dict of several such datasets by name.
        loss: A function from the labels' log-probabilities to a loss for each label, or under DPO for each
            pair. It also gets `labels`, `lengths` and `reference_log_probs`, if it names them.
        metrics: What to score generated replies by: names of built-in metrics, and functions from the list
            of predictions to a number or a dict of numbers.
        callbacks: Instances of `transformers.TrainerCallback`.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | _ReadConfig,
        *,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        loss: Callable[..., Tensor] | None = None,
        metrics: Sequence[str | Metric] | None = None,
        callbacks: Sequence[object] | None = None,
    ) -> None:
        prefer_expandable_segments()
        metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ()
        training = {} if train_dataset is None else {_TRAIN: train_dataset}
        held_out = eval_dataset if isinstance(eval_dataset, Mapping) else {_EVAL: eval_dataset}
        held_out = {name: rows for name, rows in held_out.items() if rows is not None}
        if not isinstance(config, tuple):
            config = _read(config, _implied_settings(training, held_out, metrics))
        self._config, self._no_effect = config
        if self._config.tokenized_path and (training or held_out):
            raise TigonError(
                "tokenized_path caches the rows of files, and these come from Python. Remove it."
            )
        self._python_sources = [
            python_source(name, rows, self._config, is_held_out=datasets is held_out)
            for datasets in (training, held_out)
            for name, rows in datasets.items()
        ]
        objective = objective_of(self._config)
        self._user_code = UserCode(
            objective if loss is None else objective.with_loss(CustomLoss(loss), self._config),
            [metric for metric in metrics if callable(metric)],
            checked_callbacks(callbacks or ()),
        )
        self._job: Job | None = None

    def train(self) -> dict[str, float]:
        """Runs or resumes the training, saves the model, and returns what all_results.json holds.

        A signal such as Ctrl-C saves a checkpoint, and then raises SystemExit.
        """
        config = self._config
        if config.dataset == (_NO_DATASET,):
            raise TigonError(
                "There is nothing to train on. Pass train_dataset, or set dataset in the config."
            )
        with self._call("train") as (host_group, device):
            host_group.run_on_rank0(partial(preflight, config, self._python_sources))
            sources, console = self._sources(host_group), plain_console(quiet=not host_group.is_rank0)
            self.close()  # A model that was loaded only to be evaluated cannot train.
            _release_garbage(device)
            return run.train(
                config, sources, self._no_effect, console, device, host_group, self._user_code, self._keep
            )

    def evaluate(self, predictions: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """Returns the metrics of the model as it is now: as trained, or before `train` as it starts.

        If the evaluation generates, its `predictions` are written to that new JSON Lines file.
        """
        path = expand_home(Path(predictions)) if predictions else None
        with self._call("evaluate") as (host_group, device):
            if path:
                host_group.run_on_rank0(partial(self._check_predictions, path))
            if not (self._config.eval_dataset or self._config.val_size or self._config.reads_cache):
                raise TigonError("There is nothing to evaluate on. Give eval_dataset, or set val_size.")
            if not (evaluation := self._loaded(host_group, device).evaluation):
                raise TigonError(f"The cache in {self._config.tokenized_path} has no evaluation data.")
            result = evaluation.run()
            if path:
                host_group.run_on_rank0(partial(_write_new, path, as_lines(result.predictions)))
            return result.metrics

    @overload
    def generate(self, prompts: str | Row, **settings: object) -> str: ...
    @overload
    def generate(self, prompts: list[Any], **settings: object) -> list[str]: ...

    def generate(self, prompts: str | Row | list[Any], **settings: object) -> str | list[str]:
        """Returns the model's reply to a question or a row, or a list of its replies to several.

        `settings` are the config's keys for generation, such as `max_new_tokens` and `temperature`.
        """
        is_single = isinstance(prompts, str | Mapping)
        with self._call("generate") as (host_group, device):
            config = with_generation_settings(self._config, settings)
            rows = python_source("prompts", [prompts] if is_single else prompts, config, is_held_out=True)
            replies = replies_to(rows, config, self._loaded(host_group, device))
        return replies[0] if is_single else replies

    def close(self) -> None:
        """Frees the model and stops the rewards' processes. A later call loads the starting model anew."""
        if self._job:
            device, rewards, self._job = self._job.device, self._job.rewards, None
            if rewards:
                rewards.close()
            _release_garbage(device)

    @contextmanager
    def _call(self, name: str) -> Iterator[tuple[HostGroup, torch.device]]:
        with (
            with_all_ranks(name, self._config, self) as (host_group, device),
            explaining_out_of_memory(self._config, device, host_group),
        ):
            yield host_group, device

    def _keep(self, job: Job) -> None:
        self._job = job

    def _loaded(self, host_group: HostGroup, device: torch.device) -> Job:
        """Returns the job that `train` has made, or else loads the starting model without training it."""
        if self._job is None:
            config, console = self._config, plain_console(stderr=True, quiet=not host_group.is_rank0)
            held_out = [source for source in self._python_sources if source.is_held_out]
            sources = held_out if config.eval_dataset else self._sources(host_group)
            _release_garbage(device)
            with heartbeat.beating_on_io():
                self._job = prepare(
                    config, sources, {}, device, console, host_group, None, self._user_code, trains=False
                )
        return self._job

    def _sources(self, host_group: HostGroup) -> list[Source]:
        if any(not source.is_held_out for source in self._python_sources):
            return self._python_sources
        found: list[Source] = []
        host_group.run_on_all(lambda: found.extend(sources_of(self._config)))
        return [*found, *self._python_sources]

    def _check_predictions(self, path: Path) -> None:
        if not self._config.generates:
            raise TigonError("There are no predictions to write. Set eval_metrics, or predict_with_generate.")
        if path.exists():
            raise TigonError(f"{path} exists. Remove it, or choose another file for the predictions.")


def _implied_settings(
    training: Iterable[str], held_out: Iterable[str], metrics: Sequence[str | Metric]
) -> dict[str, object]:
    """Returns the config keys that the Trainer's other arguments stand for."""
    settings: dict[str, object] = {
        "dataset": [f"{PYTHON_PREFIX}{name}" for name in training],
        "eval_dataset": [f"{PYTHON_PREFIX}{name}" for name in held_out],
        "eval_metrics": [metric for metric in metrics if not callable(metric)],
        "predict_with_generate": bool(metrics),
    }
    return {key: value for key, value in settings.items() if value}


def _read(config: str | os.PathLike[str] | Mapping[str, Any], given: dict[str, object]) -> _ReadConfig:
    if isinstance(config, Mapping):
        settings = {key: _with_paths_as_text(value) for key, value in config.items()} | given
        return config_from(settings | _missing_dataset(settings), "The config")
    if (path := expand_home(Path(config))).is_file():
        given = given | _missing_dataset(read_settings(path) | given)
    return read_config(path, given=given)


def _with_paths_as_text(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_with_paths_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _missing_dataset(settings: Mapping[str, object]) -> dict[str, object]:
    """A config must name training data, although a Trainer without any can evaluate and generate."""
    only_evaluates = settings.get("eval_dataset") and settings.keys().isdisjoint(
        ("dataset", "tokenized_path")
    )
    return {"dataset": _NO_DATASET} if only_evaluates else {}


def _release_garbage(device: torch.device) -> None:
    """The memory plan starts from the GPU's free memory, some of which a discarded Trainer may still hold."""
    if device.type == "cuda":
        release_memory(device)


def _write_new(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
