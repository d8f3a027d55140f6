"""Liger, together with the fastest kernels for the layers that it leaves slow."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tigon.bench.optional import import_peer
from tigon.bench.results import LIGER_FLA, LIGER_SONICMOE
from tigon.bench.systems.liger import Liger
from tigon.bench.weights import model_config
from tigon.bench.workloads import Case
from tigon.errors import TigonError
from tigon.models.families import spec_of


class LigerWithSonicMoe(Liger):
    """Liger, with SonicMoE's kernels for the experts."""

    name = LIGER_SONICMOE
    patches_swiglu = False  # That switch would also replace the experts.

    def model(self, case: Case, device: torch.device) -> PreTrainedModel:
        if not spec_of(model_config(case.workload.architecture)).has_experts:
            raise TigonError("it is timed only on models with experts")
        package = import_peer("sonicmoe", "sonic-moe")
        # transformers would download its own copy of these kernels from the hub.
        adapter: Any = importlib.import_module("transformers.integrations.sonicmoe")
        experts = torch.compiler.disable(package.moe_general_routing_inputs)
        adapter._SONICMOE = adapter.SonicMoE(package.enums.ActivationType, experts)
        model = super().model(case, device)
        for config in (model.config, model.config.get_text_config()):
            config._experts_implementation_internal = "sonicmoe"
        return model


class LigerWithFla(Liger):
    """Liger, with flash-linear-attention's delta rule, convolution and gated norm."""

    name = LIGER_FLA

    def model(self, case: Case, device: torch.device) -> PreTrainedModel:
        if not spec_of(model_config(case.workload.architecture)).has_linear_attention:
            raise TigonError("it is timed only on models with the delta rule")
        # FLA refuses Triton before 3.7.1 on Hopper, which miscompiles its tiles of 64. Heads of 128, which
        # every workload has, do not use those.
        _fla("ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True
        model = super().model(case, device)
        # transformers finds FLA's delta rule by itself, but not these two.
        modeling: Any = importlib.import_module(type(model).__module__)
        modeling.causal_conv1d_fn = _convolve
        spec = spec_of(model)
        for block in filter(None, map(spec.linear_attention_of, spec.layers_of(model))):
            type(block.norm).forward = _gated_norm
        return model


def _fla(module: str) -> Any:
    return import_peer(f"fla.{module}", "flash-linear-attention")


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    """transformers puts the channels before the tokens, and FLA after them."""
    convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    return convolve(x.mT, weight, bias, activation=options.get("activation"))[0].mT


def _gated_norm(self: Any, x: Tensor, gate: Tensor) -> Any:
    normalize = importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated
    return normalize(x, gate, self.weight, None, "swish", eps=self.variance_epsilon)
