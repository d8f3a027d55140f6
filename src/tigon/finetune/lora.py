"""Gives a model its LoRA adapters, which are PEFT's own layers, and writes them in PEFT's format."""

import copy
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tigon.config.step_settings import Lora, StepSettings
from tigon.errors import TigonError
from tigon.finetune.param_groups import part_of, require_known
from tigon.models.patch.adapters import BANKS, is_lora, plain_name
from tigon.parallel.shards import is_unmaterialized
from tigon.runtime.files import read_json_object
from tigon.versions import installed_version, release_of, require_supported

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILE = "adapter_model.safetensors"
SCALE_KEYS = ("lora_alpha", "use_rslora", "alpha_pattern")

_KEY_PREFIX = "base_model.model."
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
_BANK_FACTOR = re.compile(r"\.experts\.(base_layer\.)?lora_")
_TIED_WARNING = ".*tie_word_embeddings"  # It concerns merging, which `tigon export` gets right.
_EXPERTS_SINCE = (0, 19, 1)  # Earlier releases of PEFT hold the factors of each bank's transpose.
_GATE_UP, _DOWN = BANKS
_BANKS_OF_TARGET = {
    "experts": BANKS,
    "gate_proj": (_GATE_UP,),
    "up_proj": (_GATE_UP,),
    _GATE_UP: (_GATE_UP,),
    _DOWN: (_DOWN,),
}


@dataclass
class Adapters:
    peft_model: Any  # It wraps the model, which was changed in place.
    notes: list[str]
    # Frozen weights that came in an adapter's file, as `names` has them. It is wrong without them.
    carried: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def names(self) -> dict[str, str]:
        """For each key in PEFT's file, the model's name for that parameter."""
        from peft import get_peft_model_state_dict

        by_place = {p.data_ptr(): name for name, p in self.peft_model.get_base_model().named_parameters()}
        stored = get_peft_model_state_dict(self.peft_model, save_embedding_layers=False)
        return {**self.carried, **{key: by_place[tensor.data_ptr()] for key, tensor in stored.items()}}

    @property
    def identity(self) -> dict[str, object]:
        """What a resumed run must share with its checkpoint, beyond the shapes of the trained tensors."""
        config = self.peft_model.peft_config["default"]
        return {
            "the adapter's scale": {key: getattr(config, key) for key in SCALE_KEYS},
            "the number of frozen weights in the adapter": len(self.carried),
        }

    @contextmanager
    def disabled(self) -> Iterator[nn.Module]:
        """The model as it was without them. PEFT's own switch first inspects every layer, at each use."""
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            yield self.peft_model.get_base_model()
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)

    def stop_dropout(self) -> None:
        for layer in filter(is_lora, self._layers):
            layer.lora_dropout["default"] = nn.Identity()

    @cached_property
    def _layers(self) -> list[Any]:
        modules = self.peft_model.get_base_model().modules()
        return [
            m for m in modules if type(m).__module__.startswith("peft.") and hasattr(m, "enable_adapters")
        ]

    def write_config(self, folder: Path, base_model: str) -> None:
        config = copy.deepcopy(self.peft_model.peft_config["default"])
        config.inference_mode = True
        config.base_model_name_or_path = base_model
        config.save_pretrained(str(folder))


class FrozenAdapters:
    """A copy of what trains in a model with adapters. It shares the model's frozen weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._slots: list[tuple[nn.Module, str, nn.Parameter]] = []

    def capture(self, dtype: torch.dtype) -> int:
        """Copies this rank's trained parameters as they are now, and returns the bytes that takes."""
        for module in self._model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad and not is_unmaterialized(parameter):
                    values = parameter.detach()
                    # Only a module that is saved whole and is also tied gets sharded.
                    values = values.full_tensor().to(dtype) if isinstance(values, DTensor) else values.clone()
                    self._slots.append((module, name, nn.Parameter(values, requires_grad=False)))
        return sum(frozen.nbytes for _, _, frozen in self._slots)

    @contextmanager
    def in_place(self) -> Iterator[nn.Module]:
        """The model with the copy. Its own parameters stay untouched, since an update may be under way."""
        trained = [module._parameters[name] for module, name, _ in self._slots]
        for module, name, frozen in self._slots:
            module._parameters[name] = frozen
        try:
            yield self._model
        finally:
            for (module, name, _), parameter in zip(self._slots, trained, strict=True):
                module._parameters[name] = parameter


def add_adapters(model: Any, lora: Lora, settings: StepSettings) -> Adapters:
    require_supported("peft")
    from peft import LoraConfig, get_peft_model

    if lora.start:
        return load_adapters(model, lora.start, trainable=True)
    projections, banks = _find_targets(model, lora.targets, settings)
    # PEFT copies only modules, so the last word of a parameter's name does not count.
    owners = (f"{name.rpartition('.')[0]}." for name, _ in model.named_parameters(remove_duplicate=False))
    require_known("additional_target", lora.whole_modules, owners)
    if banks:
        _require_expert_adapters("lora_target", ", or use lora_target: all, which leaves the experts out")
    if banks and lora.dora:
        raise TigonError(
            "use_dora cannot adapt routed experts. Turn it off, or take them out of lora_target."
        )
    for name, module in model.named_modules():
        is_block = not isinstance(getattr(module, "weight", None), Tensor)
        if name.endswith(lora.whole_modules) and is_block and "merger" not in name:
            raise TigonError(
                f"additional_target: {name} holds other modules. Name those, such as norm or lm_head."
            )
    # PEFT would take a bare name of a dense MLP's projection to mean the experts too.
    stand_ins = [f"experts.{name}" for name in _BANKS_OF_TARGET] if _has_experts(model) else []
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,  # type: ignore[arg-type]
        # PEFT refuses dropout beside experts, whose deltas it builds whole. The layers get theirs below.
        lora_dropout=0.0 if banks else lora.dropout,
        use_rslora=lora.rank_stabilized,
        use_dora=lora.dora,
        target_modules=_shortest_names(projections, [*dict(model.named_modules()), *stand_ins]),
        target_parameters=sorted({f"mlp.experts.{bank}" for bank in banks}) or None,
        modules_to_save=list(lora.whole_modules) or None,
    )
    try:
        with model.device, warnings.catch_warnings():
            warnings.filterwarnings("ignore", _TIED_WARNING)
            peft_model = get_peft_model(model, config, autocast_adapter_dtype=False)
    except (TypeError, ValueError) as error:
        raise TigonError(f"PEFT cannot add these adapters: {error}") from error
    for layer in filter(is_lora, model.modules()) if banks and lora.dropout else ():
        layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    return Adapters(peft_model, _notes(model, lora, banks))


def whole_weights(lora: Lora) -> tuple[str, ...]:
    """The modules and parameters that PEFT copies or overwrites as it adds the adapters."""
    if not lora.start:
        return lora.whole_modules
    return tuple(
        plain_name(k.removeprefix(_KEY_PREFIX)) for k in stored_keys(lora.start) if ".lora_" not in k
    )


def quantizing(method: object) -> tuple[int | None, tuple[str, ...]]:
    """The bits of the frozen weights, and the modules that are left out."""
    if isinstance(method, Lora) and method.base_bits:
        return method.base_bits, whole_weights(method)
    return None, ()


def stored_keys(folder: Path) -> list[str]:
    """The keys in an adapter's file. An adapter that cannot be used is refused."""
    place = f"adapter_name_or_path: {folder}"
    for name in (CONFIG_FILE, WEIGHT_FILE):
        if not (folder / name).is_file():
            raise TigonError(f"{place} has no {name}. Give a LoRA adapter's folder.")
    described = read_json_object(folder / CONFIG_FILE)
    if described.get("init_lora_weights", True) not in _PLAIN_STARTS or described.get("layer_replication"):
        raise TigonError(
            f"{place} changes the model under it, by init_lora_weights or layer_replication. "
            "Merge it with PEFT's merge_and_unload, and use the result as the model."
        )
    if (kind := described.get("peft_type")) != "LORA":
        raise TigonError(f"{place} holds a {kind} adapter, and only LoRA is supported.")
    try:
        keys = list(safe_open(folder / WEIGHT_FILE, "pt").keys())
    except (OSError, SafetensorError) as error:
        raise TigonError(f"{place}: {WEIGHT_FILE} is damaged ({error}). Copy it again.") from error
    if any(".experts." in key and ".lora_" in key for key in keys):
        _require_expert_adapters(place)
    # Where a bank is square, older factors would load without complaint. PEFT names itself from 0.18 on.
    writer = str(described.get("peft_version") or "0.17 or earlier")
    if release_of(writer) < _EXPERTS_SINCE and any(map(_BANK_FACTOR.search, keys)):
        raise TigonError(
            f"{place} was saved by PEFT {writer}, whose adapters on routed experts later releases misread. "
            "Merge it there with merge_and_unload, and use the result as the model."
        )
    return keys


def _require_expert_adapters(place: str, other_advice: str = "") -> None:
    if (found := installed_version("peft")) and release_of(found) < _EXPERTS_SINCE:
        raise TigonError(
            f"{place} adapts routed experts, which needs PEFT 0.19.1 or later, but {found} is installed. "
            f"Run pip install 'peft>=0.19.1'{other_advice}."
        )


def load_adapters(model: Any, folder: Path, *, trainable: bool) -> Adapters:
    require_supported("peft")
    from peft import PeftModel

    place, stored = f"adapter_name_or_path: {folder}", stored_keys(folder)
    advice = "Use the model that it was trained on."
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _TIED_WARNING)
            warnings.filterwarnings("error", ".*missing adapter keys")
            peft_model = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device="cpu")
    except Exception as error:  # PEFT lets each library's own errors through.
        cause = " ".join(str(error).split())[:300]
        raise TigonError(f"{place} does not fit this model ({cause}). {advice}") from error
    parameters = dict(model.named_parameters(remove_duplicate=False))
    carried = {key: name for key in stored if (name := key.removeprefix(_KEY_PREFIX)) in parameters}
    notes = [f"LoRA goes on from {folder}"]
    config: Any = peft_model.peft_config["default"]
    if config.bias != "none" or config.trainable_token_indices:
        notes.append("its biases and single tokens are kept as they are, and do not train")
    adapters = Adapters(peft_model, notes, carried)
    # PEFT skips factors that it has no place for. Older adapters name each expert, and are converted.
    known = adapters.names
    banks = {name.partition(".experts.")[0] for name in known if ".experts." in name}
    unused = {name for name in stored if name not in known and name.partition(".experts.")[0] not in banks}
    if unused := {name for name in unused if ".lora_" in name}:
        raise TigonError(f"{place} does not fit this model, which has no {min(unused)}. {advice}")
    return adapters


def _find_targets(
    model: nn.Module, targets: Iterable[str], settings: StepSettings
) -> tuple[set[str], set[str]]:
    """The full names of the projections, and the banks of experts."""
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    open_linears = [name for name in linears if not part_of(name, settings).frozen]
    projections: set[str] = set()
    banks: set[str] = set()
    for target in targets:
        words = [target]
        if target == "all":
            # As in LLaMA-Factory, the projector is not asked, but may share a name with the tower's MLPs.
            asked = (name for name in open_linears if part_of(name, settings).name != "projector")
            words = [name.rpartition(".")[2] for name in asked if name != "lm_head"]
        ends = tuple({f".{word}" for word in words})
        found = {name for name in open_linears if f".{name}".endswith(ends)}
        reaches_experts = _has_experts(model) and not settings.freeze_language_model
        found_banks = _BANKS_OF_TARGET.get(target, ()) if reaches_experts else ()
        if not found and not found_banks:
            known = {name.rpartition(".")[2] for name in open_linears} | (
                {"experts"} if reaches_experts else set()
            )
            frozen = target == "all" or any(f".{name}".endswith(ends) for name in linears)
            cause = "is only in parts that the freeze_* keys hold fixed" if frozen else "is not in this model"
            advice = f"Choose from {', '.join(sorted(known))}" if known else "Unfreeze a part"
            if target == "embed_tokens":
                cause, advice = "is no projection", "Put it in additional_target"
            raise TigonError(f"lora_target: {target} {cause}. {advice}.")
        projections |= found
        banks.update(found_banks)
    return projections, banks


def _shortest_names(chosen: set[str], modules: Iterable[str]) -> list[str]:
    """The fewest last words of each name that match nothing else, since servers read such names best."""
    others = [f".{name}" for name in modules if name not in chosen]
    endings: set[str] = set()
    for name in chosen:
        words = name.split(".")
        candidates = (".".join(words[first:]) for first in reversed(range(len(words))))
        endings.add(
            next(e for e in candidates if e in endings or not any(o.endswith(f".{e}") for o in others))
        )
    return sorted(endings)


def _has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def _notes(model: nn.Module, lora: Lora, banks: set[str]) -> list[str]:
    notes = [f"LoRA has rank {lora.rank}, alpha {lora.alpha:g} and dropout {lora.dropout:g}"]
    if _has_experts(model) and not banks:
        notes.append("the routed experts have no adapters; add experts to lora_target to give them some")
    recurrent = [module for name, module in model.named_modules() if ".linear_attn." in name]
    if recurrent and not any(map(is_lora, recurrent)):
        notes.append("the linear attention layers have no adapters; add in_proj_qkv and out_proj for some")
    if _GATE_UP in banks:
        notes.append("an expert's gate and up projections are one matrix, with one adapter")
    return notes
