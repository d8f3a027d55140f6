"""Resolves a stack of adapters on a model, and checks each against the weights that it was trained on."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tigon.checkpoint.fingerprint import fingerprint, model_fingerprint
from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, find_model
from tigon.checkpoint.provenance import BASE_FILE, BaseRecord, WeightsRecord, lineage_of, read_base
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import LastLayers, Lora
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE, SCALE_KEYS, WEIGHT_FILE, stored_keys
from tigon.models.spec import ModelSpec
from tigon.runtime.files import expand_home, read_json_object

_KEY = "adapter_name_or_path"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def adapter_names(names: str | None) -> list[str]:
    """Splits a setting such as `a,b` into names. An existing folder is never split at a comma in its name."""
    if names and expand_home(names).is_dir():
        return [names]
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def find_adapter(name: str, key: str = _KEY) -> Path:
    """Returns an adapter's folder, downloading it if needed. `key` is the setting that errors name."""
    return find_model(name, (CONFIG_FILE, WEIGHT_FILE, BASE_FILE), key)


def finetuning_method(
    config: TrainConfig, spec: ModelSpec, adds_tokens: bool, reference_adapters: Sequence[str] | None
) -> Lora | LastLayers | None:
    """Returns the config's fine-tuning method, completed with the adapter that LoRA continues from, if any.

    `reference_adapters` is None for a run without a reference model.
    """
    if not isinstance(method := config.method, Lora):
        return method
    if names := adapter_names(config.adapter_name_or_path):
        is_in_reference = reference_adapters is None or len(reference_adapters) == len(names)
        return replace(method, start=find_adapter(names[-1]), start_is_in_reference=is_in_reference)
    if adds_tokens and not method.whole_modules:  # Otherwise the new tokens could not be learned.
        return replace(method, whole_modules=(spec.embedding, spec.head))
    return method


def adapter_with_tokenizer(names: Sequence[str]) -> Path | None:
    """Returns the last adapter whose tokenizer has every token that any of the adapters added."""
    folders = [find_model(name, SIDE_FILES, _KEY) for name in names]
    if len(folders) < 2:
        return next(iter(folders), None)
    added = {folder: added_tokens(folder) for folder in folders if (folder / "tokenizer.json").is_file()}
    for folder in reversed(added or folders):
        if all(tokens <= added[folder] for tokens in added.values()):
            return folder
    raise TigonError(
        f"{_KEY}: the tokenizers of {', '.join(map(str, added))} have different added tokens, so these "
        "adapters cannot be combined. Use them one at a time."
    )


def tokenizer_folder(model: Path, adapter: Path | None) -> Path:
    """Returns the adapter's folder if its tokenizer differs from the model's, and else the model's."""
    if adapter is None or not (adapter / "tokenizer.json").is_file():
        return model
    names = [name for name in _TOKENIZER_FILES if (adapter / name).is_file()]
    return adapter if any(filecmp.cmpfiles(model, adapter, names, shallow=False)[1:]) else model


def adapter_fingerprint(folder: Path) -> str:
    """Returns the fingerprint of an adapter's weights and scaling settings."""
    stored_keys(folder)  # This refuses a folder that holds no usable adapter.
    config = read_json_object(folder / CONFIG_FILE)
    return fingerprint([folder / WEIGHT_FILE], [config.get(key) or None for key in SCALE_KEYS])


def checked_stack(
    model: str, adapters: Sequence[str], output_dir: Path, allow_other_base: bool, key: str = _KEY
) -> BaseRecord:
    """Returns the model and its adapters, after checking that each adapter fits the weights below it.

    If an adapter was trained on top of another that the user did not name, that one is inserted before it. An
    adapter may also be stacked on adapters that it was not trained on, which is how two are combined.
    """
    folder = find_model(model, (*WEIGHT_FILES, BASE_FILE))
    model_hash = model_fingerprint(folder)
    stack = BaseRecord(
        model=WeightsRecord.at(model, model_hash, output_dir), model_lineage=lineage_of(folder, model_hash)
    )
    needed_by: dict[str, str] = {}
    for name in adapters:
        adapter = find_adapter(name, key)
        record = read_base(adapter)
        missing = _missing_adapters(record, stack) if record else []
        if record and missing is None and not allow_other_base:
            merged_in = "".join(f" with {each.name} merged in" for each in record.adapters)
            raise TigonError(
                f"{key}: {name} was trained on {record.model.name}{merged_in}, and {model} has other weights "
                f"(fingerprint {model_hash}, not {record.model.fingerprint}). Use the model that it was "
                "trained on, or set allow_other_base: true."
            )
        for needed in missing or ():
            found = needed.find(adapter, adapter_fingerprint)
            if _has_fingerprint(found, needed):
                stack = _with_adapter(stack, WeightsRecord.at(found, needed.fingerprint, output_dir))
                needed_by[needed.fingerprint] = name
            elif not allow_other_base:
                raise TigonError(
                    f"{key}: {name} was trained on top of the adapter {needed.name}, which is gone or has "
                    f"changed. Name that adapter first, as in FOLDER,{name}, or set allow_other_base: true."
                )
        weights = WeightsRecord.at(name, adapter_fingerprint(adapter), output_dir)
        if weights.fingerprint in needed_by:
            later = needed_by[weights.fingerprint]
            raise TigonError(f"{key}: {later} was trained on top of {name}. Name {name} before it.")
        stack = _with_adapter(stack, weights)
    return stack


def _missing_adapters(record: BaseRecord, stack: BaseRecord) -> list[WeightsRecord] | None:
    """Returns the adapters of `record` that `stack` lacks, or None if their models differ."""
    if record.model.fingerprint == stack.model.fingerprint:
        needed = [adapter.fingerprint for adapter in record.adapters]
    elif record.lineage[: len(stack.model_lineage)] == stack.model_lineage:
        needed = list(record.lineage[len(stack.model_lineage) :])
    else:
        return None
    present = {adapter.fingerprint for adapter in stack.adapters}
    known = {adapter.fingerprint: adapter for adapter in record.adapters}
    missing = [each for each in needed if each not in present]
    return [known[each] for each in missing] if known.keys() >= set(missing) else None


def _has_fingerprint(name: str, adapter: WeightsRecord) -> bool:
    try:
        return adapter_fingerprint(find_adapter(name)) == adapter.fingerprint
    except TigonError:
        return False


def _with_adapter(stack: BaseRecord, adapter: WeightsRecord) -> BaseRecord:
    return stack.model_copy(update={"adapters": (*stack.adapters, adapter)})


def added_tokens(folder: Path) -> set[tuple[int, str]]:
    """Returns the id and the text of each token that a folder's tokenizer has beside its vocabulary."""
    tokens = read_json_object(folder / "tokenizer.json").get("added_tokens")
    return {(token["id"], token["content"]) for token in tokens} if isinstance(tokens, list) else set()
