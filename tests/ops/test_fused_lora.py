"""Tests of the fused LoRA kernels, at the edges of their tiles: 128 or 256 wide, 32 or 64 deep."""

import pytest
import torch

from tigon import ops
from tigon.ops.sinks import GradientBuffer, collecting
from tigon.reference.cases.dense import linear_case, mlp_case, norm_linear_case
from tigon.reference.cases.lora import dropout_case
from tigon.reference.compare import differentiate, leaves

from .compare import BF16, FP32, assert_matches_plain

# Between them these reach each tile of ranks, both limits of the kernels, and the fallback beyond each.
RANKS = pytest.mark.parametrize(
    "ranks",
    [
        (16, 16, 16),
        (8, 0, 16),
        (0, 24, 32),
        (64, 64, 64),
        (136, 40),
        (8, 8, 8, 8),
        (8, 8, 8, 8, 8),
        (128, 72),
    ],
    ids=str,
)
WIDTHS = (264, 8, 120, 256, 16)


@RANKS
@pytest.mark.parametrize(("rows", "in_features"), [(0, 64), (1, 8), (33, 136), (257, 520)])
def test_ranks_and_shapes(gpu_device, rows, in_features, ranks):
    widths = WIDTHS[: len(ranks)]
    assert_matches_plain(
        linear_case(gpu_device, BF16, rows, in_features, widths, biases=[0, 1], adds=True, ranks=ranks)
    )


@pytest.mark.parametrize("before", ["none", "swiglu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("ranks", "rates"),
    [((16,), (0.05,)), ((8, 32, 24), (0.5, 0.0, 0.1)), ((64, 64, 64), (0.3, 0.3, 0.9)), ((3,), (0.25,))],
    ids=str,
)
def test_dropout_follows_its_definition(device, before, ranks, rates):
    assert_matches_plain(dropout_case(device, BF16, 161, 200, WIDTHS[: len(ranks)], ranks, rates, before))


@pytest.mark.parametrize("rank", [16, 64])
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_large_projections_with_long_splits(gpu_device, rank, rate):
    """On Hopper these also have enough tiles for the GEMM that adds the term itself."""
    case = dropout_case(gpu_device, BF16, 4200, 2040, (1536, 256, 256), [rank] * 3, [rate] * 3)
    first = assert_matches_plain(case)
    torch.testing.assert_close(differentiate(case.ours, leaves(case)), first, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [16, 40])
@pytest.mark.parametrize(
    "frozen", [["a0", "b1"], ["a0", "a1"], ["b0", "b1"], ["x", "a0", "a1"]], ids="+".join
)
@pytest.mark.parametrize("before", ["none", "swiglu"])
def test_frozen_inputs(gpu_device, rank, frozen, before):
    case = linear_case(gpu_device, BF16, 130, 72, (40, 136), before=before, ranks=(rank, 8))
    assert_matches_plain(case, frozen)


@pytest.mark.parametrize(
    ("ranks", "rates"),
    [
        ((16,), (0,)),
        ((24,), (0.1,)),
        ((16, 8, 16), (0, 0, 0)),
        ((8, 16, 16), (0.5, 0, 0.1)),
        ((32, 32), (0, 0)),
    ],
    ids=str,
)
def test_adapters_after_an_rms_norm(gpu_device, ranks, rates):
    """A's gradient reads the norm's input, and the adapters without dropout share a GEMM for it."""
    case = dropout_case(gpu_device, BF16, 4300, 1568, WIDTHS[: len(ranks)], ranks, rates, normalizes=True)
    weights = [f"weight{i}" for i in range(len(ranks))]
    first = assert_matches_plain(case, weights)
    torch.testing.assert_close(differentiate(case.ours, leaves(case, weights)), first, rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [[], ["x", "weight"]], ids="+".join)
def test_an_mlp_computes_both_gradients_of_a_behind_its_last_gemm(gpu_device, frozen):
    case = mlp_case(gpu_device, BF16, 4200, 1024, 1024, "swiglu", rank=16)
    weights = [name for name in case.parameters if name == "down" or name[:-1] == "weight"]
    assert_matches_plain(case, frozen + weights)


def test_fp32_factors_and_biases(gpu_device):
    case = norm_linear_case(gpu_device, FP32, 130, 72, (64, 24, 24), biases=[1], ranks=(16, 8, 32))
    assert_matches_plain(case, autocast=BF16)


@pytest.mark.parametrize("rank", [16, 64])
def test_recomputing_the_low_rank_activations_changes_no_bit(device, rank):
    def results(save):
        torch.manual_seed(0)
        case = mlp_case(device, BF16, 300, 136, 264, "swiglu", rank=rank, save=save)
        return differentiate(case.ours, leaves(case))

    saved, recomputed = results(ops.SaveMode.PRE_ACTIVATION), results(ops.SaveMode.INPUT)
    torch.testing.assert_close(recomputed, saved, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_gradients_accumulate_into_unaligned_buffers(gpu_device, dtype):
    case = linear_case(gpu_device, BF16, 130, 72, (40,), ranks=(16,))
    expected = differentiate(case.ours, leaves(case))
    inputs = leaves(case)
    storage = {
        name: torch.ones(inputs[name].numel() + 2, dtype=dtype, device=gpu_device) for name in ("a0", "b0")
    }
    buffers = [
        (inputs[name], GradientBuffer(flat[1:-1].view_as(inputs[name]), written=True))
        for name, flat in storage.items()
    ]
    with collecting(buffers):
        differentiate(case.ours, inputs)
    for name, flat in storage.items():
        assert flat[0] == flat[-1] == 1
        torch.testing.assert_close(
            flat[1:-1].float(), 1 + expected[f"grad_{name}"].flatten().float(), rtol=2**-7, atol=2**-7
        )
