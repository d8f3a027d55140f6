"""The cases that between them reach every operator, and every kernel behind it that training uses."""

from collections.abc import Callable
from functools import partial

import torch

from tigon.ops.fp8.state import Fp8State
from tigon.reference.cases.attention import (
    attention_case,
    gated_attention_case,
    long_attention_case,
    rotation_case,
)
from tigon.reference.cases.chunked_experts import chunked_experts_case
from tigon.reference.cases.decoding import (
    attention_step_case,
    check_sampler,
    experts_step_case,
    while_decoding,
)
from tigon.reference.cases.delta import delta_case, delta_step_case
from tigon.reference.cases.dense import (
    activation_case,
    linear_case,
    mlp_case,
    norm_case,
    norm_from_one_case,
    norm_linear_case,
    scaled_activation_case,
)
from tigon.reference.cases.experts import choices_of_sizes, experts_case, random_choices, route_case
from tigon.reference.cases.gather import gather_case, select_case
from tigon.reference.cases.lora import dropout_case
from tigon.reference.cases.loss import log_probs_case, loss_case, random_labels
from tigon.reference.cases.policy import policy_case
from tigon.reference.checks.fp8 import check_adamw_fp8_copies, check_fp8_weights
from tigon.reference.checks.indices import (
    check_dispatch_layout,
    check_dropout,
    check_expert_sort,
    check_pixels,
)
from tigon.reference.checks.mxfp8 import check_mxfp8_weights
from tigon.reference.checks.optimizer import check_adamw
from tigon.reference.checks.quantized import check_quantizing
from tigon.reference.compare import Case, MeasuredError, compare_with_plain, differentiate, leaves
from tigon.reference.poison import poisoned_memory

Build = Callable[[torch.device, torch.dtype], Case]
Check = Callable[[torch.device], list[MeasuredError]]

# One small case of each differentiable operator, with all its options on.
SMALL: dict[str, Build] = {
    "rms_norm": partial(norm_case, rows=37, width=72),
    "add_layer_norm": partial(norm_case, rows=37, width=72, centered=True, bias=True, adds=True),
    "norm_linear": partial(
        norm_linear_case, rows=37, in_features=72, widths=(64, 24), centered=True, biases=[1]
    ),
    "activation": partial(activation_case, rows=37, width=72, kind="swiglu"),
    "linear": partial(
        linear_case, rows=37, in_features=72, widths=(64, 24), before="swiglu", biases=[0], adds=True
    ),
    "mlp": partial(mlp_case, rows=37, width=72, inner=40, kind="swiglu", vision=True),
    "attention": partial(
        attention_case, lengths=[20, 1, 16], heads=4, kv_heads=2, head_dim=64, rope="text", norms=True
    ),
    "delta": partial(delta_case, lengths=[20, 1, 16]),
    "forked_delta": partial(
        delta_case, lengths=[130, 131], prefixes=[0, 129], heads=(1, 2), head_dims=(128, 128), decay="weak"
    ),
    "wide_delta": partial(delta_case, lengths=[66, 3], heads=(1, 2), head_dims=(128, 128)),
    "attention_on_shared_prefixes": partial(
        attention_case,
        lengths=[20, 9, 16],
        prefixes=[0, 9, 3],
        heads=4,
        kv_heads=2,
        head_dim=64,
        rope="text",
        norms=True,
    ),
    "gated_attention": partial(
        gated_attention_case, lengths=[20, 1, 16], heads=4, kv_heads=2, head_dim=64, rotary_dim=16
    ),
    "norm_from_one": partial(norm_from_one_case, rows=37, width=72),
    "scaled_activation": partial(scaled_activation_case, rows=37, width=72),
    "gather": partial(gather_case, rows=37, height=50, width=72, fan_in=4, adds=True),
    "select": partial(select_case, rows=37, height=50, width=72, adds=True),
    "route": partial(route_case, tokens=37, experts=8, top_k=2, valid=30),
    "experts": lambda device, dtype: experts_case(
        device, dtype, choices_of_sizes([5, 0, 17, 0]), 4, 72, 40, adds=True
    ),
    "fused_experts": lambda device, dtype: experts_case(
        device, dtype, choices_of_sizes([5, 0, 17, 0]), 4, 72, 64
    ),
    "expert_lora": lambda device, dtype: experts_case(
        device, dtype, choices_of_sizes([5, 0, 17]), 3, 72, 64, ranks=(8, 4)
    ),
    "linear_lora": partial(linear_case, rows=37, in_features=72, widths=(64, 24, 8), ranks=(8, 0, 3)),
    "loss_lora": lambda device, dtype: loss_case(
        device, dtype, random_labels(37, 203, 0.2), 72, 203, chunk_rows=8, rank=4
    ),
    "loss": lambda device, dtype: loss_case(device, dtype, random_labels(37, 203, 0.2), 72, 203),
    "chunked_loss": lambda device, dtype: loss_case(
        device, dtype, random_labels(37, 203, 0.2), 72, 203, chunk_rows=8
    ),
    "log_probs": lambda device, dtype: log_probs_case(
        device, dtype, random_labels(37, 203, 0.2), 72, 203, chunk_rows=8
    ),
}
FOR_ROLLOUTS: dict[str, Build] = {
    "rotate": partial(rotation_case, head_dim=128, norms=True),
    "delta_step": partial(delta_step_case, head_dims=(128, 128)),
    "attention_step": partial(
        attention_step_case, cache_lengths=[(20, 44), None, (600, 3)], heads=4, kv_heads=2, head_dim=128
    ),
    "grouped_attention_step": partial(
        attention_step_case,
        cache_lengths=[(90, 4), (90, 0), None, (70, 3)],
        heads=4,
        kv_heads=2,
        head_dim=128,
        group_size=2,
    ),
    "mlp_step": lambda device, dtype: while_decoding(mlp_case(device, dtype, 11, 192, 320, "swiglu", rank=8)),
    "quantized_mlp_step": lambda device, dtype: while_decoding(
        mlp_case(device, dtype, 3, 192, 320, "swiglu"), 4
    ),
    "gated_attention_step": partial(
        attention_step_case, cache_lengths=[(20, 44), None], heads=4, kv_heads=2, head_dim=256, is_gated=True
    ),
    "experts_step": lambda device, dtype: experts_step_case(
        device, dtype, choices_of_sizes([5, 0, 17, 9]), 4, 128, 128
    ),
    "policy": partial(policy_case, lengths=[20, 1, 70]),
}
IN_FP8: dict[str, Build] = {
    "fp8_linear": partial(
        linear_case, rows=37, in_features=80, widths=(64, 16), biases=[0], adds=True, fp8=Fp8State()
    ),
    "fp8_norm_linear": partial(
        norm_linear_case, rows=37, in_features=80, widths=(64, 16), ranks=(8, 0), fp8=Fp8State()
    ),
    "fp8_mlp": partial(mlp_case, rows=300, width=144, inner=192, kind="swiglu", fp8=Fp8State()),
    "fp8_experts": lambda device, dtype: experts_case(
        device, dtype, choices_of_sizes([65, 1, 177]), 3, 144, 64, adds=True, fp8=Fp8State()
    ),
    "mxfp8_linear": partial(
        linear_case, rows=137, in_features=160, widths=(160, 32), biases=[0], adds=True, fp8=Fp8State("mxfp8")
    ),
    "mxfp8_norm_linear": partial(
        norm_linear_case, rows=137, in_features=96, widths=(64, 32), ranks=(8, 0), fp8=Fp8State("mxfp8")
    ),
    "mxfp8_mlp": partial(mlp_case, rows=300, width=160, inner=192, kind="swiglu", fp8=Fp8State("mxfp8")),
    "mxfp8_experts": lambda device, dtype: experts_case(
        device, dtype, choices_of_sizes([65, 0, 1, 177]), 4, 160, 96, adds=True, fp8=Fp8State("mxfp8")
    ),
}
# Each reaches another tile of LoRA's fused kernels.
_LORA: dict[str, Build] = {
    "lora_16": partial(mlp_case, rows=161, width=136, inner=264, kind="swiglu", vision=True, rank=16),
    "lora_32": partial(norm_linear_case, rows=161, in_features=200, widths=(136, 24), ranks=(32, 24)),
    "lora_dropout": partial(
        dropout_case, rows=161, in_features=200, widths=(136, 24), ranks=(64, 8), rates=(0.25, 0.5)
    ),
}
# GEMMs take other kernels once they have enough tiles to fill a GPU.
_LARGE: dict[str, Build] = {
    "large_experts": lambda device, dtype: experts_case(
        device, dtype, random_choices(3001, 12, 4, 6.0), 12, 1096, 576
    ),
    "large_loss": lambda device, dtype: loss_case(
        device, dtype, random_labels(257, 5003), 768, 5003, chunk_rows=100
    ),
}
_FUSED: dict[str, Build] = {
    "fused_swiglu": partial(mlp_case, rows=8437, width=1000, inner=960, kind="swiglu", vision=True),
    "fused_gelu_lora": partial(
        mlp_case, rows=8300, width=1016, inner=1000, kind="gelu_tanh", vision=True, rank=3
    ),
    "fused_qkv": partial(
        norm_linear_case, rows=8400, in_features=1000, widths=(640, 192, 192), biases=[0, 2]
    ),
}
# A GPU path has an attention kernel for each head size and mask. Released models use these.
_HEADS = ((64, True), (128, True), (256, True), (64, False), (72, False))


def _against_plain(build: Build, dtype: torch.dtype, device: torch.device) -> list[MeasuredError]:
    case = build(device, dtype)
    with poisoned_memory():
        ours = differentiate(case.ours, leaves(case))
    return compare_with_plain(case, ours)


def _long_attention(head_dim: int, causal: bool, device: torch.device) -> list[MeasuredError]:
    """Runs without poisoned memory, which would select the deterministic backward pass over the default."""
    case = long_attention_case(device, torch.bfloat16, [1200, 1, 299], head_dim, causal=causal)
    return compare_with_plain(case, differentiate(case.ours, leaves(case)))


def checks_for(path: str) -> dict[str, Check]:
    """Returns the checks for a kernel path, which is cpu, portable, library or hopper.

    With torch's seed at 0, each check runs as it does in tests/ops.
    """
    fp32, bf16 = torch.float32, torch.bfloat16
    in_bf16: dict[str, Build] = {
        "chunked_experts": partial(chunked_experts_case, cuts=(9, 400), width=328, inner=320)
    }
    in_bf16 |= (_LARGE if path != "cpu" else {}) | (_FUSED if path == "hopper" else {})
    in_bf16 |= _LORA
    in_bf16 |= IN_FP8
    checks: dict[str, Check] = {
        "fp8_weights": check_fp8_weights,
        "mxfp8_weights": check_mxfp8_weights,
        "adamw with fp8 copies": check_adamw_fp8_copies,
    }
    for label, dtype, builds in (("fp32", fp32, {}), ("bf16", bf16, in_bf16)):
        for name, build in (SMALL | FOR_ROLLOUTS | builds).items():
            checks[f"{name} in {label}"] = partial(_against_plain, build, dtype)
        checks[f"pixels in {label}"] = partial(check_pixels, dtype=dtype)
        checks[f"sample in {label}"] = partial(check_sampler, dtype=dtype)
        for bits in (4, 8):
            checks[f"{bits} bits from {label}"] = partial(check_quantizing, dtype=dtype, bits=bits)
        checks[f"adamw in {label}"] = partial(check_adamw, dtype=dtype, master_weights=False)
    for head_dim, causal in _HEADS if path != "cpu" else ():
        name = f"{'causal' if causal else 'full'}_attention_{head_dim} in bf16"
        checks[name] = partial(_long_attention, head_dim, causal)
    return checks | {
        "adamw with masters": partial(check_adamw, dtype=bf16, master_weights=True),
        "sort_by_expert": partial(check_expert_sort, tokens=2100, total=128, top_k=8, first=0, count=128),
        "dispatch_layout": check_dispatch_layout,
        "dropout": check_dropout,
    }
