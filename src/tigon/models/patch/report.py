"""The report of `accelerate`: which parts of a model it replaced, and which it left as they were."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tigon.models.fp8 import Coverage, count_coverage, shared_fp8
from tigon.models.fp8_gain import describe_slower
from tigon.models.locations import Role
from tigon.models.patch.adapters import active_copy, is_lora, obstacle
from tigon.models.patch.fallback import Level, customisation
from tigon.models.patch.modules import has_own_hooks, is_patched, is_stock
from tigon.models.spec import ModelSpec
from tigon.ops.fp8.recipes import Recipe, gemm_kernels
from tigon.ops.library import kernel_path

STOCK_DECODING = "; decoding from a cache stays with transformers"
_PATHS = {
    "cpu": "CPU kernels",
    "hopper": "CUDA kernels tuned for Hopper",
    "library": "portable CUDA kernels, with the GEMMs and attention that torch ships",
    "portable": "portable CUDA kernels",
    "none": "kernels for the device it is moved to",
}
_ATTENTION = {
    "hopper": "Tigon's kernels (PyTorch's variable-length kernel in fp16)",
    "library": "cuDNN (PyTorch's variable-length kernel in fp16)",
    "portable": "Tigon's kernels (PyTorch's variable-length kernel in fp16, and where it is faster)",
}
_DELTA_RULE = dict.fromkeys(
    ("hopper", "library", "portable"), "in chunks on tensor cores in bf16, or else token by token"
)
_FP8 = {
    "sm90": "",
    "torch": "; it runs on torch's scaled GEMMs",
    "emulated": "; on this device it is emulated, and slower than bf16",
    "none": "; a device without such GEMMs emulates them, more slowly than bf16",
}


@dataclass(frozen=True)
class Report:
    """What `accelerate` returns. Printing it gives one line for each part of the model."""

    family: str
    kernels: str
    replaced: dict[str, str]  # part of the model: what runs it now
    skipped: dict[str, str]  # part of the model: why it runs as before

    def with_slower_in_fp8(self, unmarked: Counter[Role], tokens: int) -> "Report":
        """Adds the parts that stay in bf16 after all, because FP8 would slow them down."""
        if not unmarked:
            return self
        gemms = f"{self.replaced['GEMMs']}; of those, {describe_slower(unmarked, tokens)}"
        return replace(self, replaced=self.replaced | {"GEMMs": gemms})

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


def describe(model: Any, spec: ModelSpec, device: torch.device | None = None) -> Report:
    """Reports on an accelerated model. Give `device` if it will run elsewhere than its weights are now."""
    device = device or model.device
    path = kernel_path(device) if device.type in ("cpu", "cuda") else "none"
    replaced = {
        "embedding": "row gather",
        "text layers": "RMSNorm, projections, "
        + ("QK-norm + " if any(mixer.qk_norm for mixer in spec.mixers) else "")
        + "RoPE and gated MLP as fused blocks",
        "attention": "packed, without padding, on " + _ATTENTION.get(path, "Tigon's kernels"),
    }
    if spec.has_linear_attention:
        replaced["linear attention"] = "convolution, gated delta rule and norm, " + _DELTA_RULE.get(
            path, "on Tigon's kernels"
        )
    if spec.has_experts:
        replaced["experts"] = "top-k router and grouped GEMMs, with routing kept on the device"
    if spec.multimodal:
        replaced["vision tower"] = (
            "patch embedding as a GEMM, fused blocks, one pass for all images and videos"
        )
    if fp8 := shared_fp8(model):
        kernels = gemm_kernels(fp8.recipe, device)
        replaced["GEMMs"] = _describe_fp8(fp8_coverage(model, spec, fp8.recipe, device)) + _FP8[kernels]
    skipped = dict(_wrapped(model, ""))
    if adapted := sum(is_lora(module) and not obstacle(module) for module in model.modules()):
        replaced["LoRA"] = f"{adapted} adapters as low-rank GEMMs inside the blocks"
    if not is_patched(model):
        skipped[spec.head] = "the model has a forward pass of its own, which computes the logits and the loss"
    elif reason := customisation(model, Level.MODEL, spec):
        skipped[spec.head] = f"{reason}, so transformers' code runs around the layers and computes the loss"
    if spec.head not in skipped and active_copy(spec.head_of(model)).bias is not None:
        skipped[spec.head] = "it has a bias, so the labelled rows' logits are computed in full"
    if spec.head not in skipped:
        replaced["loss"] = "linear + cross-entropy on labelled rows, in chunks"
    return Report(spec.model_type, _PATHS[path] + STOCK_DECODING, replaced, skipped)


def fp8_coverage(model: Any, spec: ModelSpec, recipe: Recipe, device: torch.device) -> Coverage:
    """Counts the projections and experts that run in FP8, and those that cannot."""
    return count_coverage(model, spec, recipe, device, dict(_wrapped(spec.layers_of(model), "")))


def _describe_fp8(coverage: Coverage) -> str:
    text = (
        f"{coverage.recipe.upper()} in {coverage.in_fp8} of the text layers' projections and expert modules"
    )
    exceptions = filter(None, [coverage.exceptions(), "the last layer's MLP"])
    return f"{text}, but not in {' or '.join(exceptions)}"


def _wrapped(module: nn.Module, prefix: str) -> list[tuple[str, str]]:
    """The name of each module that cannot be fused, with the reason."""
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
