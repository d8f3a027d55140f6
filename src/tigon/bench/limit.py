"""The benchmarks' limit, which is the roofline of an H100 whatever GPU they run on."""

from transformers import PreTrainedModel

from tigon.bench.samples import counts_of
from tigon.bench.workloads import Precision, StepShape
from tigon.metrics.flops import FlopCounter
from tigon.profile.roofline import Rates, Roofline
from tigon.runtime.gpus import find_gpu

H100_RATES = Rates.listed(find_gpu("h100"))


class Limit:
    """The least time in which an H100 could take a step of a model, as it is frozen now."""

    def __init__(self, model: PreTrainedModel, precision: Precision) -> None:
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self._roofline = Roofline(H100_RATES, FlopCounter(model, limit=True), trained, precision == "bf16")
        self._config = model.config

    def seconds(self, step: StepShape) -> float:
        return sum(self._roofline.seconds(counts_of(batch, self._config) for batch in step).values())
