"""Differentiable forms of the operators in `torch.ops.tigon`. Tensors are [tokens, width]."""

from tigon.ops import fakes as fakes
from tigon.ops.attention import Boundaries, Rotation, attention, rotary_table, rotate
from tigon.ops.delta import DeltaWeights, delta_rule, delta_step
from tigon.ops.experts import Routing, experts, route
from tigon.ops.forest import Forest
from tigon.ops.fp8 import fakes as fp8_fakes  # noqa: F401
from tigon.ops.function import SaveMode
from tigon.ops.gated_attention import gated_attention
from tigon.ops.gather import Selection, gather_rows, select_rows
from tigon.ops.layer import Block, Layer
from tigon.ops.linear import activation, linear
from tigon.ops.loss import Loss, Targets, linear_cross_entropy, linear_log_probs, select_targets
from tigon.ops.mlp import mlp
from tigon.ops.norm import Norm, add_norm, add_rms_norm, layer_norm, norm, norm_linear, rms_norm
from tigon.ops.segments import Adapter, Segment

__all__ = [
    "Adapter",
    "Block",
    "Boundaries",
    "DeltaWeights",
    "Forest",
    "Layer",
    "Loss",
    "Norm",
    "Rotation",
    "Routing",
    "SaveMode",
    "Segment",
    "Selection",
    "Targets",
    "activation",
    "add_norm",
    "add_rms_norm",
    "attention",
    "delta_rule",
    "delta_step",
    "experts",
    "gated_attention",
    "gather_rows",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "mlp",
    "norm",
    "norm_linear",
    "rms_norm",
    "rotary_table",
    "rotate",
    "route",
    "select_rows",
    "select_targets",
]
