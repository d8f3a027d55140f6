"""Merges adapters into a checkpoint lazily, as its tensors are read, keeping its names and layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tigon.checkpoint.adapter_stack import find_adapter
from tigon.checkpoint.load import uninitialized_model
from tigon.checkpoint.provenance import WeightsRecord
from tigon.checkpoint.reader import Checkpoint
from tigon.errors import TigonError
from tigon.finetune.lora import WEIGHT_FILE, load_adapters
from tigon.models.families import spec_of
from tigon.models.patch.adapters import active_copy, is_lora, unwrapped

# If experts are stored one by one, reads alternate between a layer's two expert weights.
_RESIDENT_WEIGHTS = 2


def merged(source: Checkpoint, config: PreTrainedConfig, adapters: Iterable[WeightsRecord]) -> Checkpoint:
    """Merges the adapters in turn. If one changes a tied head or embedding, this unties them in `config`."""
    for adapter in adapters:
        source = MergedCheckpoint(source, config, find_adapter(adapter.name))
        if source.unties:
            for part in (config, config.get_text_config()):
                part.tie_word_embeddings = False
    return source


class MergedCheckpoint(Checkpoint):
    """A checkpoint with one adapter merged in.

    PEFT does the merging in fp32, on a model whose weights take memory only while they are being read.
    """

    def __init__(self, source: Checkpoint, config: PreTrainedConfig, adapter: Path) -> None:
        self._source, self.folder, self.tensors = source, source.folder, dict(source.tensors)
        self._stored_as: dict[str, str] = {}
        self._resident: list[_MergedWeight] = []

        model: Any = uninitialized_model(source, config, torch.device("cpu"), torch.float32).requires_grad_(
            False
        )
        spec = spec_of(config)
        embedding, head = f"{spec.embedding_path}.weight", f"{spec.head}.weight"
        head_module = spec.head_of(model)
        tied = head_module.weight is model.get_parameter(embedding)
        head_module.weight = nn.Parameter(torch.empty_like(head_module.weight), requires_grad=False)
        weights = dict(model.named_parameters())
        changes = _merge_steps(model, adapter)

        views = source.stored_views(weights)
        self.unties: bool = tied and any(weights[name] in changes for name in (embedding, head))
        if self.unties:
            stored_as = {name: stored for stored, name in source.model_names(weights).items()}
            stored = stored_as.get(embedding, head)
            for name in (embedding, head):
                key = stored_as.get(name, name)
                self.tensors[key], self._stored_as[key] = self.tensors[stored], stored
                views[key] = weights[name]
        changed = {weight: _MergedWeight(weight, steps) for weight, steps in changes.items()}
        # This maps each changed stored name to its weight. Separately stored experts share one weight.
        self._weights: dict[str, _MergedWeight] = {}
        for name, view in views.items():
            if (weight := changed.get(view if view._base is None else view._base)) is not None:
                weight.views[name] = view.detach()
                self._weights[name] = weight
        self.changed_weights = len(changed)

    def read(self, name: str) -> Tensor:
        if (weight := self._weights.get(name)) is None:
            return self._read_source(name)
        if weight not in self._resident:
            if len(self._resident) == _RESIDENT_WEIGHTS:
                self._resident.pop(0).release()
            weight.merge(self._read_source)
            self._resident.append(weight)
        values = weight.views[name].to(
            self.tensors[name].dtype, memory_format=torch.contiguous_format, copy=True
        )
        if len(weight.views) == 1:
            self._resident.pop(self._resident.index(weight)).release()
        return values

    def _read_source(self, name: str) -> Tensor:
        return self._source.read(self._stored_as.get(name, name))


class _MergedWeight:
    """A weight that an adapter changes. It has storage only between `merge` and `release`."""

    def __init__(self, weight: Tensor, steps: Sequence[Callable[[], object]]) -> None:
        self.views: dict[str, Tensor] = {}
        self._weight, self._view, self._steps = weight, weight.detach(), steps
        self._nbytes = weight.untyped_storage().nbytes()

    @torch.no_grad()
    def merge(self, read: Callable[[str], Tensor]) -> None:
        if not (storage := self._view.untyped_storage()).nbytes():
            storage.resize_(self._nbytes)
        for stored, view in self.views.items():
            view.copy_(read(stored))
        for step in self._steps:
            step()
        self._view.copy_(self._weight)  # Some kinds of LoRA give the weight new memory.
        self._weight.data = self._view

    def release(self) -> None:
        self._view.untyped_storage().resize_(0)


def _merge_steps(model: Any, folder: Path) -> dict[Tensor, list[Callable[[], object]]]:
    """Returns, for each changed weight, the steps that turn its stored values into the merged ones."""
    config = load_adapters(model, folder, trainable=False).peft_model.peft_config["default"]
    if (
        config.bias != "none"
        or config.lora_bias
        or config.ensure_weight_tying
        or config.trainable_token_indices
        or config.alora_invocation_tokens
    ):
        raise TigonError(
            f"The adapter in {folder} trains biases, single tokens or tied copies, or needs invocation "
            "tokens, which Tigon cannot merge. Merge it with PEFT's merge_and_unload."
        )
    changes: dict[Tensor, list[Callable[[], object]]] = defaultdict(list)
    parameters = dict(model.named_parameters())
    # PEFT stores an adapted embedding or head whole, and it may have been trained.
    for name, tensor in load_file(folder / WEIGHT_FILE).items():
        model_name = name.removeprefix("base_model.model.")
        if ".lora_" not in name and model_name in parameters:
            changes[parameters[model_name]].append(partial(parameters[model_name].copy_, tensor))
    for module in model.modules():
        if is_lora(module):
            weight = getattr(unwrapped(module), getattr(module, "parameter_name", "weight"))
            changes[weight].append(partial(_merge_layer, module))
        elif (copy := active_copy(module)) is not module:
            for weight, trained in zip(module.original_module.parameters(), copy.parameters(), strict=True):
                changes[weight].append(partial(weight.copy_, trained))
    return changes


def _merge_layer(layer: Any) -> None:
    # The weight was just reloaded, and PEFT would otherwise skip a second merge.
    layer.merged_adapters.clear()
    layer.merge()
