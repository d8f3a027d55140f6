"""The training loop of stock transformers, which `tigon profile` and `tigon bench` compare Tigon with."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tigon.config.step_settings import Lora, StepSettings
from tigon.finetune.lora import Adapters, add_adapters
from tigon.finetune.param_groups import group_parameters


class StepOutput(NamedTuple):
    """A step's loss, and its gradient norm before clipping."""

    loss: Tensor
    grad_norm: Tensor


def attention_backends(shapes_repeat: bool) -> list[SDPBackend]:
    """Returns SDPA's backends in order of preference. cuDNN is the fastest, but plans for each new length."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return [SDPBackend.CUDNN_ATTENTION, *others] if shapes_repeat else others


def prepare_stock_model(model: Any, settings: StepSettings, checkpointing: bool) -> Adapters | None:
    """Adds adapters, freezes and casts as `settings` say, in place. Returns the adapters, if any."""
    method = settings.method
    adapters = add_adapters(model, method, settings) if isinstance(method, Lora) else None
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        # The hook that this removes would send a backward pass through a frozen vision tower.
        model.disable_input_require_grads()
    group_parameters(model.train(), settings)
    for parameter in model.parameters():
        in_fp32 = settings.precision == "fp32" or (settings.precision == "bf16" and parameter.requires_grad)
        parameter.data = parameter.data.to(torch.float32 if in_fp32 else torch.bfloat16)
    return adapters


class StockLoop:
    """Gradient accumulation, clipping and torch's fused AdamW. The loop reads nothing back from the GPU."""

    def __init__(
        self,
        model: Any,
        settings: StepSettings,
        device: torch.device,
        *,
        checkpointing: bool,
        shapes_repeat: bool,
    ) -> None:
        self._settings, self._device = settings, device
        self._attention = attention_backends(shapes_repeat)
        self.adapters = prepare_stock_model(model, settings, checkpointing)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.trained, lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, forward_passes: Iterable[Callable[[], Tensor]]) -> StepOutput:
        """Takes one optimizer step. Each forward pass returns its micro-batch's share of the step's loss."""
        total = torch.zeros((), device=self._device)
        autocasts = self._settings.precision == "bf16"
        with sdpa_kernel(self._attention, set_priority=True):
            for forward in forward_passes:
                with torch.autocast(self._device.type, torch.bfloat16, enabled=autocasts):
                    loss = forward()
                # With the language model frozen, a batch without images reaches nothing that trains.
                if loss.requires_grad:
                    loss.backward()
                total += loss.detach()
        grad_norm = torch.nn.utils.clip_grad_norm_(self.trained, self._settings.max_grad_norm or torch.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return StepOutput(total, grad_norm)
