"""Loads a checkpoint into a stock transformers model. A missing or misshapen weight is an error."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from tigon.checkpoint.reader import Checkpoint
from tigon.errors import TigonError
from tigon.finetune.param_groups import is_within
from tigon.models.families import checked_spec, spec_of
from tigon.models.locations import storage_dtype
from tigon.models.quantized import bits_of
from tigon.parallel.shards import Shard, unmaterialized_like, whole_shards
from tigon.runtime import heartbeat


def new_model(
    config: PreTrainedConfig, folder: Path, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """Builds the transformers model that a config describes. `folder` is only for error messages."""
    auto_class: Any = AutoModelForImageTextToText if checked_spec(config).multimodal else AutoModelForCausalLM
    try:
        with device:
            # Tigon replaces attention, so the package that config.json may name need not be installed.
            model: PreTrainedModel = auto_class.from_config(config, dtype=dtype, attn_implementation="sdpa")
    except (ArithmeticError, AssertionError, ValueError) as error:
        raise TigonError(
            f"transformers cannot build the model in {folder} ({error}). "
            "Use the config.json that belongs to these weights."
        ) from error
    return model


def uninitialized_model(
    checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """Builds a model with uninitialised weights, and checks that the checkpoint can fill all of them.

    On the CPU, a weight takes no memory until it is written.
    """
    with no_init_weights():
        model = new_model(config, checkpoint.folder, device, dtype)
    model.tie_weights()
    # Qwen3.5 stores its decay rates in fp32 among bf16 weights.
    vectors = {name: parameter for name, parameter in model.named_parameters() if parameter.dim() == 1}
    for stored, name in checkpoint.model_names(model.state_dict()).items():
        if name in vectors and checkpoint.tensors[stored].dtype == torch.float32:
            vectors[name].data = torch.empty_like(vectors[name], dtype=torch.float32)

    state = model.state_dict()
    views = checkpoint.stored_views(state)
    _check_shapes(checkpoint, views)
    _check_complete(checkpoint, views, state)
    return model


def load_model(checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    """Builds the model on `device` and fills it one tensor at a time, so the host never holds all of it."""
    model = uninitialized_model(checkpoint, config, device, checkpoint.dtype)
    fill(checkpoint, whole_shards(model))
    return model


def unmaterialized_model(
    checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device, keep: Sequence[str] = ()
) -> PreTrainedModel:
    """Builds a model whose weights have no storage, except that the modules named in `keep` are loaded."""
    model = uninitialized_model(checkpoint, config, torch.device("cpu"), checkpoint.dtype)
    named = model.named_parameters(remove_duplicate=False)
    wanted = {parameter for name, parameter in named if any(is_within(name, module) for module in keep)}
    for p in model.parameters():
        p.data = torch.empty_like(p, device=device) if p in wanted else unmaterialized_like(p, device)
    fill(checkpoint, {n: s for n, s in whole_shards(model).items() if model.get_parameter(n) in wanted})
    return model


def fill(checkpoint: Checkpoint, shards: Mapping[str, Shard]) -> None:
    """Copies the checkpoint into the shards. Files are memory-mapped, so only those slices are read."""
    filled_by: dict[int, str] = {}
    stored_shards = checkpoint.stored_shards(shards)
    if lost := {shard.name for shard in shards.values()} - {piece.name for piece in stored_shards.values()}:
        raise TigonError(
            f"{checkpoint.folder} has no weight that Tigon knows as {min(lost)}. If an adapter has renamed "
            "it, merge that with PEFT's merge_and_unload, or train on one process."
        )
    for name, piece in stored_shards.items():
        if (view := piece.values) is None:
            continue
        # Moving the tensor first leaves any transposition to the device, which is much faster at it.
        stored = piece.box.of(checkpoint.read(name)).to(view.device)
        first = filled_by.setdefault(view.data_ptr(), name)
        if first == name:
            view.copy_(stored)
        elif not torch.equal(view, stored.to(view.dtype)):
            raise TigonError(
                f"{checkpoint.folder}: config.json ties {name} to {first}, but their stored values differ. "
                "Set tie_word_embeddings to false there."
            )
        heartbeat.beat()


def cast_weights(model: nn.Module, dtype: torch.dtype, has_masters: bool) -> None:
    """Casts every unquantised parameter to the dtype in which training holds it."""
    spec = spec_of(model)
    for name, p in model.named_parameters():
        if not bits_of(p):
            p.data = p.data.to(storage_dtype(spec, name, p, dtype, has_masters)).contiguous()


def _check_shapes(checkpoint: Checkpoint, views: Mapping[str, torch.Tensor]) -> None:
    for name, view in views.items():
        if (shape := checkpoint.tensors[name].shape) != view.shape:
            raise TigonError(
                f"{checkpoint.folder}: {name} is stored as {list(shape)}, but config.json makes it "
                f"{list(view.shape)}. Use the config.json that belongs to these weights."
            )


def _check_complete(
    checkpoint: Checkpoint, views: Mapping[str, torch.Tensor], state: Mapping[str, torch.Tensor]
) -> None:
    # Counting by storage lets either name fill a tied weight, and many slices fill stacked expert weights.
    filled: defaultdict[int, int] = defaultdict(int)
    for view in views.values():
        filled[view.untyped_storage().data_ptr()] += view.numel()
    missing = [
        name for name, tensor in state.items() if filled[tensor.untyped_storage().data_ptr()] < tensor.numel()
    ]
    if missing:
        raise TigonError(
            f"{checkpoint.folder} lacks {len(missing)} of the weights that config.json calls for, starting "
            f"with {missing[0]}. Download the model again, or use the config.json that belongs to it."
        )
