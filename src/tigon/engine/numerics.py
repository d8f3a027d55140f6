"""The dtypes that a step's settings imply, and the global switches of torch that they set."""

import torch

from tigon.config.step_settings import StepSettings
from tigon.ops.fp8.state import require_fp8


def compute_dtype(settings: StepSettings) -> torch.dtype:
    """The dtype of the weights and activations in the forward and backward pass."""
    return torch.float32 if settings.precision == "fp32" else torch.bfloat16


def has_master_weights(settings: StepSettings) -> bool:
    """Whether the optimizer updates fp32 master weights, of which the model has a bf16 rounding."""
    return settings.precision == "bf16"


def configure_numerics(settings: StepSettings, device: torch.device) -> None:
    """Refuses a precision that the device lacks, and sets torch's switches for the whole process."""
    if settings.fp8:
        require_fp8(device)
    # By default cuBLAS may round the partial sums of a split-K GEMM to bf16.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if settings.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
