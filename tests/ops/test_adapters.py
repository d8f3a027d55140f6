"""Tests of LoRA, which runs as low-rank GEMMs inside the operators."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support.devices import ONE_GPU_PATH
from tigon import ops
from tigon.reference.cases.dense import linear_case, mlp_case, norm_linear_case
from tigon.reference.cases.experts import choices_of_sizes, experts_case, random_choices
from tigon.reference.cases.loss import loss_case, random_labels
from tigon.reference.checks.indices import dropped_ones
from tigon.reference.compare import Case, differentiate, errors, leaves
from tigon.reference.inputs import normal

from .compare import BF16, EVERY_DTYPE, FP32, assert_matches_plain


@ONE_GPU_PATH
@EVERY_DTYPE
@pytest.mark.parametrize("ranks", [(8, 8, 8), (0, 16, 0), (3, 0, 70), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("rows", [0, 129])
def test_segments_with_any_mix_of_ranks(device, dtype, rows, ranks):
    assert_matches_plain(norm_linear_case(device, dtype, rows, 72, (64, 24, 24), biases=[1], ranks=ranks))


@ONE_GPU_PATH
@EVERY_DTYPE
@pytest.mark.parametrize(("kind", "vision", "rank"), [("swiglu", False, 8), ("gelu_tanh", True, 5)])
def test_mlp(device, dtype, kind, vision, rank):
    assert_matches_plain(mlp_case(device, dtype, 129, 72, 136, kind, vision=vision, rank=rank))


@ONE_GPU_PATH
@pytest.mark.parametrize("frozen", [["weight0", "a0"], ["weight0", "b0"], ["weight0", "x"]], ids="+".join)
def test_some_factors_frozen(device, frozen):
    assert_matches_plain(linear_case(device, BF16, 65, 72, (40,), before="swiglu", ranks=(8,)), frozen)


@ONE_GPU_PATH
def test_fp32_factors_under_autocast(device):
    assert_matches_plain(mlp_case(device, FP32, 65, 72, 136, "swiglu", rank=8), autocast=BF16)


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("width", "inner", "ranks"),
    [(136, 64, (16, 16)), (328, 320, (4, 72)), (72, 64, (0, 8)), (72, 40, (8, 0)), (37, 19, (3, 3))],
)
def test_experts(device, dtype, width, inner, ranks):
    chosen = choices_of_sizes([5, 0, 140, 270])
    results = assert_matches_plain(experts_case(device, dtype, chosen, 4, width, inner, ranks=ranks))
    name = "grad_a0" if ranks[0] else "grad_a1"
    assert results[name].view(4, -1).any(1).tolist() == [True, False, True, True]


def test_no_allocation_is_as_large_as_the_expert_weights():
    case = experts_case("cpu", FP32, random_choices(16, 8, 2), 8, 512, 256, ranks=(4, 4))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        assert "grad_b1" in differentiate(case.ours, leaves(case, frozen=("gate_up", "down")))
    largest = max(event.cpu_memory_usage for event in profiler.events() if "empty" in event.name)
    assert 0 < largest < case.inputs["down"].nbytes / 8


@ONE_GPU_PATH
@EVERY_DTYPE
@pytest.mark.parametrize(("rank", "chunk_rows"), [(8, None), (3, 16)])
@pytest.mark.parametrize("frozen", [(), ("weight",), ("weight", "hidden", "a0")], ids="+".join)
def test_head(device, dtype, rank, chunk_rows, frozen):
    case = loss_case(device, dtype, random_labels(65, 203, 0.2), 72, 203, chunk_rows=chunk_rows, rank=rank)
    assert_matches_plain(case, frozen)


def _dropped_ones(device, rate, seed):
    torch.manual_seed(seed)
    return dropped_ones(device, rate)


@ONE_GPU_PATH
def test_dropout_drops_elements_independently_at_its_rate(device):
    y = _dropped_ones(device, 0.25, seed=0)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean(0).tolist() == pytest.approx([1] * 64, abs=0.05)
    other = _dropped_ones(device, 0.25, seed=1)
    for neighbour in (y.roll(1, 0), y.roll(1, 1), other):
        assert (y * neighbour).mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(y, _dropped_ones(device, 0.25, seed=0))


def _with_dropout(device, dtype, operator):
    chosen = choices_of_sizes([5, 0, 40]).to(device)
    if operator == "experts":
        inputs = experts_case(device, dtype, chosen, 3, 72, 64, ranks=(8, 4)).inputs
    else:
        inputs = linear_case(device, dtype, 45, 72, (40, 24), before="swiglu", ranks=(8, 4)).inputs

    def ours(x, a0, b0, a1, b1, **rest):
        torch.manual_seed(5)
        one, two = ops.Adapter(a0, b0, 0.75, 0.3), ops.Adapter(a1, b1, 0.75, 0.5)
        if operator == "experts":
            return {"y": ops.experts(x, chosen, *rest.values(), adapters=(one, two))}
        segments = [ops.Segment(rest["weight0"], None, one), ops.Segment(rest["weight1"], None, two)]
        return {"y": ops.linear(x, segments, before="swiglu")}

    return Case(ours, None, inputs)


@ONE_GPU_PATH
@pytest.mark.parametrize("operator", ["linear", "experts"])
def test_both_passes_use_one_mask(device, operator):
    case = _with_dropout(device, FP32, operator)
    inputs = leaves(case)
    y = case.ours(**inputs)["y"]
    upstream = torch.randn_like(y)
    y.backward(upstream)
    for name, tensor in case.inputs.items():
        step = normal(device, FP32, *tensor.shape, scale=1e-3)
        up, down = (case.ours(**case.inputs | {name: tensor + sign * step})["y"] for sign in (1, -1))
        measured = ((up - down).double() * upstream).sum().item() / 2
        assert (inputs[name].grad * step).sum().item() == pytest.approx(measured, rel=5e-3, abs=1e-4), name


@pytest.mark.parametrize("operator", ["linear", "experts"])
def test_dropout_in_bf16_uses_the_same_mask_as_in_fp32(device, operator):
    case = _with_dropout(device, BF16, operator)
    in_bf16 = differentiate(case.ours, leaves(case))
    in_fp32 = differentiate(case.ours, leaves(case, dtype=FP32))
    for name in in_fp32:
        assert errors(in_bf16[name].float(), in_fp32[name])[0] < 0.02, name
