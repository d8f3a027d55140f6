"""What `accelerate` did, and what it left."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tigon.models.fp8 import Coverage, cover, shared_fp8
from tigon.models.patch.adapters import active_copy, is_lora, obstacle
from tigon.models.patch.fallback import customisation
from tigon.models.patch.modules import has_own_hooks, is_patched, is_stock
from tigon.models.spec import Family
from tigon.ops.library import kernel_path

STOCK_DECODING = "; decoding from a cache stays with transformers"
_PATHS = {
    "cpu": "CPU kernels",
    "hopper": "CUDA kernels tuned for Hopper",
    "portable": "portable CUDA kernels",
    "none": "kernels for the device it is moved to",
}
_ATTENTION = {
    "hopper": "Tigon's kernels (PyTorch's variable-length kernel in fp16)",
    "portable": "PyTorch's variable-length kernel (Tigon's own in fp32)",
}

_DELTA_RULE = {
    "hopper": "in chunks on tensor cores in bf16, or else token by token",
    "portable": "token by token",
}


@dataclass(frozen=True)
class Report:
    family: str
    kernels: str
    replaced: dict[str, str]  # part of the model: what runs it now
    skipped: dict[str, str]  # part of the model: why it runs as before

    def __str__(self) -> str:
        lines = [f"Tigon runs this {self.family} model on its {self.kernels}"]
        lines += [f"  replaced {part}: {how}" for part, how in self.replaced.items()]
        parts_by_reason: dict[str, list[str]] = {}
        for part, reason in self.skipped.items():
            parts_by_reason.setdefault(reason, []).append(part)
        for reason, parts in parts_by_reason.items():
            more = f" and {len(parts) - 3} more" if len(parts) > 3 else ""
            lines.append(f"  skipped {', '.join(parts[:3])}{more}: {reason}")
        return "\n".join(lines)


def describe(model: Any, family: Family, device: torch.device | None = None) -> Report:
    """`device` is where it will run, if its weights are elsewhere until then."""
    device = device or model.device
    path = kernel_path(device) if device.type in ("cpu", "cuda") else "none"
    replaced = {
        "embedding": "row gather",
        "text layers": "RMSNorm, projections, "
        + ("QK-norm + " if family.qk_norm else "")
        + "RoPE and gated MLP as fused blocks",
        "attention": "packed, without padding, on " + _ATTENTION.get(path, "Tigon's kernels"),
    }
    if family.is_hybrid:
        replaced["linear attention"] = "convolution, gated delta rule and norm, " + _DELTA_RULE.get(
            path, "on Tigon's kernels"
        )
    if family.has_experts:
        replaced["experts"] = "top-k router and grouped products, with routing kept on the device"
    if family.multimodal:
        replaced["vision tower"] = (
            "patch embedding as a product, fused blocks, one pass for all images and videos"
        )
    if shared_fp8(model):
        replaced["products"] = _describe_fp8(fp8_coverage(model, family), path)
    skipped = dict(_wrapped(model, ""))
    if adapted := sum(is_lora(module) and not obstacle(module) for module in model.modules()):
        replaced["LoRA"] = f"{adapted} adapters as thin products inside the blocks"
    if not is_patched(model):
        skipped["lm_head"] = "the model has a forward pass of its own, which computes the logits and the loss"
    elif reason := customisation(model):
        skipped["lm_head"] = f"{reason}, so transformers' code runs around the layers and computes the loss"
    if "lm_head" not in skipped and active_copy(model.lm_head).bias is not None:
        skipped["lm_head"] = "it has a bias, so the labelled rows' logits are computed in full"
    if "lm_head" not in skipped:
        replaced["loss"] = "linear + cross-entropy on labelled rows, in chunks"
    return Report(family.model_type, _PATHS[path] + STOCK_DECODING, replaced, skipped)


def fp8_coverage(model: Any, family: Family) -> Coverage:
    layers = model.get_submodule(family.text_stack).layers
    return cover(layers, dict(_wrapped(layers, "")))


def _describe_fp8(coverage: Coverage, path: str) -> str:
    text = f"FP8 in {coverage.in_fp8} of the text layers' projections and banks of experts"
    if exceptions := coverage.exceptions():
        text += f", but not in {exceptions}"
    where = "off Hopper" if path == "none" else "here"
    return text if path == "hopper" else f"{text}; {where} it is emulated, and slower than bf16"


def _wrapped(module: nn.Module, prefix: str) -> list[tuple[str, str]]:
    found = []
    for name, child in module.named_children():
        # Projections, norms and routers are read through PEFT's wrapper for whole modules.
        if isinstance(getattr(copy := active_copy(child), "weight", None), Tensor):
            child = copy
        if is_lora(child):
            if reason := obstacle(child):
                found.append((prefix + name, f"{reason}, so it is called as it is"))
        elif has_own_hooks(child) and not is_patched(child) and next(child.children(), None) is None:
            found.append((prefix + name, "it has a hook, so it is called as it is"))
        # Sharding gives a module a new class, but it still runs the forward pass it had.
        elif is_stock(child) or hasattr(child, "unshard") or next(child.parameters(), None) is None:
            found += _wrapped(child, f"{prefix}{name}.")
        else:
            kind = f"{type(child).__module__}.{type(child).__name__}"
            found.append(
                (
                    prefix + name,
                    f"it is a {kind}, not the stock module, so it is called as it is",
                )
            )
    return found
