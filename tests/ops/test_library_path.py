"""What is particular to the library path: cuDNN's attention with its plans, and torch's grouped GEMM."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support.devices import LIBRARY
from tigon import ops
from tigon.ops.capture import capturing
from tigon.ops.library import kernel_path, kernels
from tigon.reference.cases.attention import attention_case, gated_attention_case, long_attention_case
from tigon.reference.cases.experts import experts_case, random_choices
from tigon.reference.compare import differentiate, leaves
from tigon.reference.inputs import normal

from .compare import BF16, assert_matches_plain

pytestmark = pytest.mark.parametrize("device", [LIBRARY], indirect=True)

RAGGED = [0, 1, 129, 0, 2, 37, 0]
# They differ in the strides of q, k and v, and so in which of those the backward pass copies or pads.
KINDS = {
    "qwen3": {"heads": 8, "kv_heads": 2, "head_dim": 128, "rope": "text", "norms": True},
    "llama": {"heads": 6, "kv_heads": 2, "head_dim": 64, "rope": "text"},
    "vision_64": {"heads": 2, "kv_heads": 2, "head_dim": 64, "rope": "vision", "causal": False},
    "vision_72": {"heads": 3, "kv_heads": 3, "head_dim": 72, "rope": "vision", "causal": False},
    "unrotated_72": {"heads": 4, "kv_heads": 1, "head_dim": 72, "scale": 0.2},
}


@pytest.fixture(autouse=True)
def _needs_the_library_path(device):
    if kernel_path(device) != "library":
        pytest.skip("needs a Hopper or a datacentre Blackwell GPU")


@pytest.fixture
def cudnn_backward(monkeypatch):
    """Poisoning memory turns on deterministic mode, which would send the backward pass to other kernels."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)


def _kernel_names(case):
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        differentiate(case.ours, leaves(case))
        torch.cuda.synchronize()
    names = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    if not names:
        pytest.skip("needs permission to trace the GPU")
    return names


def _attend(qkv, grad_out, boundaries, scale=None):
    qkv = qkv.detach().requires_grad_()
    out = ops.attention(qkv, boundaries, heads=4, kv_heads=2, causal=True, scale=scale)
    return out.detach(), *torch.autograd.grad(out, qkv, grad_out)


def _random_operands(device, tokens):
    return normal(device, BF16, tokens, 8 * 64), normal(device, BF16, tokens, 4 * 64)


@pytest.mark.usefixtures("cudnn_backward")
@pytest.mark.parametrize("kind", KINDS)
def test_empty_and_short_samples_match_plain(device, kind):
    assert_matches_plain(attention_case(device, BF16, RAGGED, **KINDS[kind]))


@pytest.mark.usefixtures("cudnn_backward")
def test_gated_heads_of_256_match_plain(device):
    assert_matches_plain(gated_attention_case(device, BF16, RAGGED, 4, 2, 256, 64))


@pytest.mark.usefixtures("cudnn_backward")
@pytest.mark.parametrize(
    "lengths", [[32] * 32, [31] * 32 + [33], [0, 9, 0] * 70], ids=["full", "one_over", "mostly_empty"]
)
def test_the_edges_of_a_bucket_match_plain(device, lengths):
    assert_matches_plain(long_attention_case(device, BF16, lengths, 64, causal=True))


@pytest.mark.parametrize("kind", KINDS)
def test_both_passes_of_attention_run_on_cudnn(device, kind):
    names = _kernel_names(attention_case(device, BF16, RAGGED, **KINDS[kind]))
    for direction in ("fprop", "bprop"):
        assert any("cudnn" in name and direction in name for name in names), names


def test_fresh_shapes_in_one_bucket_share_their_plans(device):
    before = kernels.cudnn_plan_count()
    for lengths in ([1100], [700, 3, 0, 900], [64] * 32, [1, 2000], [45] * 27):
        boundaries = ops.Boundaries.from_lengths(lengths).to(device)
        # No other test has this scale, so its two plans are new.
        _attend(*_random_operands(device, boundaries.tokens), boundaries, scale=0.101)
        assert kernels.cudnn_plan_count() == before + 2


@pytest.mark.parametrize("kind", ["qwen3", "vision_72"])
def test_uneven_lengths_take_no_more_memory_than_even_ones(device, kind):
    def peak(lengths):
        case = attention_case(device, BF16, lengths, **KINDS[kind])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        differentiate(case.ours, leaves(case))
        return torch.cuda.max_memory_allocated() - before

    assert peak([7192] + [2] * 500) < 1.1 * peak([2048] * 4)


def test_a_graph_that_planned_during_its_capture_replays_other_lengths(device):
    qkv, grad_out = _random_operands(device, 640)
    _attend(qkv, grad_out, ops.Boundaries.from_lengths([640]).to(device))
    cu_seqlens, graph = torch.zeros(64, dtype=torch.int32, device=device), torch.cuda.CUDAGraph()
    before = kernels.cudnn_plan_count()
    with capturing(torch.cuda.Stream(), torch.cuda.graph_pool_handle(), graph):
        replayed = _attend(qkv, grad_out, ops.Boundaries(cu_seqlens, 640, 640), scale=0.102)
    assert kernels.cudnn_plan_count() == before + 2

    for lengths in ([640], [1, 0, 300, 339], [16] * 40, [639, 1]):
        cu_seqlens.copy_(torch.tensor([0, *accumulate(lengths), *[640] * (63 - len(lengths))]))
        graph.replay()
        expected = _attend(qkv, grad_out, ops.Boundaries.from_lengths(lengths).to(device), scale=0.102)
        torch.testing.assert_close(replayed, expected)


def test_threads_with_their_own_streams_share_a_plan(device):
    boundaries = ops.Boundaries.from_lengths([500, 20, 300]).to(device)
    operands = [_random_operands(device, boundaries.tokens) for _ in range(4)]
    torch.cuda.synchronize()

    def on_a_new_stream(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [_attend(*pair, boundaries, scale=0.103) for _ in range(5)]
        torch.cuda.synchronize()
        return results[-1]

    with ThreadPoolExecutor(len(operands)) as pool:
        actual = list(pool.map(on_a_new_stream, operands))
    torch.testing.assert_close(actual, [_attend(*pair, boundaries, scale=0.103) for pair in operands])


@pytest.mark.parametrize(("frozen", "gemms"), [((), 6), (("gate_up", "down"), 4)], ids=["trained", "frozen"])
def test_the_expert_weights_run_on_torch_beside_their_adapters(device, frozen, gemms):
    case = experts_case(device, BF16, random_choices(300, 8, 2), 8, 136, 64, ranks=(8, 16))
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        assert_matches_plain(case, frozen)
    assert sum(event.name == "aten::_grouped_mm" for event in trace.events()) == gemms


def test_a_graph_of_the_experts_replays_other_choices(device):
    chosen = random_choices(200, 8, 2).to(device)
    case = experts_case(device, BF16, chosen, 8, 136, 64)

    def both_passes():
        inputs = leaves(case)
        y = case.ours(**inputs)["y"]
        return y.detach(), *torch.autograd.grad(y, list(inputs.values()), case.inputs["x"])

    both_passes()
    with capturing(torch.cuda.Stream(), torch.cuda.graph_pool_handle(), graph := torch.cuda.CUDAGraph()):
        replayed = both_passes()
    for experts in (8, 3):  # The second leaves five experts with no tokens.
        chosen.copy_(random_choices(200, experts, 2))
        graph.replay()
        torch.testing.assert_close(replayed, both_passes(), rtol=0, atol=0)
