"""Answers `tigon plan`: a config's best settings on a hypothetical cluster, or else what would fit."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from transformers import PreTrainedConfig

from tigon.checkpoint.adapter_stack import finetuning_method
from tigon.checkpoint.hub import model_config_named
from tigon.checkpoint.reference_model import reference_of
from tigon.config.schema import TrainConfig
from tigon.data.form import DataForm
from tigon.errors import TigonError
from tigon.models.families import spec_of
from tigon.objectives.registry import objective_of
from tigon.optim.schedule import total_steps
from tigon.parallel.layout import KEYS, divisors
from tigon.plan.choice import Choice
from tigon.plan.cluster import GIB, Cluster, hypothetical_cluster
from tigon.plan.length_estimate import assume_lengths, estimate_lengths
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolved, Resolver, step_settings
from tigon.runtime.gpus import MEASURED, known_gpus

_MAX_GPUS = 4096
_MIN_CUTOFF = 256
_SEARCHED_KEYS = (*KEYS.values(), "micro_batch_size", "recompute", "offload")
_LARGER_GPUS = ("h100", "h200", "b200", "b300")


@dataclass(frozen=True)
class Answer:
    """All that `tigon plan` reports."""

    cluster: Cluster
    parameters: int
    trained_parameters: int
    data: str
    options: list[Resolved]  # The best first. If nothing fits, the one that lacks least.
    remedies: list[str]
    caveats: list[str]
    layouts: int  # How many were searched.
    search_seconds: float
    steps: int | None  # The run's length, unless that depends on data which was not read.


@dataclass(frozen=True)
class _Question:
    """A job to plan. Remedies are found by changing one of its parts and planning again."""

    config: TrainConfig
    meta_model: MetaModel
    cluster: Cluster
    lengths: Lengths

    def resolver(self) -> Resolver:
        return Resolver(self.config, self.meta_model, self.cluster.gpus, self.cluster.node, self.cluster)

    def best(self) -> Choice | None:
        """Returns the best setting, or None if none fits."""
        with suppress(TigonError):  # The config's own sizes may not suit other GPUs.
            if (choice := self.resolver().resolve(self.lengths).choice) and choice.fits:
                return choice
        return None

    def fits(self) -> bool:
        return self.best() is not None

    def changed(self, **settings: object) -> "_Question":
        config = self.config.model_copy(update=settings)
        return replace(self, config=config, meta_model=_meta_model(config, self.meta_model.model_config))


def answer(
    config: TrainConfig, cluster: Cluster, count: int, tokens: int | None = None, images: int | None = None
) -> Answer:
    """Finds the `count` best settings. `tokens` and `images` describe a sample in place of the data."""
    _check_precision(config, cluster)
    meta_model = _meta_model(config, model_config_named(config.model_name_or_path))
    data = estimate_lengths(config, meta_model.model_config, tokens, images)
    parameters = meta_model.parameters
    question = _Question(config, meta_model, cluster, data.lengths)

    started = time.perf_counter()
    resolver = question.resolver()
    options = resolver.options(data.lengths, count)
    seconds = time.perf_counter() - started
    fits = options[0].choice and options[0].choice.fits
    return Answer(
        cluster,
        parameters,
        meta_model.trained_parameters,
        data.source,
        options,
        [] if fits else list(_remedies(question, options[0].micro_batch_size)),
        [*filter(None, [data.caveat]), *_caveats(config, cluster)],
        len(resolver.layouts),
        seconds,
        _run_steps(config, data.epoch_items, options[0].batch.global_batch),
    )


def _run_steps(config: TrainConfig, epoch_items: int | None, global_batch: int) -> int | None:
    steps_per_epoch = math.ceil((epoch_items or 0) / global_batch)
    return total_steps(config, steps_per_epoch) or None


def _meta_model(config: TrainConfig, model_config: PreTrainedConfig) -> MetaModel:
    reference = reference_of(config) if objective_of(config).needs_reference else None
    separate = model_config_named(reference.model) if reference and reference.is_separate else None
    adds_tokens = bool(config.add_tokens or config.add_special_tokens)
    method = finetuning_method(
        config, spec_of(model_config), adds_tokens, reference.adapters if reference else None
    )
    return MetaModel(model_config, step_settings(config, method, on_gpu=True), separate)


def _check_precision(config: TrainConfig, cluster: Cluster) -> None:
    if not (gpu := cluster.gpu).has_format(config.gemm_format):
        raise TigonError(
            f"precision: {config.gemm_format}: {gpu.name} has nothing narrower than {gpu.narrowest}."
        )


def _caveats(config: TrainConfig, cluster: Cluster) -> Iterator[str]:
    if cluster.gpu.name != MEASURED:
        kernels = "" if cluster.gpu.kernel_path == "hopper" else f" on the {cluster.gpu.kernel_path} path"
        yield f"Tigon has never been timed on this GPU. Its speed is scaled from an H100's{kernels}."
    if cluster.gpus > 1:
        yield "No run on several GPUs has been measured. Communication follows from the links' peak rates."
    if objective_of(config).rolls_out:
        yield "Every completion is taken to reach max_new_tokens, and rewards to take no time."
    if config.gemm_format and cluster.gpu.kernel_path != "hopper":
        yield f"{config.gemm_format.upper()} GEMMs are assumed to gain as much as an H100's FP8 ones do."
    if marks := config.benchmark_marks:
        yield f"BENCHMARK ONLY: {' and '.join(marks)}."


def _remedies(question: _Question, micro_batch_size: int) -> Iterator[str]:
    """Yields changes that make the job fit. Each has been planned, and is enough alone."""
    config, cluster = question.config, question.cluster
    fixed = {key: "auto" for key in _SEARCHED_KEYS if getattr(config, key) != "auto"}
    for change in (*({key: "auto"} for key in fixed), *([fixed] if len(fixed) > 1 else [])):
        stages = {"pipeline_layers": ()} if "pipeline_parallel_size" in change else {}
        if question.changed(**change, **stages).fits():
            yield ", ".join(f"{key}: auto" for key in (*change, *(stages if config.pipeline_layers else ())))
            break
    # `auto` does not regroup a step whose loss depends on it, but the user may.
    for size in reversed(divisors(micro_batch_size)[:-1]):
        if replace(question, config=config.model_copy(update={"micro_batch_size": size})).fits():
            yield f"micro_batch_size: {size}"
            break
    if config.offload == "auto" and (offloading := question.changed(offload="optimizer").best()):
        yield f"offload: optimizer, given {offloading.host_bytes / GIB:,.0f} GiB of host memory for each GPU"
    if not config.pure_bf16 and question.changed(pure_bf16=True).fits():
        yield "precision: bf16, " * (config.precision == "fp32") + "pure_bf16: true"
    if config.finetuning_type != "lora" and not config.train_from_scratch:
        yield from ["finetuning_type: lora"] * question.changed(finetuning_type="lora").fits()
    if config.finetuning_type == "lora":
        fitting = (bits for bits in (8, 4) if question.changed(quantization_bit=bits).fits())
        yield from (f"quantization_bit: {bits}" for bits in islice(fitting, 1))

    # Ever smaller powers of two are tried.
    cutoff = question.lengths.largest(1).tokens // (
        2 if objective_of(config).data_form is DataForm.PAIR else 1
    )
    while (cutoff := 1 << (cutoff - 1).bit_length() - 1 if cutoff > 1 else 0) >= _MIN_CUTOFF:
        shorter = config.model_copy(update={"cutoff_len": cutoff})
        lengths = assume_lengths(shorter, question.meta_model.model_config, None, None).lengths
        if replace(question, config=shorter, lengths=lengths).fits():
            yield f"cutoff_len: {cutoff}"
            break

    gpus = cluster.gpus
    while (gpus := 2 * gpus) <= _MAX_GPUS:
        node = cluster.node if cluster.node < cluster.gpus else None
        if replace(question, cluster=hypothetical_cluster(cluster.gpu, gpus, node)).fits():
            yield f"--gpus {gpus}"
            break
    for gpu in (known_gpus()[name] for name in _LARGER_GPUS):
        other = hypothetical_cluster(gpu, cluster.gpus, cluster.node)
        is_better = gpu.memory_gib > cluster.gpu.memory_gib and gpu.has_format(config.gemm_format)
        if is_better and replace(question, cluster=other).fits():
            yield f"--gpu {gpu.name}"
            break
