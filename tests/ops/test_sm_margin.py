"""The persistent kernels while another kernel holds SMs, as NCCL's do."""

import pytest
import torch

from tigon.bench.held_sms import with_held_sms
from tigon.ops.sm_margin import leaving_sms_for, sm_margin_for
from tigon.reference.cases.dense import mlp_case
from tigon.reference.cases.experts import experts_case, random_choices
from tigon.reference.compare import leaves

from .compare import BF16, assert_matches_plain

# Each GEMM has several waves of tiles. The skew leaves some experts without tokens.
CASES = {
    "mlp": lambda device: mlp_case(device, BF16, 6000, 1024, 1536, "swiglu", rank=8),
    "experts": lambda device: experts_case(device, BF16, random_choices(4000, 70, 4, skew=9), 70, 768, 512),
}


def both_passes(case):
    inputs = leaves(case)
    y = case.ours(**inputs)["y"]
    return [y.detach(), *torch.autograd.grad(y, list(inputs.values()), y.detach())]


def test_a_margin_covers_the_pairs_of_sms_that_lone_blocks_split():
    assert [sm_margin_for(blocks) for blocks in (0, 2, 4, 16)] == [0, 4, 4, 16]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("blocks", [0, 16])
def test_held_sms_change_no_bit(gpu_device, name, blocks):
    case = CASES[name](gpu_device)
    with leaving_sms_for(blocks):
        assert_matches_plain(case)
        expected = both_passes(case)
        for held in (2, 16):
            actual = with_held_sms(lambda: both_passes(case), held, gpu_device)()
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch._C._get_sm_carveout_experimental() is None


@pytest.mark.parametrize("name", CASES)
def test_graphs_that_replay_side_by_side_have_their_own_tile_counters(gpu_device, name):
    case = CASES[name](gpu_device)
    with torch.no_grad():
        expected = case.ours(**case.inputs)["y"]
        graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
        for graph in graphs:
            # Each has a stream of its own, because cuBLAS's workspace belongs to the stream.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                results.append(case.ours(**case.inputs)["y"])
    for graph, stream in 3 * [(graph, torch.cuda.Stream()) for graph in graphs]:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [expected, expected], rtol=0, atol=0)
