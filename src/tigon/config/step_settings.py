"""The settings that a training step needs, apart from the rest of a run's config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

Precision = Literal["fp32", "bf16", "pure_bf16"]
RecomputeSetting = Literal["auto", "none", "mlp", "products", "layer"]
OffloadSetting = Literal["auto", "none", "activations", "optimizer", "all"]
PreferenceLoss = Literal["sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"]
Correction = Literal["none", "token", "sequence"]


@dataclass(frozen=True)
class Lora:
    """The settings of `finetuning_type: lora`."""

    targets: tuple[str, ...] = ("all",)
    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    rank_stabilized: bool = False
    dora: bool = False
    b_rate_factor: float = 1.0  # LoRA+ multiplies the learning rate of the B matrices by this.
    whole_modules: tuple[str, ...] = ()  # These are trained in full, and saved with the adapter.
    start: Path | None = None  # An adapter to continue, which then decides all but the learning rates.
    base_bits: int | None = None  # The frozen weights are quantised to this many bits.
    start_is_in_reference: bool = True  # If false, the reference is the model without that adapter.


@dataclass(frozen=True)
class LastLayers:
    """The settings of `finetuning_type: freeze`, which trains only some layers."""

    count: int = 2  # A negative count selects the first layers.
    modules: tuple[str, ...] = ("all",)
    extra_modules: tuple[str, ...] = ()


class StepObjective(Protocol):
    """The part of `tigon.objectives.base.Objective` that the packages below `objectives` may ask."""

    @property
    def needs_reference(self) -> bool: ...


@dataclass(frozen=True)
class StepSettings:
    """What trains, for which objective, with which optimizer, and how memory may be saved."""

    method: Lora | LastLayers | None = None  # None is full fine-tuning.
    objective: StepObjective | None = None  # None is supervised fine-tuning. Read it with `objective_of`.
    precision: Precision = "bf16"
    fp8: bool = False  # This is for the GEMMs. `precision` still says how weights and optimizer are stored.
    fp8_recipe: Literal["fp8", "mxfp8"] = "fp8"  # How those GEMMs' operands are scaled.
    learning_rate: float = 5e-5
    vision_lr: float | None = None
    merger_lr: float | None = None
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    label_smoothing: float = 0.0
    moe_aux_loss_coef: float = 0.0
    freeze_vision_tower: bool = True
    freeze_multi_modal_projector: bool = True
    # The deepstack mergers belong to the tower, as in LLaMA-Factory, unless this moves them.
    deepstack_is_projector: bool = False
    freeze_language_model: bool = False
    recompute: RecomputeSetting = "auto"
    offload: OffloadSetting = "auto"
    prefers_host_optimizer: bool = False  # With `offload: auto`, this offloads it even if it would fit.
    cuda_graphs: bool = True
    share_prefixes: bool = True
    deterministic: bool = False
    seed: int = 42

    @property
    def drops_unread_rows(self) -> bool:
        """Whether the last layer may compute only the labelled rows after its mixer."""
        # The balance loss reads all rows. A CUDA graph computes them all, so leaving some out elsewhere would
        # change the last bits, and dropout's masks, which follow each row's place.
        has_dropout = isinstance(self.method, Lora) and self.method.dropout > 0
        return not (self.moe_aux_loss_coef or self.deterministic or has_dropout)

    @property
    def reference_has_adapter(self) -> bool:
        """Whether a reference that shares the model's frozen weights needs a frozen copy of the adapter."""
        lora = self.method
        continues_adapter = isinstance(lora, Lora) and bool(lora.start) and lora.start_is_in_reference
        return continues_adapter and self.objective is not None and self.objective.needs_reference
