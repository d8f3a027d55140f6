"""Cases for norms, activations, projections and MLPs: random inputs, Tigon's call and the reference's."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.fp8.state import Fp8State
from tigon.ops.linear import Activation
from tigon.reference import plain
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import EPS, adapter_of, lora_factors, normal


def _norm_parameters(device: torch.device, dtype: torch.dtype, width: int, bias: bool) -> Tensors:
    parameters = {"weight": normal(device, dtype, width, scale=0.3, mean=1.0)}
    return parameters | ({"bias": normal(device, dtype, width)} if bias else {})


def _projection(
    device: torch.device,
    dtype: torch.dtype,
    in_features: int,
    widths: Sequence[int],
    biases: Sequence[int],
    ranks: Sequence[int] = (),
) -> Tensors:
    parameters = {}
    for i, (width, rank) in enumerate(zip_longest(widths, ranks)):
        parameters[f"weight{i}"] = normal(device, dtype, width, in_features, scale=in_features**-0.5)
        if i in biases:
            parameters[f"bias{i}"] = normal(device, dtype, width)
        parameters |= lora_factors(device, dtype, i, in_features, width, rank)
    return parameters


def _segments(parameters: Tensors, fp8: Fp8State | None) -> list[ops.Segment]:
    count = sum(name.startswith("weight") for name in parameters)
    return [
        ops.Segment(parameters[f"weight{i}"], parameters.get(f"bias{i}"), adapter_of(parameters, i), fp8)
        for i in range(count)
    ]


def _norm(weight: Tensor, centered: bool, bias: Tensor | None) -> ops.Norm:
    return ops.Norm(weight, EPS, "layer" if centered else "rms", bias)


def norm_from_one_case(device: torch.device, dtype: torch.dtype, rows: int, width: int) -> Case:
    def ours(x: Tensor, delta: Tensor, weight: Tensor) -> Tensors:
        y, total = ops.add_norm(x, delta, ops.Norm(weight, EPS, "rms_from_one"))
        return {"y": y, "sum": total}

    def reference(x: Tensor, delta: Tensor, weight: Tensor) -> Tensors:
        return {"y": plain.rms_norm_from_one(x + delta, weight, EPS), "sum": x + delta}

    inputs = {name: normal(device, dtype, rows, width, mean=0.5) for name in ("x", "delta")}
    return Case(ours, reference, inputs | {"weight": normal(device, dtype, width, scale=0.3)}, ("weight",))


def norm_case(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    width: int,
    *,
    centered: bool = False,
    bias: bool = False,
    adds: bool = False,
) -> Case:
    def ours(x: Tensor, weight: Tensor, bias: Tensor | None = None, delta: Tensor | None = None) -> Tensors:
        if delta is not None and centered:
            y, total = ops.add_norm(x, delta, _norm(weight, centered, bias))
        elif delta is not None:
            y, total = ops.add_rms_norm(x, delta, weight, EPS)
        else:
            return {"y": ops.layer_norm(x, weight, bias, EPS) if centered else ops.rms_norm(x, weight, EPS)}
        return {"y": y, "sum": total}

    def reference(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, delta: Tensor | None = None
    ) -> Tensors:
        if delta is None:
            return {"y": plain.norm(x, weight, EPS, centered, bias)}
        total = x + delta
        return {"y": plain.norm(total, weight, EPS, centered, bias).to(delta.dtype), "sum": total}

    inputs = {"x": normal(device, dtype, rows, width, mean=0.5)}
    if adds:
        inputs["delta"] = normal(device, dtype, rows, width)
    parameters = _norm_parameters(device, dtype, width, bias)
    return Case(ours, reference, inputs | parameters, tuple(parameters))


def norm_linear_case(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    in_features: int,
    widths: Sequence[int],
    *,
    centered: bool = False,
    biases: Sequence[int] = (),
    ranks: Sequence[int] = (),
    fp8: Fp8State | None = None,
) -> Case:
    def ours(x: Tensor, weight: Tensor, bias: Tensor | None = None, **projection: Tensor) -> Tensors:
        y, residual = ops.norm_linear(x, _norm(weight, centered, bias), _segments(projection, fp8))
        return {"y": y, "residual": residual}

    def reference(x: Tensor, weight: Tensor, bias: Tensor | None = None, **projection: Tensor) -> Tensors:
        y = plain.linear(plain.norm(x, weight, EPS, centered, bias), _segments(projection, fp8))
        return {"y": y, "residual": x.clone()}

    parameters = _norm_parameters(device, dtype, in_features, centered)
    parameters |= _projection(device, dtype, in_features, widths, biases, ranks)
    inputs = {"x": normal(device, dtype, rows, in_features, mean=0.5)}
    return Case(ours, reference, inputs | parameters, tuple(parameters), bool(fp8))


def _activation_input(
    device: torch.device, dtype: torch.dtype, rows: int, width: int, kind: Activation
) -> Tensor:
    return normal(device, dtype, rows, 2 * width if kind.endswith("glu") else width, scale=2.0)


def activation_case(
    device: torch.device, dtype: torch.dtype, rows: int, width: int, kind: Activation
) -> Case:
    return Case(
        lambda x: {"y": ops.activation(x, kind)},
        lambda x: {"y": plain.activation(x, kind)},
        {"x": _activation_input(device, dtype, rows, width, kind)},
    )


def scaled_activation_case(device: torch.device, dtype: torch.dtype, rows: int, width: int) -> Case:
    return Case(
        lambda x, gates: {"y": ops.activation(x, "swiglu", gates.float())},
        lambda x, gates: {"y": plain.activation(x, "swiglu") * gates},
        {
            "x": _activation_input(device, dtype, rows, width, "swiglu"),
            "gates": normal(device, dtype, rows, 1),
        },
    )


def linear_case(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    in_features: int,
    widths: Sequence[int],
    *,
    before: Activation = "none",
    biases: Sequence[int] = (),
    adds: bool = False,
    ranks: Sequence[int] = (),
    fp8: Fp8State | None = None,
) -> Case:
    def call(
        linear: Callable[..., Tensor], x: Tensor, residual: Tensor | None = None, **projection: Tensor
    ) -> Tensors:
        return {"y": linear(x, _segments(projection, fp8), before=before, residual=residual)}

    inputs = {"x": _activation_input(device, dtype, rows, in_features, before)}
    if adds:
        inputs["residual"] = normal(device, dtype, rows, sum(widths))
    parameters = _projection(device, dtype, in_features, widths, biases, ranks)
    return Case(
        partial(call, ops.linear),
        partial(call, plain.linear),
        inputs | parameters,
        tuple(parameters),
        bool(fp8) and before != "none",
    )


def mlp_case(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    width: int,
    inner: int,
    kind: Activation,
    *,
    vision: bool = False,
    rank: int = 0,
    save: ops.SaveMode = ops.SaveMode.PRE_ACTIVATION,
    fp8: Fp8State | None = None,
) -> Case:
    """Builds an MLP case. With `vision`, the block uses LayerNorm and has biases."""

    def ours(
        x: Tensor,
        weight: Tensor,
        down: Tensor,
        bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **up: Tensor,
    ) -> Tensors:
        norm = _norm(weight, vision, bias)
        return {
            "y": ops.mlp(
                x,
                norm,
                _segments(up, fp8),
                kind,
                ops.Segment(down, down_bias, adapter_of(up, "_down"), fp8),
                save,
            )
        }

    def reference(
        x: Tensor,
        weight: Tensor,
        down: Tensor,
        bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **up: Tensor,
    ) -> Tensors:
        pre_activation = plain.linear(plain.norm(x, weight, EPS, vision, bias), _segments(up, fp8))
        last = ops.Segment(down, down_bias, adapter_of(up, "_down"), fp8)
        return {"y": plain.linear(pre_activation, [last], before=kind, residual=x)}

    widths = (inner, inner) if kind.endswith("glu") else (inner,)
    parameters = _norm_parameters(device, dtype, width, vision)
    parameters |= _projection(
        device, dtype, width, widths, range(len(widths)) if vision else (), [rank] * len(widths)
    )
    parameters |= lora_factors(device, dtype, "_down", inner, width, rank)
    parameters["down"] = normal(device, dtype, width, inner, scale=inner**-0.5)
    if vision:
        parameters["down_bias"] = normal(device, dtype, width)
    return Case(
        ours, reference, {"x": normal(device, dtype, rows, width)} | parameters, tuple(parameters), bool(fp8)
    )
