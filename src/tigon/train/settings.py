"""What one training step needs to know."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16", "pure_bf16"]


@dataclass(frozen=True)
class StepSettings:
    precision: Precision = "bf16"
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
    gradient_checkpointing: bool = False
    cuda_graphs: bool = True
    deterministic: bool = False
    seed: int = 42
