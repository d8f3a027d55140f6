"""Chooses and loads the reference model that DPO and GRPO's KL term compare the trained model with."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig

from tigon.checkpoint.adapter_stack import adapter_names, find_adapter
from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config
from tigon.checkpoint.merge import merged
from tigon.checkpoint.provenance import BASE_FILE, BaseRecord, find_base
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.starting_point import StartingPoint, grow_vocabulary, resized
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import Lora
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE, whole_weights
from tigon.models.architectures import find_architecture
from tigon.models.families import spec_of
from tigon.runtime.files import expand_home

# These keys decide how images are cut into patches, and which position embedding each patch gets.
_PATCH_KEYS = "in_channels patch_size temporal_patch_size spatial_merge_size num_position_embeddings"


@dataclass(frozen=True)
class Reference:
    """The names of a reference model and of its adapters."""

    model: str
    adapters: tuple[str, ...]
    is_separate: bool = False  # Otherwise it shares the frozen weights of the model that trains.


def reference_of(config: TrainConfig, without_adapter: bool = False) -> Reference:
    """Returns the reference of a run whose objective needs one.

    By default that is the model as the run starts, or with `without_adapter` the model under the adapter that
    trains.
    """
    model, own = config.model_name_or_path, tuple(adapter_names(config.adapter_name_or_path))
    if not (config.ref_model or config.ref_model_adapters):
        return Reference(model, own[:-1] if without_adapter else own)
    named, adapters = config.ref_model or model, tuple(adapter_names(config.ref_model_adapters))
    if config.ref_model and (folder := _adapter_folder(named)):
        if not (base := find_base(folder, expand_home(model))):
            raise TigonError(
                f"ref_model: the adapter {named} does not name its model. Set ref_model to that model, and "
                "ref_model_adapters to the adapter."
            )
        named, adapters = base, (named, *adapters)
    is_shared = (
        config.finetuning_type == "lora"
        and _resolved(named, *adapters) in (_resolved(model, *own), _resolved(model, *own[:-1]))
        and ((bool(own) and len(adapters) == len(own)) or _disabling_restores_the_model(config, own))
    )
    return Reference(named, adapters, is_separate=not is_shared)


def reference_config(reference: Reference | None, start: StartingPoint) -> PreTrainedConfig | None:
    """Returns the config of a separately loaded reference, after checking that it takes the same inputs."""
    if not (reference and reference.is_separate):
        return None
    folder = find_model(reference.model, SIDE_FILES, "ref_model")
    own, model_config = read_model_config(folder), start.model_config
    if start.grows and own.get_text_config().vocab_size == start.original_vocabulary:
        grow_vocabulary(own, start.tokenizer)
    if len({(c.get_text_config().vocab_size, spec_of(c).multimodal) for c in (own, model_config)}) > 1:
        raise TigonError(
            f"ref_model: {folder} has another vocabulary or kind of input than the model that trains."
        )
    for key in _PATCH_KEYS.split() if spec_of(own).multimodal else ():
        in_reference, in_policy = (
            getattr(spec_of(each).vision_config(each), key) for each in (own, model_config)
        )
        if in_reference != in_policy:
            raise TigonError(
                f"ref_model: {folder} has a {key} of {in_reference}, and the model that trains has "
                f"{in_policy}. Both read the same patches, so choose a reference that agrees."
            )
    return own


def reference_weights(stack: BaseRecord, own: PreTrainedConfig) -> Checkpoint:
    """Returns a separate reference's weights, resized to its vocabulary and with its adapters merged."""
    folder = find_model(stack.model.name, (*SIDE_FILES, *WEIGHT_FILES), "ref_model")
    has_grown = read_model_config(folder).get_text_config().vocab_size < own.get_text_config().vocab_size
    source = resized(Checkpoint(folder), folder, own) if has_grown else Checkpoint(folder)
    return merged(source, own, stack.adapters)


def first_release_fingerprint(checkpoint: Checkpoint) -> str:
    """Returns the first release's fingerprint of a reference, which samples a few of its matrices."""
    names = sorted(name for name, t in checkpoint.tensors.items() if ".layers." in name and len(t.shape) == 2)
    digest = hashlib.sha256()
    for name in names[:: 1 + len(names) // 16]:
        digest.update(checkpoint.read(name)[:16].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _adapter_folder(name: str) -> Path | None:
    if not expand_home(name).is_dir() and find_architecture(name):  # `tigon plan` needs no hub for these.
        return None
    folder = find_model(name, ("config.json", CONFIG_FILE, BASE_FILE), "ref_model")
    return folder if (folder / CONFIG_FILE).is_file() and not (folder / "config.json").is_file() else None


def _resolved(*names: str) -> list[Path | str]:
    return [path.resolve() if (path := expand_home(name)).is_dir() else name for name in names]


def _disabling_restores_the_model(config: TrainConfig, own: tuple[str, ...]) -> bool:
    """Returns whether turning the adapter off gives exactly the named reference.

    It does not if the model is quantised, or if the adapter's file overwrites whole weights.
    """
    return not config.quantization_bit and not (own and whole_weights(Lora(start=find_adapter(own[-1]))))
