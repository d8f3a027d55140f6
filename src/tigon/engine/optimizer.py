"""Builds a step's optimizer from its settings."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tigon.config.step_settings import StepSettings
from tigon.engine.local_model import LocalModel
from tigon.engine.numerics import has_master_weights
from tigon.finetune.param_groups import ParameterGroup
from tigon.optim.adamw import AdamW
from tigon.optim.cpu_offload import OffloadedAdamW


def build_optimizer(
    local: LocalModel,
    groups: Sequence[ParameterGroup],
    settings: StepSettings,
    blocks: Sequence[nn.Module],
    *,
    offloads: bool,
) -> AdamW:
    """AdamW over what this rank trains. An offloaded update goes through the `blocks` in their order."""
    rates = {name: group.learning_rate for group in groups for name in group.parameters}
    parameters = [
        (p, rates[name], settings.weight_decay if p.dim() > 1 else 0.0) for name, p in local.trained.items()
    ]
    options: dict[str, Any] = {
        "master_weights": has_master_weights(settings),
        "betas": (settings.adam_beta1, settings.adam_beta2),
        "epsilon": settings.adam_epsilon,
        "max_grad_norm": settings.max_grad_norm,
        "seed": settings.seed,
        "initial_masters": local.initial_masters,
        "gradients": local.gradients,
    }
    optimizer = (
        OffloadedAdamW(parameters, blocks=blocks, **options)
        if offloads and parameters
        else AdamW(parameters, **options)
    )
    local.initial_masters.clear()  # The optimizer has taken what it needs, and activations need the memory.
    return optimizer
