"""The model that a run starts from: a checkpoint as it is, one with added tokens, or a config alone."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, Qwen2Tokenizer

from tigon.checkpoint.adapter_stack import adapter_names, adapter_with_tokenizer, tokenizer_folder
from tigon.checkpoint.block_fp8 import block_shape_of
from tigon.checkpoint.hub import (
    LEGACY_TOKENIZER_FILES,
    SIDE_FILES,
    WEIGHT_FILES,
    find_model,
    model_config_named,
    read_model_config,
    read_tokenizer,
)
from tigon.checkpoint.prompt_settings import (
    SavedPrompt,
    inherit,
    prompt_to_save,
    read_saved_prompt,
    write_prompt,
)
from tigon.checkpoint.random_init import RandomInit
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.resized_vocab import ResizedVocab, vocabulary_for
from tigon.config.schema import TrainConfig
from tigon.data.encoding import make_encoder
from tigon.data.examples import RowEncoder
from tigon.data.form import DataForm
from tigon.data.templates.named_templates import NAMED_TEMPLATES
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE
from tigon.models.families import spec_of
from tigon.models.spec import ModelSpec
from tigon.runtime.files import expand_home, read_json_object


class StartingPoint:
    """A run's model config, tokenizer and side files, worked out without reading any weights.

    `folder` has the side files that belong with the trained model. `config` has the prompt settings that the
    model or its adapters were trained with, except where the user has set others. `tokenizer` has the chat
    template from before any of those settings were written into it.
    """

    def __init__(self, config: TrainConfig, form: DataForm, resumed: Path | None = None) -> None:
        self.config, self._form = config, form
        if config.is_mock:
            self._start_without_tokenizer()
            return
        self.folder = self.original = find_model(config.model_name_or_path, SIDE_FILES)
        self.model_config = read_model_config(self.folder)
        self.original_vocabulary: int = self.model_config.get_text_config().vocab_size
        # An adapter's tokenizer has the tokens that were added for it.
        names = adapter_names(config.adapter_name_or_path)
        adapter = adapter_with_tokenizer(names)
        tokenizer_source = tokenizer_folder(self.folder, adapter)
        adapters = [find_model(name, SIDE_FILES, "adapter_name_or_path") for name in names]
        earlier = read_saved_prompt([self.folder, *adapters])
        given = config.model_fields_set
        self.config = config = inherit(config, earlier)
        self.tokenizer = _tokenizer_before(earlier, tokenizer_source)
        added = self.tokenizer.add_tokens(list(config.add_tokens or ()))
        added += self.tokenizer.add_tokens(list(config.add_special_tokens or ()), special_tokens=True)
        self.adds_tokens = added > 0
        self.notes = [f"{added} tokens were added"] if added else []
        is_fp8 = block_shape_of(read_json_object(self.folder / "config.json"), self.folder)
        if is_fp8 and not config.quantization_bit:
            self.notes.append("the FP8 weights are held in bf16; under LoRA, quantization_bit: 8 halves that")
        if inherited := sorted(config.model_fields_set - given):
            self.notes.append(f"kept from the model's earlier training: {', '.join(inherited)}")
        if added:
            self.notes += _check_added_rows_train(config, spec_of(self.model_config), adapter)
        may_grow = config.resize_vocab or self.adds_tokens or tokenizer_source != self.folder
        self.grows = may_grow and grow_vocabulary(self.model_config, self.tokenizer)
        if self.grows:
            self.notes.append(f"the vocabulary grows to {self.model_config.get_text_config().vocab_size:,}")
        eos_changed = form is not DataForm.DOCUMENT and _adopt_template_eos(self.tokenizer, config.template)
        if eos_changed:
            self.notes.append(f"the saved tokenizer's eos_token becomes {self.tokenizer.eos_token}")
        prompt = prompt_to_save(config, form, earlier, resumed)
        if prompt or added or eos_changed or self.grows or tokenizer_source != self.folder:
            self.folder = _edited_side_files(self, self.folder, self.model_config, self.tokenizer, prompt)

    def _start_without_tokenizer(self) -> None:
        """Starts a run on mock data, which needs no tokenizer. A built-in architecture needs no network."""
        config, name = self.config, self.config.model_name_or_path
        if config.train_from_scratch and not expand_home(name).is_dir():
            self.folder, self.model_config = _temporary_folder(self), model_config_named(name)
            self.model_config.save_pretrained(self.folder)
        else:
            self.folder = find_model(name, SIDE_FILES)
            self.model_config = read_model_config(self.folder)
        dims = spec_of(self.model_config).dims(self.model_config)
        if config.force_router_balance and not dims.experts:
            raise TigonError(f"force_router_balance needs experts, and {name} has none. Set it to false.")
        self.original, self.original_vocabulary = self.folder, dims.vocab_size
        self.tokenizer = Qwen2Tokenizer()  # It is empty.
        self.adds_tokens, self.grows, self.notes = False, False, []

    def make_encoder(self) -> RowEncoder:
        """Builds the encoder that turns rows into this model's inputs."""
        return make_encoder(self.config, self._form, self.folder, self.model_config, self.tokenizer)

    def weights(self, device: torch.device) -> Checkpoint:
        """Returns the starting weights, which are read or generated only as they are loaded."""
        config = self.config
        if config.train_from_scratch:
            dtype = torch.float32 if config.step_precision == "fp32" else torch.bfloat16
            return RandomInit(self.model_config, self.folder, dtype, device, config.seed, self)
        checkpoint = Checkpoint(find_model(self.config.model_name_or_path, WEIGHT_FILES))
        if self.folder == self.original:
            return checkpoint
        return resized(checkpoint, self.folder, self.model_config, self)


def with_adapter_files(source: Checkpoint, adapters: Sequence[Path]) -> Checkpoint:
    """Returns the model with its adapters' added tokens and prompt settings, as an export needs them."""
    tokenizer_source = tokenizer_folder(source.folder, adapter_with_tokenizer(list(map(str, adapters))))
    prompt = read_saved_prompt([source.folder, *adapters])
    if tokenizer_source == source.folder and not prompt:
        return source
    config, tokenizer = read_model_config(source.folder), _tokenizer_before(prompt, tokenizer_source)
    if tokenizer_source != source.folder:
        grow_vocabulary(config, tokenizer)
    return resized(
        source, _edited_side_files(source, source.folder, config, tokenizer, prompt), config, source
    )


def resized(base: Checkpoint, folder: Path, config: PreTrainedConfig, owner: object = None) -> Checkpoint:
    """Returns the checkpoint with the config's vocabulary, and with the side files in `folder`."""
    return ResizedVocab(base, folder, spec_of(config), config.get_text_config().vocab_size, owner)


def _tokenizer_before(saved: SavedPrompt | None, folder: Path) -> PreTrainedTokenizerBase:
    """Reads a tokenizer, with the chat template that it had before `saved` was written into it."""
    tokenizer = read_tokenizer(folder)
    if saved and saved.own_template:
        tokenizer.chat_template = saved.own_template
    return tokenizer


def _check_added_rows_train(config: TrainConfig, spec: ModelSpec, adapter: Path | None) -> list[str]:
    """Refuses a run in which the embeddings of added tokens would stay frozen.

    If the user has chosen the modules that train, it only returns a note.
    """
    both = f"{spec.embedding},{spec.head}"
    chosen: Any = config.additional_target if config.finetuning_type == "lora" else None
    if adapter:
        name = adapter_names(config.adapter_name_or_path)[-1]
        folder = find_model(name, (CONFIG_FILE,), "adapter_name_or_path")
        chosen = read_json_object(folder / CONFIG_FILE).get("modules_to_save")
        advice = f"Merge {name} into the model with tigon export, and train a new adapter on that"
    elif config.finetuning_type == "freeze":
        chosen, advice = config.freeze_extra_modules, f"Set freeze_extra_modules: {both}"
    elif chosen:
        advice = f"To learn them, add {both} to additional_target"
    else:
        return []
    if any(module.endswith((spec.embedding, spec.head)) for module in chosen or ()):
        return []
    message = f"the added tokens' rows in the embedding and the head are frozen. {advice}"
    if adapter or not chosen:
        raise TigonError(f"add_tokens: {message}.")
    return [message]


def _adopt_template_eos(tokenizer: PreTrainedTokenizerBase, template: str | None) -> bool:
    """Makes the named template's end token the tokenizer's EOS, and returns whether that changed it."""
    layout = NAMED_TEMPLATES.get(template or "")
    if (
        not layout
        or tokenizer.eos_token == layout.end_token
        or layout.end_token not in tokenizer.get_added_vocab()
    ):
        return False
    tokenizer.eos_token = layout.end_token
    return True


def grow_vocabulary(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Raises the config's `vocab_size` to cover the tokenizer, and returns whether it had to."""
    text = config.get_text_config()
    before, text.vocab_size = text.vocab_size, vocabulary_for(len(tokenizer), text.vocab_size)
    return bool(text.vocab_size > before)


def _temporary_folder(owner: object) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tigon-"))
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


def _edited_side_files(
    owner: object,
    folder: Path,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    prompt: SavedPrompt | None = None,
) -> Path:
    """Returns a temporary copy of the side files with this tokenizer, vocabulary and prompt settings.

    The copy lasts as long as `owner`.
    """
    copy = _temporary_folder(owner)
    for name in SIDE_FILES:
        if (folder / name).is_file() and name not in LEGACY_TOKENIZER_FILES:
            shutil.copyfile(folder / name, copy / name)
    tokenizer.save_pretrained(copy)
    stored: Any = read_json_object(folder / "config.json")
    stored.get("text_config", stored)["vocab_size"] = config.get_text_config().vocab_size
    (copy / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
    if (path := copy / "generation_config.json").is_file() and tokenizer.eos_token_id is not None:
        generation: Any = read_json_object(path)
        eos_ids = generation.get("eos_token_id")
        eos_ids = [
            tokenizer.eos_token_id,
            *(eos_ids if isinstance(eos_ids, list) else [] if eos_ids is None else [eos_ids]),
        ]
        path.write_text(
            json.dumps(generation | {"eos_token_id": list(dict.fromkeys(eos_ids))}, indent=2) + "\n"
        )
    if prompt:
        write_prompt(copy, prompt, tokenizer.chat_template, config)
    return copy
