"""A config's model without weights: what limits its layouts, and what the planner needs to know of it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tigon.checkpoint.load import new_model
from tigon.checkpoint.quantize import mark_weights, require_fused
from tigon.config.step_settings import Lora, StepSettings
from tigon.finetune.lora import add_adapters, quantizing
from tigon.finetune.param_groups import group_parameters
from tigon.models.patch.accelerate import accelerate
from tigon.models.patch.adapters import is_lora
from tigon.models.spec import injected_layers
from tigon.parallel.layout import Subject
from tigon.plan.activations import asked_level, asked_offload
from tigon.plan.inventory import Weights, weights_of
from tigon.plan.search import Method, Training
from tigon.plan.shapes import model_shape, reached_blocks, text_of


@dataclass(frozen=True)
class MetaModel:
    model_config: PreTrainedConfig
    settings: StepSettings
    reference: PreTrainedConfig | None = None  # if it is another model

    def subject(self, ranks: int) -> Subject:
        subject = _subject_of(self.model_config)
        if self.reference:
            subject = replace(subject, reference=_subject_of(self.reference))
        if ranks == 1 or not isinstance(self.settings.method, Lora):
            return subject
        # Only PEFT knows which layers its adapters become.
        for name, reason in self._unfused.items():
            return replace(subject, unshardable=f"its adapter leaves {name} unfused ({reason})")
        if self.settings.method.base_bits:
            return replace(subject, unsplittable="its weights are quantised")
        is_adapted = is_lora(self._model.lm_head)
        return replace(subject, unsplittable="its lm_head is adapted") if is_adapted else subject

    @property
    def parameters(self) -> int:
        """Of the model as published, with no adapter."""
        named = self._model.named_parameters()
        return sum(p.numel() for name, p in named if ".lora_" not in name and ".modules_to_save." not in name)

    @property
    def trained_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._model.parameters() if parameter.requires_grad)

    def training(self, *, on_hopper: bool, is_mxfp8: bool = False, is_balanced: bool = False) -> Training:
        model, settings = self._model, self.settings
        layers, vision = text_of(model).layers, getattr(self.model_config, "vision_config", None)
        is_fp32 = settings.precision == "fp32"
        reached_layers, reached_vision = reached_blocks(model)
        method = Method(
            settings.precision == "bf16",
            is_mxfp8,
            is_balanced,
            settings.cuda_graphs and not self._unfused,
            settings.needs_reference + bool(settings.policy and settings.policy.needs_old),
            len(reached_layers),
            len(reached_vision),
            injected_layers(self.model_config),
        )
        return Training(
            model_shape(model, layers, vision.depth if vision else 0, is_fp32=is_fp32, on_hopper=on_hopper),
            [hasattr(layer, "linear_attn") for layer in layers],
            self._weights,
            method,
            asked_level(settings.recompute),
            asked_offload(settings.offload, "activations"),
            asked_offload(settings.offload, "optimizer"),
        )

    @cached_property
    def _built(self) -> tuple[Any, dict[str, str]]:
        model = _without_weights(self.model_config)
        bits, whole = quantizing(self.settings.method)
        mark_weights(model, bits, whole)
        if isinstance(method := self.settings.method, Lora):
            with warnings.catch_warnings(
                action="ignore"
            ):  # The real ones will give any warning that matters.
                add_adapters(model, method, self.settings)
        report = accelerate(model, precision="fp8" if self.settings.fp8 else None)
        if bits:
            require_fused(report)
        group_parameters(model, self.settings)
        return model, dict(report.skipped)

    @property
    def _model(self) -> Any:
        return self._built[0]

    @property
    def _unfused(self) -> dict[str, str]:
        return self._built[1]

    @cached_property
    def _weights(self) -> list[Weights]:
        weights = weights_of(self._model)
        if self.settings.reference_has_adapter and not self.reference:
            return weights + [
                each._replace(trains=False, is_reference=True) for each in weights if each.trains
            ]
        if not self.settings.needs_reference or (
            isinstance(self.settings.method, Lora) and not self.reference
        ):
            return weights
        accelerate(frozen := _without_weights(self.reference or self.model_config).requires_grad_(False))
        return weights + weights_of(frozen, as_reference=True, layers=len(text_of(self._model).layers))


def _without_weights(config: PreTrainedConfig) -> Any:
    return new_model(config, Path(config.name_or_path or ""), torch.device("meta"), torch.float32)


def _subject_of(model_config: PreTrainedConfig) -> Subject:
    text: Any = model_config.get_text_config()
    has_biases = getattr(text, "attention_bias", False) or getattr(text, "mlp_bias", False)
    return Subject(
        text.num_hidden_layers,
        text.num_attention_heads,
        text.num_key_value_heads,
        getattr(text, "num_experts", 0),
        unsplittable="its projections have biases" if has_biases else None,
        width=text.hidden_size,
        injections=injected_layers(model_config),
        recurrent_heads=getattr(text, "linear_num_key_heads", 0),
    )
