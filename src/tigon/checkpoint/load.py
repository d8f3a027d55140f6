"""A checkpoint as a stock transformers model. A missing or misshapen weight is fatal."""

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
from tigon.models.quantized import bits_of
from tigon.models.spec import family_of, held_dtype
from tigon.parallel.shards import Shard, unmaterialized_like, whole_shards
from tigon.runtime import heartbeat


def new_model(
    config: PreTrainedConfig, folder: Path, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    auto_class: Any = AutoModelForImageTextToText if family_of(config).multimodal else AutoModelForCausalLM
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


def unfilled_model(
    checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """A model that the checkpoint fits. On the CPU, a weight takes no memory until it is written."""
    with no_init_weights():
        model = new_model(config, checkpoint.folder, device, dtype)
    model.tie_weights()
    # Qwen3.5 stores its decay rates in fp32 among bf16 weights.
    vectors = {name: parameter for name, parameter in model.named_parameters() if parameter.dim() == 1}
    for stored, name in checkpoint.held_names(model.state_dict()).items():
        if name in vectors and checkpoint.tensors[stored].dtype == torch.float32:
            vectors[name].data = torch.empty_like(vectors[name], dtype=torch.float32)

    state = model.state_dict()
    places = checkpoint.places(state)
    _check_shapes(checkpoint, places)
    _check_complete(checkpoint, places, state)
    return model


def load_model(checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    """Builds the model on `device` and fills it a tensor at a time, so the host never holds all of it."""
    model = unfilled_model(checkpoint, config, device, checkpoint.dtype)
    fill(checkpoint, whole_shards(model))
    return model


def unmaterialized_model(
    checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device, but: Sequence[str] = ()
) -> PreTrainedModel:
    """One whose weights take no memory, except those in the modules that `but` names."""
    model = unfilled_model(checkpoint, config, torch.device("cpu"), checkpoint.dtype)
    named = model.named_parameters(remove_duplicate=False)
    wanted = {parameter for name, parameter in named if any(is_within(name, module) for module in but)}
    for p in model.parameters():
        p.data = torch.empty_like(p, device=device) if p in wanted else unmaterialized_like(p, device)
    fill(checkpoint, {n: s for n, s in whole_shards(model).items() if model.get_parameter(n) in wanted})
    return model


def fill(checkpoint: Checkpoint, shards: Mapping[str, Shard]) -> None:
    """Files are mapped, so only the parts that the shards cover are read."""
    filled_by: dict[int, str] = {}
    pieces = checkpoint.pieces(shards)
    if lost := {shard.name for shard in shards.values()} - {piece.name for piece in pieces.values()}:
        raise TigonError(
            f"{checkpoint.folder} has no weight that Tigon knows as {min(lost)}. If an adapter has renamed "
            "it, merge that with PEFT's merge_and_unload, or train on one process."
        )
    for name, piece in pieces.items():
        if (place := piece.values) is None:
            continue
        # Moving first leaves any transposition to the device, which is far quicker at it.
        stored = piece.box.of(checkpoint.read(name)).to(place.device)
        first = filled_by.setdefault(place.data_ptr(), name)
        if first == name:
            place.copy_(stored)
        elif not torch.equal(place, stored.to(place.dtype)):
            raise TigonError(
                f"{checkpoint.folder}: config.json ties {name} to {first}, but their stored values differ. "
                "Set tie_word_embeddings to false there."
            )
        heartbeat.beat()


def cast_weights(model: nn.Module, dtype: torch.dtype, has_masters: bool) -> None:
    for name, p in model.named_parameters():
        if not bits_of(p):
            p.data = p.data.to(held_dtype(name, p, dtype, has_masters)).contiguous()


def _check_shapes(checkpoint: Checkpoint, places: Mapping[str, torch.Tensor]) -> None:
    for name, place in places.items():
        if (shape := checkpoint.tensors[name].shape) != place.shape:
            raise TigonError(
                f"{checkpoint.folder}: {name} is stored as {list(shape)}, but config.json makes it "
                f"{list(place.shape)}. Use the config.json that belongs to these weights."
            )


def _check_complete(
    checkpoint: Checkpoint, places: Mapping[str, torch.Tensor], state: Mapping[str, torch.Tensor]
) -> None:
    # Counting by storage lets either name fill a tied weight, and many slices fill an expert bank.
    filled: defaultdict[int, int] = defaultdict(int)
    for place in places.values():
        filled[place.untyped_storage().data_ptr()] += place.numel()
    missing = [
        name for name, held in state.items() if filled[held.untyped_storage().data_ptr()] < held.numel()
    ]
    if missing:
        raise TigonError(
            f"{checkpoint.folder} lacks {len(missing)} of the weights that config.json calls for, starting "
            f"with {missing[0]}. Download the model again, or use the config.json that belongs to it."
        )
