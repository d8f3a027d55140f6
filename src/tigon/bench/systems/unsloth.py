"""Unsloth, on the LoRA workloads."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedModel

from tigon.bench.optional import import_peer
from tigon.bench.results import UNSLOTH
from tigon.bench.systems.base import Setting
from tigon.bench.systems.stock import Stock
from tigon.bench.weights import empty_model, fill_randomly
from tigon.bench.workloads import Case
from tigon.errors import TigonError
from tigon.models.families import spec_of

_PAD, _END = "<pad>", "<|endoftext|>"
_WORDS = (_PAD, _END, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")


class Unsloth(Stock):
    """A model from Unsloth's loader, which compiles its layers, its adapters and its loss."""

    name = UNSLOTH

    def settings(self, case: Case) -> list[Setting]:
        # Its compiled code is slow to launch, so padded batches beat many short samples.
        return [Setting()]

    def model(self, case: Case, device: torch.device) -> PreTrainedModel:
        if case.workload.lora is None:
            raise TigonError("it is timed only with LoRA")
        loader = import_peer("unsloth", "unsloth").FastModel
        shapes = (sample for step in case.step_shapes() for batch in step for sample in batch)
        longest = max(sum(turn.tokens for turn in sample) for sample in shapes)
        os.environ["UNSLOTH_WARN_UNINITIALIZED"] = "0"  # Otherwise it refuses a folder that lacks weights.
        with tempfile.TemporaryDirectory() as folder:
            _save_without_weights(empty_model(case.workload.architecture, torch.device("meta")), Path(folder))
            model, _ = loader.from_pretrained(
                folder,
                max_seq_length=longest,
                dtype=torch.bfloat16,
                load_in_4bit=False,
                fix_tokenizer=False,
                use_gradient_checkpointing=False,
            )
        return fill_randomly(model)


def _save_without_weights(model: Any, folder: Path) -> None:
    """Writes the least that the loader accepts: a config, a processor, and one tensor."""
    spec = spec_of(model)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    name = f"{spec.text_path}.{spec.final_norm}.weight"
    weights = {name: torch.ones_like(model.get_parameter(name), device="cpu")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    library: Any = transformers
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(_WORDS)}, _PAD))
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=_PAD, eos_token=_END)
    images = library.Qwen2VLImageProcessor(patch_size=model.config.vision_config.patch_size)
    library.Qwen3VLProcessor(images, tokenizer, library.Qwen3VLVideoProcessor()).save_pretrained(folder)
