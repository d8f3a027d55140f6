"""Liger's functions and losses for Tigon's families, under Liger's own signatures."""

# ruff: noqa: E402
from tigon.versions import require_supported

require_supported()

from tigon.liger.cross_entropy import LigerFusedLinearCrossEntropyLoss
from tigon.liger.dpo import LigerFusedLinearDPOLoss
from tigon.liger.grpo import LigerFusedLinearGRPOLoss
from tigon.liger.patching import (
    apply_liger_kernel_to_llama,
    apply_liger_kernel_to_qwen3,
    apply_liger_kernel_to_qwen3_5,
    apply_liger_kernel_to_qwen3_5_moe,
    apply_liger_kernel_to_qwen3_moe,
    apply_liger_kernel_to_qwen3_vl,
    apply_liger_kernel_to_qwen3_vl_moe,
)

__all__ = [
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "apply_liger_kernel_to_llama",
    "apply_liger_kernel_to_qwen3",
    "apply_liger_kernel_to_qwen3_5",
    "apply_liger_kernel_to_qwen3_5_moe",
    "apply_liger_kernel_to_qwen3_moe",
    "apply_liger_kernel_to_qwen3_vl",
    "apply_liger_kernel_to_qwen3_vl_moe",
]
