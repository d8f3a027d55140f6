"""Liger's functions and losses for Tigon's families, under Liger's own signatures."""

# ruff: noqa: E402
from tigon.versions import require_supported

require_supported()

from tigon.liger.cross_entropy import LigerFusedLinearCrossEntropyLoss
from tigon.liger.dpo import LigerFusedLinearDPOLoss
from tigon.liger.grpo import LigerFusedLinearGRPOLoss
from tigon.liger.kto import LigerFusedLinearKTOLoss
from tigon.liger.patching import APPLIERS
from tigon.liger.reference_free import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)

# Each family has an `apply_liger_kernel_to_` function, which also covers the family's text-only form.
_FUNCTIONS = {
    f"apply_liger_kernel_to_{model_type}": apply
    for model_type, apply in APPLIERS.items()
    if not model_type.endswith("_text")
}
globals().update(_FUNCTIONS)

__all__ = [
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
]
__all__ += _FUNCTIONS
