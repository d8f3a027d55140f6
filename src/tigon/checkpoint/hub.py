"""Finds a pretrained model's folder, locally or on the hub, and reads its config and tokenizer."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from tigon.checkpoint import block_fp8
from tigon.errors import TigonError
from tigon.models.architectures import find_architecture
from tigon.models.families import checked_spec
from tigon.runtime.files import expand_home, read_json_object

# Importing transformers takes seconds, which `tigon export` does without.
if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

PROMPT_FILE = "tigon_prompt.json"
# These are the files that accompany a model's weights.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    PROMPT_FILE,
)
# Saving a tokenizer moves the contents of these side files into others.
LEGACY_TOKENIZER_FILES = ("added_tokens.json", "special_tokens_map.json", "chat_template.json")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def find_model(name_or_path: str, files: Sequence[str], key: str = "model_name_or_path") -> Path:
    """Returns a local folder, or the hub's cached snapshot after downloading `files` into it."""
    local = expand_home(name_or_path)
    if local.is_dir():
        return local
    missing = f"{key}: {name_or_path} is not a folder"
    try:
        return Path(snapshot_download(name_or_path, allow_patterns=list(files)))
    except HFValidationError as error:
        raise TigonError(f"{missing}. Give the folder that holds its {files[0]}.") from error
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        raise TigonError(
            f"{missing}, and fetching it from the Hugging Face hub failed ({first_line(error)}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from error


def model_config_named(name_or_path: str) -> "PreTrainedConfig":
    """Returns a model's config without fetching its tokenizer or weights.

    A built-in architecture needs no network.
    """
    from transformers import AutoConfig

    if not expand_home(name_or_path).is_dir() and (architecture := find_architecture(name_or_path)):
        config: PreTrainedConfig = AutoConfig.for_model(**copy.deepcopy(architecture))
        return config
    return read_model_config(find_model(name_or_path, ("config.json",)))


def read_config_file(folder: Path) -> dict[str, Any]:
    """Returns the contents of a model's config.json."""
    path = folder / "config.json"
    if not path.is_file() and (folder / "adapter_config.json").is_file():
        raise TigonError(
            f"{folder} is an adapter. Give it as adapter_name_or_path, or merge it with tigon export."
        )
    if not path.is_file():
        raise TigonError(f"{folder} has no config.json. Set model_name_or_path to a transformers model.")
    return read_json_object(path)


def read_model_config(folder: Path) -> "PreTrainedConfig":
    """Reads config.json, and refuses a model that Tigon does not support."""
    from transformers import AutoConfig

    is_fp8 = block_fp8.block_shape_of(read_config_file(folder), folder)
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config class validates in its own way.
        raise TigonError(f"transformers cannot read {folder / 'config.json'}: {first_line(error)}") from error
    checked_spec(config)
    if is_fp8:  # The weights are dequantised as they are read.
        delattr(config, block_fp8.CONFIG_KEY)
    return config


def read_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    """Reads a model's tokenizer, with the chat template that the model is served with."""
    from transformers import AutoTokenizer

    # Given no vocabulary, transformers builds an empty tokenizer and does not complain.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise TigonError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a plain Exception.
        raise TigonError(f"Cannot read the tokenizer in {folder}: {first_line(error)}") from error
    # A multimodal model is served with its processor's template, which older releases keep in this file.
    if (processor_template := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json_object(processor_template).get("chat_template")
    return tokenizer


def first_line(error: Exception) -> str:
    """Returns the part of a library's error that fits in one of Tigon's."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
