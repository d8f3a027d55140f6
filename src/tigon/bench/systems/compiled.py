"""transformers with `torch.compile` on each layer and on the loss."""

from __future__ import annotations

from typing import Any

import torch
import torch._dynamo.config
import torch.compiler.config
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tigon.bench.results import COMPILED
from tigon.bench.systems.base import Setting, TrainingLoop
from tigon.bench.systems.stock import Stock
from tigon.bench.workloads import Case


class Compiled(Stock):
    """transformers with each layer and the loss compiled."""

    name = COMPILED

    def describe(self, case: Case, setting: Setting) -> str:
        return f"{'dynamic' if case.lengths_vary else 'static'} shapes, {super().describe(case, setting)}"

    def trainer(
        self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device
    ) -> TrainingLoop:
        # A graph bakes in its attention kernel, and neither its guards nor its key on disk say which.
        torch.compiler.reset()
        torch.compiler.config.cache_key_tag = f"fresh_shapes={case.fresh_shapes}"
        # Only lengths vary. With epsilons and scales symbolic too, every graph would be traced twice.
        torch._dynamo.config.specialize_float = True
        _compile_layers(model, dynamic=case.lengths_vary)
        return super().trainer(model, case, setting, device)


def _compile_layers(model: Any, dynamic: bool) -> None:
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=dynamic)
    model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)
