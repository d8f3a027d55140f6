"""Merges an adapter into its model, a tensor at a time, under the source's own names and layout."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tigon.data.files import read_json_object
from tigon.errors import TigonError
from tigon.models.adapters import active_copy, is_lora, unwrapped
from tigon.train.checkpoint import Checkpoint
from tigon.train.config import ExportConfig
from tigon.train.loading import unfilled_model
from tigon.train.lora import CONFIG_FILE, WEIGHT_FILE, load_adapters
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config, read_tokenizer
from tigon.train.saving import check_room, finite_copy, staging, write_weights
from tigon.train.starting_point import Grown, grow, side_files, tokenizer_folder

_HEAD = "lm_head.weight"


def export(config: ExportConfig) -> list[str]:
    """Returns what there is to say about the result."""
    source = Checkpoint(find_model(config.model_name_or_path, (*SIDE_FILES, *WEIGHT_FILES)))
    check_room(config.export_dir, source, source.nbytes, "export_dir")
    notes = []
    folder = None
    documents = {}
    if config.adapter_name_or_path:
        folder = find_model(config.adapter_name_or_path, (CONFIG_FILE, WEIGHT_FILE), "adapter_name_or_path")
        if folder.resolve() == config.export_dir.resolve():
            raise TigonError(f"export_dir: {folder} is the adapter itself. Choose another folder.")
        source = _with_added_tokens(source, folder)
    merger = _Merger(source)
    if folder:
        notes.append(f"The adapter changes {merger.add(folder)} weights.")
    if merger.unties:
        documents["config.json"] = _untied(read_json_object(source.folder / "config.json"))
        notes.append("The head and the embedding now differ, so they are no longer tied.")
    with staging(source, config.export_dir, documents) as staged:
        write_weights(merger.tensors, merger.fetch, staged, int(config.export_size * 1e9))
    return [*notes, f"Saved in {config.export_dir}"]


def _with_added_tokens(source: Checkpoint, adapter: Path) -> Checkpoint:
    if tokenizer_folder(source.folder, adapter) == source.folder:
        return source
    config, tokenizer = read_model_config(source.folder), read_tokenizer(adapter)
    grow(config, tokenizer)
    return Grown(source, side_files(source, source.folder, config, tokenizer), config, source)


class _Merger:
    """PEFT does the merging, in fp32, on a model whose weights exist only while they are merged."""

    def __init__(self, source: Checkpoint) -> None:
        self._source = source
        self.tensors = dict(source.tensors)
        self.unties = False
        self._stored_as: dict[str, str] = {}
        # For each stored name that changes. Several name one weight where experts are stored apart.
        self._weights: dict[str, _ChangedWeight] = {}

    def add(self, folder: Path) -> int:
        """Returns how many weights the adapter changes."""
        config = read_model_config(self._source.folder)
        model: Any = unfilled_model(self._source, config, torch.device("cpu"), torch.float32).requires_grad_(
            False
        )
        embedding = next(name for name, _ in model.named_parameters() if name.endswith("embed_tokens.weight"))
        tied = model.lm_head.weight is model.get_parameter(embedding)
        model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight), requires_grad=False)
        weights = dict(model.named_parameters())
        changes = _changes(model, folder)

        places = self._source.places(weights)
        self.unties = tied and any(weights[name] in changes for name in (embedding, _HEAD))
        if self.unties:
            stored_as = {name: stored for stored, name in self._source.held_names(weights).items()}
            stored = stored_as.get(embedding, _HEAD)
            for name in (embedding, _HEAD):
                key = stored_as.get(name, name)
                self.tensors[key], self._stored_as[key], places[key] = (
                    self.tensors[stored],
                    stored,
                    weights[name],
                )
        changed = {weight: _ChangedWeight(weight, steps) for weight, steps in changes.items()}
        for name, place in places.items():
            if (weight := changed.get(place if place._base is None else place._base)) is not None:
                weight.places[name] = place.detach()
                self._weights[name] = weight
        return len(changed)

    def fetch(self, name: str) -> Tensor:
        if name not in self._weights:
            return self._read(name).clone()
        return self._weights[name].take(name, self._read, self.tensors[name].dtype)

    def _read(self, name: str) -> Tensor:
        return self._source.read(self._stored_as.get(name, name))


class _ChangedWeight:
    def __init__(self, weight: Tensor, steps: Sequence[Callable[[], object]]) -> None:
        self.places: dict[str, Tensor] = {}
        self._weight = weight
        self._view = weight.detach()
        self._steps = steps

    @torch.no_grad()
    def take(self, name: str, read: Callable[[str], Tensor], dtype: torch.dtype) -> Tensor:
        if self._steps:
            for stored, place in self.places.items():
                place.copy_(read(stored))
            for step in self._steps:
                step()
            self._view.copy_(self._weight)  # Some kinds of LoRA give the weight new memory.
            self._weight.data, self._steps = self._view, ()
        result = finite_copy(name, self.places.pop(name), dtype)
        if not self.places:
            self._view.untyped_storage().resize_(0)
        return result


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
            f"adapter_name_or_path: {folder} trains biases, single tokens or tied copies, or needs "
            "invocation tokens, which export does not handle. Use it through PEFT."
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
            changes[getattr(unwrapped(module), getattr(module, "parameter_name", "weight"))].append(
                module.merge
            )
        elif (copy := active_copy(module)) is not module:
            for weight, trained in zip(module.original_module.parameters(), copy.parameters(), strict=True):
                changes[weight].append(partial(weight.copy_, trained))
    return changes


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _untied(config["text_config"])} if "text_config" in config else {}
    return config | inner | {"tie_word_embeddings": False}
