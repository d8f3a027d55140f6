"""Quantises a model's frozen weights as they load, so that at most one layer is ever held unquantised."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tigon.checkpoint.load import fill, load_model, unmaterialized_model
from tigon.checkpoint.reader import Checkpoint
from tigon.errors import SharedError
from tigon.finetune.param_groups import is_within
from tigon.models import quantized
from tigon.models.families import spec_of
from tigon.models.locations import locate
from tigon.models.patch.adapters import plain_name
from tigon.models.patch.report import Report
from tigon.models.spec import EXPERT_WEIGHTS
from tigon.ops.segments import QUANTIZED_BLOCK
from tigon.parallel.shards import Shard, whole_shards


def mark_weights(model: nn.Module, bits: int | None, keep: Sequence[str]) -> None:
    """Marks the weights to quantise, except in the modules that `keep` names.

    Call it before adding adapters.
    """
    if not bits:
        return
    chosen = [
        parameter
        for name, parameter in model.named_parameters()
        if quantized.can_quantize(spec_of(model), name, parameter)
        and not any(is_within(name.rpartition(".")[0], module) for module in keep)
    ]
    if not chosen:
        raise SharedError(
            f"quantization_bit: no frozen projection has a multiple of {QUANTIZED_BLOCK} inputs. Remove it."
        )
    for parameter in chosen:
        quantized.mark(parameter, bits)


def load_base(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    device: torch.device,
    bits: int | None,
    keep: Sequence[str],
) -> PreTrainedModel:
    """Loads a model, quantised to `bits` if given, except in the modules that `keep` names."""
    if not bits:
        return load_model(checkpoint, config, device)
    model = unmaterialized_model(checkpoint, config, device)
    mark_weights(model, bits, keep)
    for parameter in model.parameters():
        if not quantized.bits_of(parameter):
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
    fill_and_pack(checkpoint, model, whole_shards(model))
    model.to(device)
    return model


def fill_and_pack(checkpoint: Checkpoint, model: nn.Module, shards: Mapping[str, Shard]) -> None:
    """Loads the shards as `fill` does, and quantises the marked weights one layer at a time."""
    marked = {name: p for name, p in model.named_parameters() if quantized.bits_of(p)}
    # Both of a layer's expert weights are named in each call, since only the pair reveals how they are
    # stored.
    fill(checkpoint, {name: replace(s, values=None) if s.name in marked else s for name, s in shards.items()})
    spec = spec_of(model)
    layers: defaultdict[int | None, dict[str, Shard]] = defaultdict(dict)
    for shard in shards.values():
        if shard.values is not None and (shard.name in marked or shard.name.endswith(EXPERT_WEIGHTS)):
            layers[locate(spec, shard.name).layer][plain_name(shard.name)] = shard
    for layer in layers.values():
        _pack_layer(checkpoint, layer, marked)


def _pack_layer(
    checkpoint: Checkpoint, layer: Mapping[str, Shard], marked: Mapping[str, nn.Parameter]
) -> None:
    unquantized = {
        name: torch.empty(shard.box.shape, dtype=checkpoint.dtype, device=marked[shard.name].device)
        for name, shard in layer.items()
        if shard.name in marked
    }
    fill(checkpoint, {name: replace(shard, values=unquantized.get(name)) for name, shard in layer.items()})
    for name in list(unquantized):
        quantized.pack(marked[layer[name].name], unquantized.pop(name))


def require_fused(report: Report) -> None:
    """Refuses a quantised model in which some module would run without Tigon's kernels."""
    for name, reason in dict(report.skipped).items():
        raise SharedError(
            f"quantization_bit needs Tigon's own GEMMs, but {name} is not fused ({reason}). Remove it."
        )
