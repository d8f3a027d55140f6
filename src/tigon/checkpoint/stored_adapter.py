"""Reads a LoRA adapter's file as changes to a model's parameters, without building the model.

Importing PEFT and transformers takes longer than merging an 8B model, so this reads PEFT's format itself.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tigon.checkpoint.reader import ONE_EXPERT, STACKED_EXPERTS, Checkpoint
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE, KEY_PREFIX, WEIGHT_FILE, stored_keys
from tigon.models.locations import without_wrappers
from tigon.models.spec import EXPERT_WEIGHTS, ModelSpec
from tigon.runtime.files import read_json_object

# PEFT nests one wrapper for each adapted parameter of a module, so `base_layer` may repeat.
_FACTOR_KEY = re.compile(
    r"(?P<module>.+?)(\.base_layer)*\.lora_(?P<kind>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)
# With any of these, an adapter is more than a change to the weights that it names.
_UNMERGEABLE_KEYS = (
    *("lora_bias", "ensure_weight_tying", "trainable_token_indices", "alora_invocation_tokens"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
)


@dataclass(frozen=True)
class LowRank:
    """The change `scale * b @ a` to a weight. Stacked experts have one more, leading, dimension."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float = 1.0
    # DoRA rescales the sum to these norms, which are [outputs, 1], or [1, inputs] for an embedding.
    magnitude: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def mT(self) -> "LowRank":
        """The change to the transposed weight."""
        return LowRank(self.b.mT, self.a.mT, self.scale)

    def rows(self, rows: slice) -> "LowRank":
        """Returns the change to `weight[rows]`."""
        if self.a.dim() == 3:
            return replace(self, a=self.a[rows], b=self.b[rows])
        magnitude = None if self.magnitude is None else self.magnitude[rows]
        return replace(self, b=self.b[rows], magnitude=magnitude)

    def expert(self, index: int) -> "LowRank":
        """Returns the change to one expert's matrix."""
        return replace(self, a=self.a[index], b=self.b[index])

    def add_to(self, weight: Tensor) -> Tensor:
        """Returns the changed weight in its own dtype and on its own device. The sum is taken in fp32."""
        wide = torch.promote_types(weight.dtype, torch.float32)
        a, b = (factor.to(weight.device).to(wide) for factor in (self.a, self.b))
        # A convolution's kernel counts as a matrix with one row for each output.
        total = weight.to(wide, copy=True).reshape(*b.shape[:-1], -1)
        (total.baddbmm_ if a.dim() == 3 else total.addmm_)(b, a, alpha=self.scale)
        if self.magnitude is not None:
            norms = total.norm(dim=int(self.magnitude.shape[1] == 1), keepdim=True)
            total *= self.magnitude.to(total) / norms
        return total.reshape(weight.shape).to(weight.dtype)


def adapted_module(key: str) -> str | None:
    """Returns the module that a key of an adapter's file is a LoRA factor of, or None for a whole weight."""
    match = _FACTOR_KEY.fullmatch(key.removeprefix(KEY_PREFIX))
    return match["module"] if match else None


def parameter_names(source: Checkpoint, spec: ModelSpec) -> dict[str, str]:
    """Maps each stored name to transformers' name for it."""
    return source.model_names({f"{spec.embedding_path}.weight": torch.empty(0)})


def parameter_shapes(source: Checkpoint, spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Returns each parameter's shape in transformers, which stacks the experts and has a tied head too."""
    shapes: dict[str, tuple[int, ...]] = {}
    down_shapes: dict[str, tuple[int, ...]] = {}
    gate_up, down = EXPERT_WEIGHTS
    for stored, name in parameter_names(source, spec).items():
        shape = tuple(source.tensors[stored].shape)
        if match := ONE_EXPERT.fullmatch(name):
            if match[3] == "down":
                count = max(int(match[2]) + 1, down_shapes.get(match[1], [0])[0])
                down_shapes[match[1]] = (count, *shape)
        elif not STACKED_EXPERTS.fullmatch(name):
            shapes[name] = shape
        elif name.endswith(down):
            is_transposed = source.tensors[stored.removesuffix(down) + gate_up].shape[1] != 2 * shape[2]
            down_shapes[name.rpartition(".")[0]] = (shape[0], shape[2], shape[1]) if is_transposed else shape
    for experts, (count, hidden, width) in down_shapes.items():
        shapes[f"{experts}.{gate_up}"] = (count, 2 * width, hidden)
        shapes[f"{experts}.{down}"] = (count, hidden, width)
    tied = [f"{spec.embedding_path}.weight", f"{spec.head}.weight"]
    if not (present := [shapes[name] for name in tied if name in shapes]):
        raise TigonError(f"{source.folder} has no {tied[0]}. Download the model again.")
    return dict.fromkeys(tied, present[0]) | shapes


def stacked_place(name: str) -> tuple[str, int, int | None] | None:
    """Locates a separately stored expert matrix: its stacked parameter, its index, and which half it is."""
    if not (match := ONE_EXPERT.fullmatch(name)):
        return None
    gate_up, down = EXPERT_WEIGHTS
    if match[3] == "down":
        return f"{match[1]}.{down}", int(match[2]), None
    return f"{match[1]}.{gate_up}", int(match[2]), int(match[3] == "up")


class StoredAdapter:
    """An adapter's changes by the name of the parameter, checked against the model's `shapes`.

    A parameter in `whole` is replaced, and then any change in `factors` is added to it.
    """

    def __init__(self, folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        stored_keys(folder)  # This refuses a folder that holds no usable adapter.
        self.folder, self._shapes = folder, shapes
        self._config: dict[str, Any] = read_json_object(folder / CONFIG_FILE)
        if self._config.get("bias", "none") != "none" or any(map(self._config.get, _UNMERGEABLE_KEYS)):
            raise TigonError(
                f"The adapter in {folder} trains biases, single tokens or tied copies, or is a variant of "
                "LoRA that Tigon cannot merge. Merge it with PEFT's merge_and_unload."
            )
        self.whole: dict[str, Tensor] = {}
        self.factors: dict[str, LowRank] = {}
        layers: defaultdict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(folder / WEIGHT_FILE).items():
            name = key.removeprefix(KEY_PREFIX)
            if match := _FACTOR_KEY.fullmatch(name):
                layers[match["module"], name[: match.start("kind")]][match["kind"]] = tensor
            else:
                name = without_wrappers(name)
                self._require_shape(name, tensor.shape, self._shape_of(name))
                self.whole[name] = tensor
        one_by_one: defaultdict[str, dict[tuple[int, int], LowRank]] = defaultdict(dict)
        for (module, _), tensors in layers.items():
            if place := stacked_place(f"{module}.weight"):  # Adapters from transformers 4 name each expert.
                stacked, index, half = place
                count, outputs, inputs = self._shape_of(stacked)
                shape = (outputs if half is None else outputs // 2, inputs)
                if index >= count:
                    raise self._misfit(f", which has no {module}")
                one_by_one[stacked][index, half or 0] = self._matrix_change(module, shape, tensors)
            elif f"{module}.{EXPERT_WEIGHTS[0]}" in shapes:
                self._add_experts(module, tensors)
            else:
                name = f"{module}.weight"
                self.factors[name] = self._matrix_change(module, self._shape_of(name), tensors)
        for stacked, changes in one_by_one.items():
            self.factors[stacked] = self._stacked(changes, shapes[stacked])
        self._require_targets()

    def _matrix_change(self, module: str, shape: tuple[int, ...], tensors: Mapping[str, Tensor]) -> LowRank:
        if is_embedding := "embedding_A" in tensors:
            b, a = (factor.T for factor in self._pair(module, tensors, "embedding_"))
        else:
            a, b = self._pair(module, tensors)
        self._require_shape(module, (len(b), *a.shape[1:]), shape)
        self._require_shape(module, (b[0].numel(),), (len(a),))
        if (magnitude := tensors.get("magnitude_vector")) is not None:
            self._require_shape(module, (magnitude.numel(),), (shape[is_embedding],))
            magnitude = magnitude.view((1, -1) if is_embedding else (-1, 1))
        elif self._config.get("use_dora"):
            raise self._misfit(f" (the magnitudes of {module} are missing)")
        return LowRank(a.flatten(1), b.flatten(1), self._scale(module, len(a)), magnitude)

    def _add_experts(self, module: str, tensors: Mapping[str, Tensor]) -> None:
        """PEFT's key does not say which of the two weights is adapted, but they never have the same shape."""
        a, b = self._pair(module, tensors)
        gate_up, down = (f"{module}.{weight}" for weight in EXPERT_WEIGHTS)
        name = gate_up if (len(b), a.shape[1]) == self._shapes[gate_up][1:] else down
        count, outputs, inputs = self._shapes[name]
        rank = max(1, len(a) // count)
        self._require_shape(name, (*a.shape, *b.shape), (count * rank, inputs, outputs, rank * count))
        a, b = a.view(count, rank, inputs), b.view(outputs, rank, count).permute(2, 0, 1)
        self.factors[name] = LowRank(a, b, self._scale(name, rank))

    def _stacked(self, changes: Mapping[tuple[int, int], LowRank], shape: tuple[int, ...]) -> LowRank:
        """Stacks changes by expert and half. Gate and up have their own A, so the rank doubles."""
        if self._config.get("use_dora"):
            raise self._misfit(" (DoRA cannot adapt routed experts)")
        count, outputs, inputs = shape
        rank, halves = max(each.rank for each in changes.values()), 1 + max(half for _, half in changes)
        a, b = torch.zeros(count, halves * rank, inputs), torch.zeros(count, outputs, halves * rank)
        for (index, half), each in changes.items():
            ranks = slice(half * rank, half * rank + each.rank)
            a[index, ranks] = each.a
            b[index, half * len(each.b) : (half + 1) * len(each.b), ranks] = each.b.float() * each.scale
        return LowRank(a, b)

    def _pair(self, module: str, tensors: Mapping[str, Tensor], prefix: str = "") -> tuple[Tensor, Tensor]:
        for kind in (f"{prefix}A", f"{prefix}B"):
            if kind not in tensors:
                raise self._misfit(f" (lora_{kind} of {module} is missing)")
            if tensors[kind].dim() < 2 or not tensors[kind].numel():
                raise self._misfit(f" (lora_{kind} of {module} is not a matrix)")
        return tensors[f"{prefix}A"], tensors[f"{prefix}B"]

    def _scale(self, name: str, rank: int) -> float:
        def setting(key: str, pattern_key: str) -> float:
            patterns = (self._config.get(pattern_key) or {}).items()
            matches = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
            value = next(matches, self._config.get(key, 8))  # PEFT's default for both keys is 8.
            if not isinstance(value, int | float):
                raise TigonError(f"{self.folder / CONFIG_FILE}: {key} must be a number, not {value!r}.")
            return value

        if rank != (expected := setting("r", "rank_pattern")):
            raise self._misfit(f" ({name} has rank {rank}, and {CONFIG_FILE} says {expected})")
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return setting("lora_alpha", "alpha_pattern") / divisor

    def _require_targets(self) -> None:
        """Refuses an adapter that lacks a layer which its config names, as one for a smaller model does."""
        targets = self._config.get("target_modules") or []
        if self._config.get("layers_to_transform") is not None or self._config.get("exclude_modules"):
            return
        pattern = targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
        for name in self._shapes.keys() - self.factors.keys() - self.whole.keys():
            module, _, leaf = name.rpartition(".")
            # transformers does not build Qwen3.5's multi-token prediction layers.
            if leaf == "weight" and not module.startswith("mtp.") and re.fullmatch(pattern, module):
                raise self._misfit(f" (the factors of {module} are missing)")

    def _shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._shapes:
            raise self._misfit(f", which has no {name}")
        return self._shapes[name]

    def _require_shape(self, name: str, found: Sequence[int], expected: Sequence[int]) -> None:
        if tuple(found) != tuple(expected):
            raise self._misfit(f" (size mismatch for {name}: {list(found)}, not {list(expected)})")

    def _misfit(self, cause: str) -> TigonError:
        return TigonError(
            f"adapter_name_or_path: {self.folder} does not fit this model{cause}. Use the model that it was "
            "trained on."
        )
