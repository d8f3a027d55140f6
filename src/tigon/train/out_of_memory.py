"""Turns an out-of-memory error into a list of the settings that would need less."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tigon.config.schema import TrainConfig
from tigon.errors import SharedError, TigonError, is_out_of_memory
from tigon.objectives.registry import objective_of
from tigon.parallel.recovery import RankOutOfMemoryError
from tigon.runtime.host_group import HostGroup


@contextmanager
def explaining_out_of_memory(
    config: TrainConfig, device: torch.device, host_group: HostGroup
) -> Iterator[None]:
    """Re-raises an out-of-memory error as a `TigonError` with the remedies that apply to this run."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = "\n  ".join(["Any of these needs less:", *_remedies(config, device, host_group.size)])
        if isinstance(error, RankOutOfMemoryError):
            raise SharedError(f"Out of memory on rank {error.rank}. {remedies}") from error
        raise TigonError(f"Out of memory on {device}. {remedies}") from error


def _remedies(config: TrainConfig, device: torch.device, ranks: int) -> Iterator[str]:
    on_gpu = device.type == "cuda"
    if config.micro_batch_size != "auto":
        if config.micro_batch_size > 1:
            yield f"lower micro_batch_size ({config.micro_batch_size})"
    elif on_gpu or config.global_batch_size or objective_of(config).rolls_out:
        # In these cases per_device_train_batch_size does not decide the size of a micro-batch.
        yield "set micro_batch_size to less than the one that ran"
    elif (size := config.per_device_train_batch_size) > 1:
        yield f"lower per_device_train_batch_size ({size}) and raise gradient_accumulation_steps"
    if config.generates:
        yield f"lower rollout_batch_size or max_new_tokens ({config.max_new_tokens})"
    if device.type == "cpu" and config.recompute != "layer":
        yield "set recompute: layer"
    if on_gpu and (config.recompute, config.offload) != ("layer", "all"):
        yield "set recompute: layer and offload: all"
    if on_gpu and config.cuda_graphs:
        yield "set cuda_graphs: false"
    if ranks > 1:
        yield "raise data_shard_size or expert_parallel_size, or context_parallel_size for long samples"
    if not config.pure_bf16:
        yield "set pure_bf16: true, which halves the memory for weights and optimizer state"
    yield f"lower cutoff_len ({config.cutoff_len}) or image_max_pixels ({config.image_max_pixels})"
    if config.finetuning_type == "lora" and config.quantization_bit != 4:
        yield "set quantization_bit: 4" if config.quantization_bit else "set quantization_bit: 4 or 8"
    yield "use LoRA, freeze more of the model, or train a smaller one"
