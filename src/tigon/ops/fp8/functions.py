"""The autograd functions that `linear`, `norm_linear` and `mlp` use when their segments are in FP8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.fp8.recipes import Recipe
from tigon.ops.fp8.state import require_fp8
from tigon.ops.function import Function, Gradients, SaveMode
from tigon.ops.library import kernels
from tigon.ops.segments import Segment
from tigon.ops.sinks import Sinks


class Weights(NamedTuple):
    """What the FP8 operators need to know about one projection's weights."""

    copy: Tensor | None
    recipe: Recipe
    train: bool
    have_adapters: bool

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Weights":
        fp8, weights = segments[0].fp8, [segment.weight for segment in segments]
        assert fp8 is not None
        require_fp8(weights[0].device)
        train = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        return cls(fp8.copy_of(weights), fp8.recipe, train, any(segment.adapter for segment in segments))


def in_fp8(segments: Sequence[Segment]) -> bool:
    if len({segment.fp8 and segment.fp8.recipe for segment in segments}) > 1:
        raise TigonError("The weights of one operator must all be in FP8, or none, and in one recipe.")
    return bool(segments) and segments[0].fp8 is not None


class Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weights: Weights,
        lora: list[float],
        *parameters: Tensor | None,
    ) -> Any:
        projection = lora, weights.copy, weights.recipe
        y, *saved = kernels.fp8_linear_forward(x, residual, parameters, *projection, weights.train)
        ctx.save_for_backward(x if weights.have_adapters else None, *saved, *parameters)
        ctx.settings, ctx.shape, ctx.sinks = (*projection, x.shape[-1], x.dtype), x.shape, Sinks(parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, columnwise, amaxes, *parameters = ctx.saved_tensors
        needs_x, needs_residual = ctx.needs_input_grad[:2]
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.fp8_linear_backward(
            grad_y, x, columnwise, amaxes, parameters, *ctx.settings, needs_x, sinks, modes
        )
        grad_residual = grad_y if needs_residual else None
        return grad_x.view(ctx.shape) if needs_x else None, grad_residual, None, None, *returned


class NormLinear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm: tuple[float, str, torch.dtype],
        weights: Weights,
        lora: list[float],
        *parameters: Tensor | None,
    ) -> Any:
        projection = lora, weights.copy, weights.recipe
        y, *saved = kernels.fp8_norm_linear_forward(x, parameters, *projection, *norm, weights.train)
        ctx.save_for_backward(x, *saved, *parameters)
        ctx.settings, ctx.sinks = (*projection, norm[1]), Sinks(parameters)
        return y, x

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_residual: Tensor) -> Gradients:
        x, moments, columnwise, amaxes, *parameters = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.fp8_norm_linear_backward(
            grad_y, grad_residual, x, moments, columnwise, amaxes, parameters, *ctx.settings, sinks, modes
        )
        return grad_x.view_as(x), None, None, None, *returned


class Mlp(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mlp_settings: tuple[Any, ...],
        weights: tuple[Weights, Weights],
        save: SaveMode,
        *parameters: Tensor | None,
    ) -> Any:
        lora, *rest = mlp_settings
        up, down = weights
        ctx.settings = (lora, [up.copy, down.copy], up.recipe, *rest, up.train, down.train)
        ctx.sinks, ctx.count = Sinks(parameters), len(parameters)
        saves = save is SaveMode.PRE_ACTIVATION and any(ctx.needs_input_grad)
        y, saved = x, []
        if save is not SaveMode.INPUT_NO_OUTPUT:
            y, *saved = kernels.fp8_mlp_forward(x, parameters, *ctx.settings, saves, True)
        ctx.save_for_backward(x, *parameters, *(saved if saves else ()))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, *rest = ctx.saved_tensors
        parameters, saved = rest[: ctx.count], rest[ctx.count :]
        saved = saved or kernels.fp8_mlp_forward(x, parameters, *ctx.settings, True, False)[1:]
        lora, copies, recipe, _, *kinds, _, _ = ctx.settings
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.fp8_mlp_backward(
            grad_y, x, saved, parameters, lora, copies, recipe, *kinds, sinks, modes
        )
        return grad_x.view_as(x), None, None, None, *returned
