"""A config's model without weights: what limits its layouts, and what the planner needs to know of it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tigon.checkpoint.load import new_model
from tigon.checkpoint.quantize import mark_weights, require_fused
from tigon.config.step_settings import Lora, StepSettings
from tigon.finetune.lora import add_adapters, quantization_of
from tigon.finetune.param_groups import group_parameters
from tigon.models.families import spec_of
from tigon.models.fp8_gain import break_even_tokens
from tigon.models.locations import Role
from tigon.models.patch.accelerate import accelerate
from tigon.models.patch.adapters import is_lora
from tigon.objectives.registry import objective_of
from tigon.optim.state_size import state_size
from tigon.parallel.layout import LayoutConstraints
from tigon.plan.activations import requested_level, requested_offload
from tigon.plan.inventory import ParameterGroup, count_parameters
from tigon.plan.search import Fp8BreakEven, Method, Training
from tigon.plan.shapes import backward_blocks, model_shape


@dataclass(frozen=True)
class MetaModel:
    """The model that a run would train, built on the meta device with its adapters and frozen parts."""

    model_config: PreTrainedConfig
    settings: StepSettings
    reference: PreTrainedConfig | None = None  # Given only if the reference is a separate model.

    def subject(self, ranks: int) -> LayoutConstraints:
        """Returns what decides which layouts work for this model on that many ranks."""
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
        is_adapted = is_lora(spec_of(self.model_config).head_of(self._model))
        return replace(subject, unsplittable="its lm_head is adapted") if is_adapted else subject

    @property
    def parameters(self) -> int:
        """The number of parameters in the model as published, without adapters."""
        named = self._model.named_parameters()
        return sum(p.numel() for name, p in named if ".lora_" not in name and ".modules_to_save." not in name)

    @property
    def trained_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._model.parameters() if parameter.requires_grad)

    def training(
        self, *, kernel_path: str, emulates_fp8: bool = False, is_balanced: bool = False
    ) -> Training:
        """Returns all that the search needs to know of the model and of how it trains."""
        model, settings, spec = self._model, self.settings, spec_of(self.model_config)
        is_fp32 = settings.precision == "fp32"
        layers, vision_blocks = backward_blocks(model)
        return Training(
            model=model_shape(
                model,
                is_fp32=is_fp32,
                kernel_path=kernel_path,
                emulates_fp8=emulates_fp8,
                drops_unread_rows=settings.drops_unread_rows,
            ),
            is_recurrent=[spec.linear_attention_of(layer) is not None for layer in spec.layers_of(model)],
            parameter_groups=self._parameter_groups,
            method=Method(
                is_balanced=is_balanced,
                cuda_graphs=settings.cuda_graphs and not self._unfused,
                extra_forward_passes=objective_of(settings).no_grad_passes,
                backward_layers=len(layers),
                backward_vision_blocks=len(vision_blocks),
                deepstack_layers=spec.dims(self.model_config).deepstack_layers,
            ),
            mixer_break_even=self._break_even(Role.ATTENTION, Role.LINEAR_ATTENTION),
            mlp_break_even=self._break_even(Role.MLP, Role.EXPERTS),
            optimizer=state_size(torch.float32 if is_fp32 else torch.bfloat16, settings.precision == "bf16"),
            recompute=requested_level(settings.recompute),
            offloads_activations=requested_offload(settings.offload, "activations"),
            offloads_optimizer=requested_offload(settings.offload, "optimizer"),
        )

    def _break_even(self, *roles: Role) -> Fp8BreakEven:
        tokens = partial(break_even_tokens, self._model, spec_of(self.model_config), roles)
        # Under full determinism, a run does not count on copies.
        return Fp8BreakEven(tokens(has_copies=not self.settings.deterministic), tokens(has_copies=False))

    @cached_property
    def _built(self) -> tuple[Any, dict[str, str]]:
        """The model, and the reason for each module that `accelerate` leaves unfused."""
        model = _without_weights(self.model_config)
        bits, unquantized = quantization_of(self.settings.method)
        mark_weights(model, bits, unquantized)
        if isinstance(method := self.settings.method, Lora):
            # The run itself gives any warning that matters, when it adds the real adapters.
            with warnings.catch_warnings(action="ignore"):
                add_adapters(model, method, self.settings)
        report = accelerate(model, precision=self.settings.fp8_recipe if self.settings.fp8 else None)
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
    def _parameter_groups(self) -> list[ParameterGroup]:
        """The parameters that a run holds, its reference model's included."""
        settings, groups = self.settings, count_parameters(self._model)
        if not objective_of(settings).needs_reference:
            return groups
        if settings.reference_has_adapter and not self.reference:
            return groups + [each._replace(trains=False, is_reference=True) for each in groups if each.trains]
        if isinstance(settings.method, Lora) and not self.reference:
            return groups
        accelerate(frozen := _without_weights(self.reference or self.model_config).requires_grad_(False))
        layers = spec_of(self.model_config).dims(self.model_config).layers
        return groups + count_parameters(frozen, as_reference=True, layers=layers)


def _without_weights(config: PreTrainedConfig) -> Any:
    return new_model(config, Path(config.name_or_path or ""), torch.device("meta"), torch.float32)


def _subject_of(model_config: PreTrainedConfig) -> LayoutConstraints:
    spec = spec_of(model_config)
    dims = spec.dims(model_config)
    return LayoutConstraints(
        dims.layers,
        dims.heads,
        dims.kv_heads,
        dims.experts,
        unsplittable="its projections have biases" if spec.has_output_biases(model_config) else None,
        hidden_size=dims.hidden_size,
        deepstack_layers=dims.deepstack_layers,
        linear_key_heads=dims.linear_key_heads,
    )
