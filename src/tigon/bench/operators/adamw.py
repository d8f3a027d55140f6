"""Gradient clipping and AdamW, as a rate of the bytes that they must move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from tigon.bench.architectures import with_text_layers
from tigon.bench.operators.problem import BF16_BYTES, Call, Implementation, Problem, normal
from tigon.bench.results import OURS
from tigon.bench.weights import empty_model
from tigon.bench.workloads import SEED
from tigon.models.architectures import LLAMA_3_2_1B, QWEN3_VL_30B_A3B, Architecture
from tigon.models.families import spec_of
from tigon.optim.adamw import AdamW
from tigon.optim.state_size import state_size

_LEARNING_RATE = 1e-5
_WEIGHT_DECAY = 0.1
_BETAS = (0.9, 0.999)
_EPSILON = 1e-8
_MAX_GRAD_NORM = 1.0


def problems(device: torch.device) -> Iterator[Problem]:
    few_large = _parameter_shapes(with_text_layers(QWEN3_VL_30B_A3B, 1))
    many_small = _parameter_shapes(LLAMA_3_2_1B)
    for shapes in (few_large, many_small):
        for master_weights in (False, True):
            yield problem(shapes, master_weights, device)


def problem(shapes: Sequence[Sequence[int]], master_weights: bool, device: torch.device) -> Problem:
    """Returns the problem of one update of parameters with these shapes."""

    def parameters(dtype: torch.dtype) -> list[nn.Parameter]:
        return [nn.Parameter(normal(*shape, device=device, std=0.02).to(dtype)) for shape in shapes]

    def ours() -> Call:
        optimizer = AdamW(
            [(parameter, _LEARNING_RATE, _WEIGHT_DECAY) for parameter in parameters(torch.bfloat16)],
            master_weights=master_weights,
            betas=_BETAS,
            epsilon=_EPSILON,
            max_grad_norm=_MAX_GRAD_NORM,
            seed=SEED,
        )
        # In training the backward kernels write these buffers, so no copy from `.grad` is timed.
        for gradient in optimizer.gradients:
            gradient.tensor.normal_()

        def step() -> torch.Tensor:
            for gradient in optimizer.gradients:
                gradient.written = True
            return optimizer.step()

        return step

    def fused_by_torch() -> Call:
        """torch's master weights are plain fp32 parameters, with no bf16 copy to write."""
        trained = parameters(torch.float32 if master_weights else torch.bfloat16)
        for parameter in trained:
            parameter.grad = torch.randn_like(parameter)
        optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, _BETAS, _EPSILON, _WEIGHT_DECAY, fused=True)

        def step() -> torch.Tensor:
            grad_norm = nn.utils.clip_grad_norm_(trained, _MAX_GRAD_NORM)
            optimizer.step()
            return grad_norm

        return step

    count = sum(torch.Size(shape).numel() for shape in shapes)
    return Problem(
        f"clip + AdamW, {'fp32 masters' if master_weights else 'pure bf16'}",
        f"{count / 1e6:,.0f}M parameters in {len(shapes)} tensors",
        [Implementation(OURS, ours), Implementation("torch", fused_by_torch)],
        input_bytes=count * BF16_BYTES,
        bytes_moved=count * state_size(torch.bfloat16, master_weights).update_traffic,
    )


def _parameter_shapes(architecture: Architecture) -> list[torch.Size]:
    """Returns the shapes of the parameters in a model's text layers."""
    model = empty_model(architecture, torch.device("meta"))
    return [parameter.shape for parameter in spec_of(model).layers_of(model).parameters()]
