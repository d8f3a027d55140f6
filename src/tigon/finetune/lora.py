"""Adds LoRA adapters to a model, or loads saved ones. They are PEFT's own layers, in PEFT's format."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from tigon.config.step_settings import Lora, StepSettings
from tigon.errors import TigonError
from tigon.finetune.lora_targets import Targets, find_targets, find_whole_modules, modules_with_role
from tigon.models.locations import Role
from tigon.models.patch.adapters import is_lora, plain_name
from tigon.models.spec import EXPERT_WEIGHTS
from tigon.parallel.shards import is_unmaterialized
from tigon.runtime.files import read_json_object
from tigon.versions import installed_version, release_of, require_supported

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILE = "adapter_model.safetensors"
SCALE_KEYS = ("lora_alpha", "use_rslora", "alpha_pattern")
KEY_PREFIX = "base_model.model."

_SUPPORTED_INITS = (True, False, "gaussian", "orthogonal", "eva")
_EXPERT_FACTOR_KEY = re.compile(r"\.experts\.(base_layer\.)?lora_")
_TIED_WARNING = ".*tie_word_embeddings"  # This warning concerns merging, which `tigon export` gets right.
_EXPERTS_SINCE = (0, 19, 1)  # Earlier releases of PEFT store the factors of the experts' transposes.


@dataclass
class Adapters:
    """A model's LoRA adapters, and what it takes to save them."""

    peft_model: Any  # This wraps the model, which PEFT has changed in place.
    notes: list[str]
    # These frozen weights came in a loaded adapter's file, and must be saved with it again. See `names`.
    carried: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def names(self) -> dict[str, str]:
        """Maps each key in PEFT's file to the model's name for that parameter."""
        from peft import get_peft_model_state_dict

        by_address = {p.data_ptr(): name for name, p in self.peft_model.get_base_model().named_parameters()}
        stored = get_peft_model_state_dict(self.peft_model, save_embedding_layers=False)
        return {**self.carried, **{key: by_address[tensor.data_ptr()] for key, tensor in stored.items()}}

    @property
    def identity(self) -> dict[str, object]:
        """The settings that a resumed run must share with its checkpoint, beyond the tensors' shapes."""
        config = self.peft_model.peft_config["default"]
        return {
            "the adapter's scale": {key: getattr(config, key) for key in SCALE_KEYS},
            "the number of frozen weights in the adapter": len(self.carried),
        }

    @contextmanager
    def disabled(self) -> Iterator[nn.Module]:
        """Yields the model with its adapters off. PEFT's own switch would inspect every layer each time."""
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            yield self.peft_model.get_base_model()
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)

    def stop_dropout(self) -> None:
        """Removes the adapters' dropout."""
        for layer in filter(is_lora, self._layers):
            layer.lora_dropout["default"] = nn.Identity()

    @cached_property
    def _layers(self) -> list[Any]:
        modules = self.peft_model.get_base_model().modules()
        return [
            m for m in modules if type(m).__module__.startswith("peft.") and hasattr(m, "enable_adapters")
        ]

    def write_config(self, folder: Path, base_model: str) -> None:
        """Writes adapter_config.json, naming `base_model` as the model to load the adapter onto."""
        config = copy.deepcopy(self.peft_model.peft_config["default"])
        config.inference_mode = True
        config.base_model_name_or_path = base_model
        config.save_pretrained(str(folder))


class FrozenAdapters:
    """A frozen copy of a model's adapters, which serves as a reference without a second set of weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._slots: list[tuple[nn.Module, str, nn.Parameter]] = []

    def capture(self, dtype: torch.dtype) -> int:
        """Copies this rank's trained parameters as they are now, and returns the bytes that takes."""
        from torch.distributed.tensor import DTensor  # The import is slow, and an export needs none of it.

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
        """Yields the model with the copy swapped in.

        Its own parameters, perhaps mid-update, are untouched.
        """
        trained = [module._parameters[name] for module, name, _ in self._slots]
        for module, name, frozen in self._slots:
            module._parameters[name] = frozen
        try:
            yield self._model
        finally:
            for (module, name, _), parameter in zip(self._slots, trained, strict=True):
                module._parameters[name] = parameter


def add_adapters(model: Any, lora: Lora, settings: StepSettings) -> Adapters:
    """Adds new adapters to the model in place, or loads those that `lora.start` names."""
    require_supported("peft")
    from peft import LoraConfig, get_peft_model

    if lora.start:
        return load_adapters(model, lora.start, trainable=True)
    whole_modules = find_whole_modules(model, lora.whole_modules)
    targets = find_targets(model, lora.targets, settings, whole_modules)
    if targets.parameters:
        _require_expert_adapters("lora_target", ", or use lora_target: all, which leaves the experts out")
    if targets.parameters and lora.dora:
        raise TigonError(
            "use_dora cannot adapt routed experts. Turn it off, or take them out of lora_target."
        )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,  # type: ignore[arg-type]
        # PEFT refuses dropout when experts are adapted, so in that case it is added below.
        lora_dropout=0.0 if targets.parameters else lora.dropout,
        use_rslora=lora.rank_stabilized,
        use_dora=lora.dora,
        target_modules=targets.modules,
        target_parameters=targets.parameters or None,
        modules_to_save=whole_modules or None,
    )
    try:
        with model.device, warnings.catch_warnings():
            warnings.filterwarnings("ignore", _TIED_WARNING)
            peft_model = get_peft_model(model, config, autocast_adapter_dtype=False)
    except (TypeError, ValueError) as error:
        raise TigonError(f"PEFT cannot add these adapters: {error}") from error
    if targets.parameters and lora.dropout:
        for layer in filter(is_lora, model.modules()):
            layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    return Adapters(peft_model, _notes(model, lora, targets))


def whole_weights(lora: Lora) -> tuple[str, ...]:
    """Returns the modules and parameters that PEFT copies or overwrites as it adds the adapters."""
    if not lora.start:
        return lora.whole_modules
    return tuple(plain_name(k.removeprefix(KEY_PREFIX)) for k in stored_keys(lora.start) if ".lora_" not in k)


def quantization_of(method: object) -> tuple[int | None, tuple[str, ...]]:
    """Returns the bits that frozen weights are quantised to, if any, and the modules that are exempt."""
    if isinstance(method, Lora) and method.base_bits:
        return method.base_bits, whole_weights(method)
    return None, ()


def stored_keys(folder: Path) -> list[str]:
    """Returns the keys in an adapter's file, and refuses an adapter that Tigon cannot use."""
    where = f"adapter_name_or_path: {folder}"
    for name in (CONFIG_FILE, WEIGHT_FILE):
        if not (folder / name).is_file():
            raise TigonError(f"{where} has no {name}. Give a LoRA adapter's folder.")
    config = read_json_object(folder / CONFIG_FILE)
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITS or config.get("layer_replication"):
        raise TigonError(
            f"{where} changes the model under it, by init_lora_weights or layer_replication. "
            "Merge it with PEFT's merge_and_unload, and use the result as the model."
        )
    if (kind := config.get("peft_type")) != "LORA":
        raise TigonError(f"{where} holds a {kind} adapter, and only LoRA is supported.")
    try:
        keys = list(safe_open(folder / WEIGHT_FILE, "pt").keys())
    except (OSError, SafetensorError) as error:
        raise TigonError(f"{where}: {WEIGHT_FILE} is damaged ({error}). Copy it again.") from error
    if any(".experts." in key and ".lora_" in key for key in keys):
        _require_expert_adapters(where)
    # Older factors of square expert weights would load without complaint. PEFT records its version from 0.18.
    writer = str(config.get("peft_version") or "0.17 or earlier")
    if release_of(writer) < _EXPERTS_SINCE and any(map(_EXPERT_FACTOR_KEY.search, keys)):
        raise TigonError(
            f"{where} was saved by PEFT {writer}, whose adapters on routed experts later releases misread. "
            "Merge it there with merge_and_unload, and use the result as the model."
        )
    return keys


def _require_expert_adapters(where: str, other_advice: str = "") -> None:
    if (found := installed_version("peft")) and release_of(found) < _EXPERTS_SINCE:
        raise TigonError(
            f"{where} adapts routed experts, which needs PEFT 0.19.1 or later, but {found} is installed. "
            f"Run pip install 'peft>=0.19.1'{other_advice}."
        )


def load_adapters(model: Any, folder: Path, *, trainable: bool) -> Adapters:
    """Loads a saved adapter onto the model in place, and refuses one that does not fit it."""
    require_supported("peft")
    from peft import PeftModel

    where, stored = f"adapter_name_or_path: {folder}", stored_keys(folder)
    advice = "Use the model that it was trained on."
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _TIED_WARNING)
            warnings.filterwarnings("error", ".*missing adapter keys")
            peft_model = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device="cpu")
    except Exception as error:  # PEFT lets each library's own errors through.
        cause = " ".join(str(error).split())[:300]
        raise TigonError(f"{where} does not fit this model ({cause}). {advice}") from error
    parameters = dict(model.named_parameters(remove_duplicate=False))
    carried = {key: name for key in stored if (name := key.removeprefix(KEY_PREFIX)) in parameters}
    notes = [f"LoRA continues from {folder}"]
    config: Any = peft_model.peft_config["default"]
    if config.bias != "none" or config.trainable_token_indices:
        notes.append("its biases and single tokens are kept as they are, and do not train")
    adapters = Adapters(peft_model, notes, carried)
    # PEFT ignores factors that match no module. Older adapters name each expert, and PEFT converts those.
    known = adapters.names
    moe_blocks = {name.partition(".experts.")[0] for name in known if ".experts." in name}
    unused = {
        name for name in stored if name not in known and name.partition(".experts.")[0] not in moe_blocks
    }
    if unused := {name for name in unused if ".lora_" in name}:
        raise TigonError(f"{where} does not fit this model, which has no {min(unused)}. {advice}")
    return adapters


def _notes(model: nn.Module, lora: Lora, targets: Targets) -> list[str]:
    notes = [f"LoRA has rank {lora.rank}, alpha {lora.alpha:g} and dropout {lora.dropout:g}"]
    if modules_with_role(model, Role.EXPERTS) and not targets.parameters:
        notes.append("the routed experts have no adapters; add experts to lora_target to give them some")
    linear_attention = modules_with_role(model, Role.LINEAR_ATTENTION)
    if linear_attention and not any(map(is_lora, linear_attention)):
        notes.append("the linear attention layers have no adapters; add in_proj_qkv and out_proj for some")
    gate_up, _ = EXPERT_WEIGHTS
    if any(name.endswith(gate_up) for name in targets.parameters):
        notes.append("an expert's gate and up projections are one matrix, with one adapter")
    return notes
