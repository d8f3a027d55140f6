"""The model that a run starts from: a checkpoint as it is, with added tokens, or a config alone."""

import filecmp
import json
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, Qwen2Tokenizer

from tigon.checkpoint.adapter_stack import adapter_names, adapter_with_tokenizer
from tigon.checkpoint.block_fp8 import block_shape_of
from tigon.checkpoint.hub import (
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
from tigon.config.schema import TrainConfig
from tigon.data.encoding import make_encoder
from tigon.data.examples import RowEncoder
from tigon.data.form import DataForm
from tigon.data.templates.named_templates import LAYOUTS
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE
from tigon.runtime.files import expand_home, read_json_object

_VOCABULARY_STEP = 64
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_REPLACED_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
)  # By a saved tokenizer.
_ROW_PER_TOKEN = ("embed_tokens.weight", "lm_head.weight")


class StartingPoint:
    """Making one reads no weights. Its `folder` has the side files that belong with the trained model.

    Its `config` has the prompt settings that the model or its adapters were trained with, except where the
    user has set others. Its `tokenizer` has the chat template from before any of them were written in.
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
        own = tokenizer_folder(self.folder, adapter)
        adapters = [find_model(name, SIDE_FILES, "adapter_name_or_path") for name in names]
        earlier = read_saved_prompt([self.folder, *adapters])
        given = config.model_fields_set
        self.config = config = inherit(config, earlier)
        self.tokenizer = _tokenizer_before(earlier, own)
        added = self.tokenizer.add_tokens(list(config.add_tokens or ()))
        added += self.tokenizer.add_tokens(list(config.add_special_tokens or ()), special_tokens=True)
        self.adds_tokens = added > 0
        self.notes = [f"{added} tokens were added"] if added else []
        if (
            block_shape_of(read_json_object(self.folder / "config.json"), self.folder)
            and not config.quantization_bit
        ):
            self.notes.append("the FP8 weights are held in bf16; under LoRA, quantization_bit: 8 halves that")
        if inherited := sorted(config.model_fields_set - given):
            self.notes.append(f"kept from the model's earlier training: {', '.join(inherited)}")
        if added:
            self.notes += _check_rows_train(config, adapter)
        self.grows = (config.resize_vocab or bool(added) or own != self.folder) and grow(
            self.model_config, self.tokenizer
        )
        if self.grows:
            self.notes.append(f"the vocabulary grows to {self.model_config.get_text_config().vocab_size:,}")
        ends_anew = form is not DataForm.DOCUMENT and _end_as_template_does(self.tokenizer, config.template)
        if ends_anew:
            self.notes.append(f"the saved tokenizer's eos_token becomes {self.tokenizer.eos_token}")
        prompt = prompt_to_save(config, form, earlier, resumed)
        if prompt or added or ends_anew or self.grows or own != self.folder:
            self.folder = side_files(self, self.folder, self.model_config, self.tokenizer, prompt)

    def _start_without_tokenizer(self) -> None:
        """Mock data needs none, so from scratch a built-in shape needs no network."""
        config, name = self.config, self.config.model_name_or_path
        if config.train_from_scratch and not expand_home(name).is_dir():
            self.folder, self.model_config = _folder_of(self), model_config_named(name)
            self.model_config.save_pretrained(self.folder)
        else:
            self.folder = find_model(name, SIDE_FILES)
            self.model_config = read_model_config(self.folder)
        text = self.model_config.get_text_config()
        if config.force_router_balance and not getattr(text, "num_experts", 0):
            raise TigonError(f"force_router_balance needs experts, and {name} has none. Set it to false.")
        self.original, self.original_vocabulary, self.tokenizer = (
            self.folder,
            text.vocab_size,
            Qwen2Tokenizer(),
        )
        self.adds_tokens, self.grows, self.notes = False, False, []

    def make_encoder(self) -> RowEncoder:
        """Builds the encoder that turns rows into this model's inputs."""
        return make_encoder(self.config, self._form, self.folder, self.model_config, self.tokenizer)

    def weights(self, device: torch.device) -> Checkpoint:
        config = self.config
        if config.train_from_scratch:
            dtype = torch.float32 if config.step_precision == "fp32" else torch.bfloat16
            return RandomInit(self.model_config, self.folder, dtype, device, config.seed, self)
        checkpoint = Checkpoint(find_model(self.config.model_name_or_path, WEIGHT_FILES))
        return (
            checkpoint
            if self.folder == self.original
            else ResizedVocab(checkpoint, self.folder, self.model_config, self)
        )


def tokenizer_folder(model: Path, adapter: Path | None) -> Path:
    """The adapter's, if it has a tokenizer that differs from the model's."""
    if adapter is None or not (adapter / "tokenizer.json").is_file():
        return model
    names = [name for name in _TOKENIZER_FILES if (adapter / name).is_file()]
    return adapter if any(filecmp.cmpfiles(model, adapter, names, shallow=False)[1:]) else model


def with_adapter_files(source: Checkpoint, adapters: Sequence[Path]) -> Checkpoint:
    """The model with its adapters' added tokens and prompt settings, as a merged export needs them."""
    own = tokenizer_folder(source.folder, adapter_with_tokenizer(list(map(str, adapters))))
    prompt = read_saved_prompt([source.folder, *adapters])
    if own == source.folder and not prompt:
        return source
    config, tokenizer = read_model_config(source.folder), _tokenizer_before(prompt, own)
    if own != source.folder:
        grow(config, tokenizer)
    return ResizedVocab(source, side_files(source, source.folder, config, tokenizer, prompt), config, source)


def _tokenizer_before(saved: SavedPrompt | None, folder: Path) -> PreTrainedTokenizerBase:
    """The folder's tokenizer, with the chat template that it had before `saved` was written into it."""
    tokenizer = read_tokenizer(folder)
    if saved and saved.own_template:
        tokenizer.chat_template = saved.own_template
    return tokenizer


def _check_rows_train(config: TrainConfig, adapter: Path | None) -> list[str]:
    """Those of added tokens. Where the user has chosen the modules that train, a note is enough."""
    chosen: Any = config.additional_target if config.finetuning_type == "lora" else None
    if adapter:
        name = adapter_names(config.adapter_name_or_path)[-1]
        folder = find_model(name, (CONFIG_FILE,), "adapter_name_or_path")
        chosen = read_json_object(folder / CONFIG_FILE).get("modules_to_save")
        advice = f"Merge {name} into the model with tigon export, and train a new adapter on that"
    elif config.finetuning_type == "freeze":
        chosen, advice = config.freeze_extra_modules, "Set freeze_extra_modules: embed_tokens,lm_head"
    elif chosen:
        advice = "To learn them, add embed_tokens,lm_head to additional_target"
    else:
        return []
    if any(module.endswith(("embed_tokens", "lm_head")) for module in chosen or ()):
        return []
    message = f"the added tokens' rows in the embedding and the head are frozen. {advice}"
    if adapter or not chosen:
        raise TigonError(f"add_tokens: {message}.")
    return [message]


def _end_as_template_does(tokenizer: PreTrainedTokenizerBase, template: str | None) -> bool:
    layout = LAYOUTS.get(template or "")
    if (
        not layout
        or tokenizer.eos_token == layout.end_token
        or layout.end_token not in tokenizer.get_added_vocab()
    ):
        return False
    tokenizer.eos_token = layout.end_token
    return True


def grow(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Makes room for every token, and says whether it had to."""
    text = config.get_text_config()
    if len(tokenizer) <= text.vocab_size:
        return False
    text.vocab_size = -(-len(tokenizer) // _VOCABULARY_STEP) * _VOCABULARY_STEP
    return True


def _folder_of(owner: object) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tigon-"))
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


def side_files(
    owner: object,
    folder: Path,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    prompt: SavedPrompt | None = None,
) -> Path:
    """A copy with this tokenizer, vocabulary and prompt settings, which lasts as long as its owner."""
    copy = _folder_of(owner)
    for name in SIDE_FILES:
        if (folder / name).is_file() and name not in _REPLACED_FILES:
            shutil.copyfile(folder / name, copy / name)
    tokenizer.save_pretrained(copy)
    stored: Any = read_json_object(folder / "config.json")
    stored.get("text_config", stored)["vocab_size"] = config.get_text_config().vocab_size
    (copy / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
    if (path := copy / "generation_config.json").is_file() and tokenizer.eos_token_id is not None:
        generation: Any = read_json_object(path)
        ends = generation.get("eos_token_id")
        ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [] if ends is None else [ends])]
        path.write_text(json.dumps(generation | {"eos_token_id": list(dict.fromkeys(ends))}, indent=2) + "\n")
    if prompt:
        write_prompt(copy, prompt, tokenizer.chat_template, config)
    return copy


class ResizedVocab(Checkpoint):
    """A checkpoint beside other side files, with rows for a larger vocabulary."""

    def __init__(self, base: Checkpoint, folder: Path, config: PreTrainedConfig, owner: object) -> None:
        self._base, self.folder, self._owner = base, folder, owner
        self.tensors = dict(base.tensors)
        for name, stored in base.tensors.items():
            if name.endswith(_ROW_PER_TOKEN):
                rows = max(stored.shape[0], config.get_text_config().vocab_size)
                self.tensors[name] = replace(stored, shape=torch.Size([rows, *stored.shape[1:]]))

    def read(self, name: str) -> torch.Tensor:
        old = self._base.read(name)
        if old.shape == self.tensors[name].shape:
            return old
        # Near the mean, and the same at each reading, also of a tied weight under its other name.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(self.tensors[name].shape[0] - len(old), old.shape[1], generator=generator)
        new = old.mean(0, dtype=torch.float32) + noise / old.shape[1] ** 0.5
        return torch.cat([old, new.to(old.dtype)])
