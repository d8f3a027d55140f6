"""torch.library.opcheck on each operator, with the arguments that its differentiable form passes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.devices import ONE_GPU_PATH
from tigon import ops
from tigon.ops.decoding import Sampling
from tigon.ops.fp8.state import Fp8State
from tigon.ops.library import kernel_path, kernels
from tigon.reference.cases.attention import rope_settings
from tigon.reference.cases.chunked_experts import in_chunks
from tigon.reference.cases.decoding import sample_tokens
from tigon.reference.cases.delta import project, weights_of
from tigon.reference.cases.dense import linear_case
from tigon.reference.cases.experts import choices_of_sizes, experts_case, route_case
from tigon.reference.catalogue import FOR_ROLLOUTS, IN_FP8, SMALL
from tigon.reference.checks.fp8 import check_adamw_fp8_copies, check_fp8_weights
from tigon.reference.compare import differentiate, leaves
from tigon.reference.inputs import normal

from ..compare import BF16, FP32

# These operators run while a batch is built, where nothing is traced, or return no tensor.
NOT_TRACED = {
    "find_samples",
    "shift_labels",
    "select_targets",
    "place_media",
    "share_prefixes",
    "fork_sequences",
    "place_patches",
    "resize_image",
    "cut_patches",
    "balance_micro_batches",
    "fill_bins",
    "plan_activations",
    "plan_gather_policy",
    "plan_search",
    "plan_decoding",
    "plan_fp8_copies",
    "plan_fp8_runs",
    "cuda_graph_max_rows",
    "cuda_graphs_suit_layout",
    "loss_chunk_rows",
    "last_layer_rows",
    "pipeline_in_flight",
    "pipeline_messages",
    "leaves_sms",
    "gathers_tokens",
    "token_gather_chunks",
    "tensor_parallel_chunks",
    "context_parallel_chunks",
    "has_cuda",
    "cudnn_plan_count",
    "kernel_path",
    "fp8_kernels",
    "set_sm_margin",
    "hold_multiprocessors",
}
# What a layer saves depends on the GPU's kernels, so it has no fake, and torch.compile is kept away from it.
WITHOUT_FAKES = {"layer_forward", "layer_backward"}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tigon" and _name(operator) not in NOT_TRACED:
            self.calls.append((operator, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)))
        return operator(*args, **(kwargs or {}))


def _name(operator):
    return operator.name().removeprefix("tigon::")


def _differentiated(build, frozen=()):
    def use(device):
        case = build(device, BF16)
        differentiate(case.ours, leaves(case, frozen))

    return use


def _rotate(device):
    rotation = ops.Rotation(ops.rotary_table(*rope_settings(device, "text", 9, 64)))
    ops.rotate(normal(device, BF16, 9, 4 * 64), rotation, heads=2, kv_heads=1)


def _delta_step(device):
    inputs = SMALL["delta"](device, BF16).inputs
    recent, state = normal(device, BF16, 37, 96, 4), normal(device, FP32, 37, 4, 16, 8)
    ops.delta_step(project(inputs), weights_of(inputs), recent, state, key_heads=2, head_k_dim=16)


def _normalize_pixels(device):
    pixels = torch.arange(5 * 48, dtype=torch.uint8, device=device).view(5, 48)
    kernels.normalize_pixels(pixels, [120.0, 110.0, 100.0], [60.0, 70.0, 80.0], 2, 4, BF16)


def _dispatch_layout(device):
    chosen = torch.arange(18, dtype=torch.int32, device=device).view(9, 2) % 8
    kernels.dispatch_layout(chosen, normal(device, FP32, 9, 2), 0, 2, 4, 1, 2, 1)


def _deferred_wgrad(device):
    case = experts_case(device, BF16, chosen := choices_of_sizes([1, 17]), 2, 72, 64)
    differentiate(lambda **inputs: {"y": in_chunks(chosen.to(device), [slice(None)], **inputs)}, leaves(case))


def _unnormalized_loss(device):
    device = device if kernel_path(device) == "hopper" else torch.device("cpu")
    tokens = torch.arange(37, dtype=torch.int32, device=device)
    hidden, weight = normal(device, BF16, 37, 64), normal(device, BF16, 208, 64)
    kernels.unnormalized_cross_entropy(hidden, weight, tokens, None, 16, True, True)


def _optimize(device):
    def pair(scale=1.0):
        return [normal(device, FP32, 5, 7).abs() * scale, normal(device, BF16, 33).abs() * scale]

    parameters, gradients = [tensor.bfloat16() for tensor in pair()], pair()
    masters = [parameters[0].float(), torch.empty(0, device=device)]
    steps = torch.zeros(3, dtype=torch.int32, device=device)
    state = (parameters, gradients, pair(0.1), pair(0.1), masters, steps, [2, 0])
    kernels.adamw_step(
        kernels.gradient_norm(gradients), *state, [0.1] * 2, [0.1] * 2, [1, 2], 0.9, 0.99, 1e-8, 1.0
    )


USES = {name: _differentiated(build) for name, build in (SMALL | IN_FP8).items()} | {
    # Groups of 16n + 1 use every slot. Unused ones stay unwritten, so two runs could not be compared.
    "experts": _differentiated(lambda *where: experts_case(*where, choices_of_sizes([1, 17, 33]), 3, 72, 40)),
    "fused_experts": _differentiated(
        lambda *where: experts_case(*where, choices_of_sizes([1, 17]), 2, 72, 64)
    ),
    "expert_lora": _differentiated(
        lambda *where: experts_case(*where, choices_of_sizes([1, 17]), 2, 72, 64, ranks=(8, 4))
    ),
    # With fewer than 128 slots, each expert has one tile, and none is unused.
    "mxfp8_experts": _differentiated(
        lambda *where: experts_case(*where, choices_of_sizes([17, 33]), 2, 64, 32, fp8=Fp8State("mxfp8"))
    ),
    "frozen_head": _differentiated(SMALL["chunked_loss"], ["weight"]),
    "frozen_hidden": _differentiated(SMALL["loss"], ["hidden"]),
    "first_linear": _differentiated(lambda *where: linear_case(*where, 9, 72, (24,)), ["x"]),
    "route_without_load": _differentiated(lambda *where: route_case(*where, 9, 8, 2, needs_load=False)),
    "frozen_fp8_mlp": _differentiated(IN_FP8["fp8_mlp"], ["weight0", "weight1", "down"]),
    "fp8_weights": check_fp8_weights,
    "optimizer_with_copies": check_adamw_fp8_copies,
    "dispatch_layout": _dispatch_layout,
    "deferred_wgrad": _deferred_wgrad,
    "unnormalized_loss": _unnormalized_loss,
    "rotate": _rotate,
    "sample": lambda device: sample_tokens(normal(device, BF16, 3, 40), Sampling()),
    **{
        name: _differentiated(FOR_ROLLOUTS[name])
        for name in ("attention_step", "gated_attention_step", "experts_step", "policy")
    },
    "delta_step": _delta_step,
    "normalize_pixels": _normalize_pixels,
    "quantize": lambda device: kernels.dequantize(kernels.quantize(normal(device, BF16, 2, 3, 128), 4), FP32),
    "optimizer": _optimize,
}


def _calls(use, device):
    with Recording() as recording:
        USES[use](device)
    return recording.calls


@pytest.mark.slow
@ONE_GPU_PATH
@pytest.mark.parametrize("use", USES)
def test_schema_and_fake_agree_with_the_kernel(device, use):
    calls = _calls(use, device)
    assert calls
    for operator, arguments in calls:
        if _name(operator) not in WITHOUT_FAKES:
            assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_every_operator_is_checked():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name.removeprefix("tigon::") for name in names if name.startswith("tigon::")}
    checked = {_name(operator) for use in USES for operator, _ in _calls(use, torch.device("cpu"))}
    assert checked | NOT_TRACED == registered
