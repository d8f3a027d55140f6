"""The least time in which an H100 could take a step."""

from __future__ import annotations

from transformers import PreTrainedModel

from tigon.bench.samples import counts_of
from tigon.bench.workloads import Precision, StepShape
from tigon.metrics.flops import FlopCounter

# What an H100 80GB HBM3 sustains on a large bf16 product and on a copy.
SUSTAINED_FLOPS = 705e12
SUSTAINED_BYTES_PER_SECOND = 3e12

# Clipping reads the gradient. The update reads it again, and reads and writes the weight and two moments.
# With master weights all four are fp32.
OPTIMIZER_BYTES_PER_PARAMETER: dict[Precision, int] = {"pure_bf16": 2 * 2 + 6 * 2, "bf16": 2 * 4 + 6 * 4}


class Limit:
    """Necessary FLOPs at the sustained rate, plus the optimizer's bytes at the speed of a copy."""

    def __init__(self, model: PreTrainedModel, precision: Precision) -> None:
        self._count_flops = FlopCounter(model, limit=True)
        self._config = model.config
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self._optimizer_bytes = trained * OPTIMIZER_BYTES_PER_PARAMETER[precision]

    def seconds(self, step: StepShape) -> float:
        counts = counts_of([sample for micro_batch in step for sample in micro_batch], self._config)
        arithmetic_seconds = self._count_flops(counts) / SUSTAINED_FLOPS
        optimizer_seconds = self._optimizer_bytes / SUSTAINED_BYTES_PER_SECOND
        return arithmetic_seconds + optimizer_seconds
