"""A checkpoint with adapters merged in as its tensors are read, under its own names and layout."""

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
from tigon.checkpoint.load import unfilled_model
from tigon.checkpoint.provenance import Weights
from tigon.checkpoint.reader import Checkpoint
from tigon.errors import TigonError
from tigon.finetune.lora import WEIGHT_FILE, load_adapters
from tigon.models.patch.adapters import active_copy, is_lora, unwrapped

_HEAD = "lm_head.weight"
_HELD_WEIGHTS = 2  # Where experts are stored apart, reads alternate between a layer's two weights.


def merged(source: Checkpoint, config: PreTrainedConfig, adapters: Iterable[Weights]) -> Checkpoint:
    """Merges the adapters in turn. If one changes a tied head or embedding, this unties them in `config`."""
    for adapter in adapters:
        source = Merged(source, config, find_adapter(adapter.name))
        if source.unties:
            for part in (config, config.get_text_config()):
                part.tie_word_embeddings = False
    return source


class Merged(Checkpoint):
    """PEFT does the merging, in fp32, on a model whose weights take memory only while they are read."""

    def __init__(self, source: Checkpoint, config: PreTrainedConfig, adapter: Path) -> None:
        self._source, self.folder, self.tensors = source, source.folder, dict(source.tensors)
        self._stored_as: dict[str, str] = {}
        self._held: list[_ChangedWeight] = []

        model: Any = unfilled_model(source, config, torch.device("cpu"), torch.float32).requires_grad_(False)
        embedding = next(name for name, _ in model.named_parameters() if name.endswith("embed_tokens.weight"))
        tied = model.lm_head.weight is model.get_parameter(embedding)
        model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight), requires_grad=False)
        weights = dict(model.named_parameters())
        changes = _changes(model, adapter)

        places = source.places(weights)
        self.unties: bool = tied and any(weights[name] in changes for name in (embedding, _HEAD))
        if self.unties:
            stored_as = {name: stored for stored, name in source.held_names(weights).items()}
            stored = stored_as.get(embedding, _HEAD)
            for name in (embedding, _HEAD):
                key = stored_as.get(name, name)
                self.tensors[key], self._stored_as[key] = self.tensors[stored], stored
                places[key] = weights[name]
        changed = {weight: _ChangedWeight(weight, steps) for weight, steps in changes.items()}
        # For each stored name that changes. Several name one weight where experts are stored apart.
        self._weights: dict[str, _ChangedWeight] = {}
        for name, place in places.items():
            if (weight := changed.get(place if place._base is None else place._base)) is not None:
                weight.places[name] = place.detach()
                self._weights[name] = weight
        self.changed_weights = len(changed)

    def read(self, name: str) -> Tensor:
        if (weight := self._weights.get(name)) is None:
            return self._read_source(name)
        if weight not in self._held:
            if len(self._held) == _HELD_WEIGHTS:
                self._held.pop(0).release()
            weight.merge(self._read_source)
            self._held.append(weight)
        values = weight.places[name].to(
            self.tensors[name].dtype, memory_format=torch.contiguous_format, copy=True
        )
        if len(weight.places) == 1:
            self._held.pop(self._held.index(weight)).release()
        return values

    def _read_source(self, name: str) -> Tensor:
        return self._source.read(self._stored_as.get(name, name))


class _ChangedWeight:
    def __init__(self, weight: Tensor, steps: Sequence[Callable[[], object]]) -> None:
        self.places: dict[str, Tensor] = {}
        self._weight, self._view, self._steps = weight, weight.detach(), steps
        self._nbytes = weight.untyped_storage().nbytes()

    @torch.no_grad()
    def merge(self, read: Callable[[str], Tensor]) -> None:
        if not (storage := self._view.untyped_storage()).nbytes():
            storage.resize_(self._nbytes)
        for stored, place in self.places.items():
            place.copy_(read(stored))
        for step in self._steps:
            step()
        self._view.copy_(self._weight)  # Some kinds of LoRA give the weight new memory.
        self._weight.data = self._view

    def release(self) -> None:
        self._view.untyped_storage().resize_(0)


def _changes(model: Any, folder: Path) -> dict[Tensor, list[Callable[[], object]]]:
    """For each weight, what turns its stored values into the merged ones."""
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
    own = dict(model.named_parameters())
    # PEFT stores an adapted embedding or head whole, and it may have been trained.
    for name, tensor in load_file(folder / WEIGHT_FILE).items():
        place = name.removeprefix("base_model.model.")
        if ".lora_" not in name and place in own:
            changes[own[place]].append(partial(own[place].copy_, tensor))
    for module in model.modules():
        if is_lora(module):
            weight = getattr(unwrapped(module), getattr(module, "parameter_name", "weight"))
            changes[weight].append(partial(_merge_layer, module))
        elif (copy := active_copy(module)) is not module:
            for weight, trained in zip(module.original_module.parameters(), copy.parameters(), strict=True):
                changes[weight].append(partial(weight.copy_, trained))
    return changes


def _merge_layer(layer: Any) -> None:
    layer.merged_adapters.clear()  # Its weight has been read anew, and PEFT would not merge a second time.
    layer.merge()
