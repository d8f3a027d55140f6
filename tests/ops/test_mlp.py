import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support.devices import ONE_GPU_PATH, TUNED
from tigon import ops
from tigon.ops.execution import executing
from tigon.ops.library import kernel_path
from tigon.reference.cases.dense import mlp_case, norm_linear_case
from tigon.reference.cases.loss import loss_case, random_labels
from tigon.reference.compare import differentiate, leaves

from .compare import BF16, EVERY_DTYPE, FP32, assert_matches_plain

ON_THE_GPU = pytest.mark.parametrize("device", [TUNED], indirect=True)


@ONE_GPU_PATH
@EVERY_DTYPE
@pytest.mark.parametrize("kind", ["swiglu", "geglu", "gelu_tanh", "gelu_erf"])
@pytest.mark.parametrize(("rows", "vision"), [(0, False), (1, True), (129, False)])
def test_mlp_matches_plain(device, dtype, kind, rows, vision):
    assert_matches_plain(mlp_case(device, dtype, rows, 72, 136, kind, vision=vision))


@ONE_GPU_PATH
def test_mlp_under_autocast(device):
    assert_matches_plain(mlp_case(device, FP32, 65, 72, 136, "swiglu"), autocast=BF16)


def fused_launches(case):
    if kernel_path(case.device) != "hopper":
        pytest.skip("needs a Hopper GPU")
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        differentiate(case.ours, leaves(case))
        torch.cuda.synchronize()
    if not any(event.device_type.name == "CUDA" for event in profiler.events()):
        pytest.skip("the profiler sees no kernels, as under compute-sanitizer")
    return sum("sm90_fused" in event.name for event in profiler.events())


# Each case has enough tiles to be fused, and ragged edges in every dimension where the kernel allows them.
LARGE = {
    "swiglu": (16_800, 256, 704, "swiglu", False),
    "swiglu_with_biases": (8_437, 1000, 960, "swiglu", True),
    "gelu": (8_300, 1016, 936, "gelu_tanh", True),
}


@ON_THE_GPU
@pytest.mark.parametrize("frozen", [(), ("down",)], ids=["trained", "frozen_down"])
@pytest.mark.parametrize("name", LARGE)
def test_fused_gemms_match_plain(device, name, frozen):
    *shape, vision = LARGE[name]
    case = mlp_case(device, BF16, *shape, vision=vision)
    assert_matches_plain(case, frozen)
    assert fused_launches(case) == (4 if name != "gelu" else 3)


@ON_THE_GPU
@pytest.mark.parametrize("name", LARGE)
def test_a_frozen_block_gives_the_same_bits(device, name):
    *shape, vision = LARGE[name]
    case = mlp_case(device, BF16, *shape, vision=vision)
    assert torch.equal(case.ours(**case.inputs)["y"], case.ours(**leaves(case))["y"])


@ON_THE_GPU
@pytest.mark.parametrize(("name", "rank"), [("swiglu", 16), ("swiglu_with_biases", 44), ("gelu", 3)])
def test_lora_terms_are_part_of_the_fused_gemms(device, name, rank):
    *shape, vision = LARGE[name]
    case = mlp_case(device, BF16, *shape, vision=vision, rank=rank)
    assert_matches_plain(case)
    assert fused_launches(case) == 4


@ON_THE_GPU
def test_the_heads_lora_term_is_part_of_its_gemm(device):
    case = loss_case(device, BF16, random_labels(1000, 8_400), 264, 8_400, rank=16)
    with executing("replayed"):
        assert_matches_plain(case)
        assert fused_launches(case) == 1


@ONE_GPU_PATH
@pytest.mark.parametrize("rows", [129, 16_800])
@pytest.mark.parametrize("kind", ["swiglu", "gelu_tanh"])
def test_recomputing_the_first_gemm_gives_the_same_bits(device, rows, kind):
    """The activation's output then comes from that GEMM, and otherwise from the dgrad GEMM."""
    results = []
    for save in (ops.SaveMode.PRE_ACTIVATION, ops.SaveMode.INPUT):
        torch.manual_seed(0)
        case = mlp_case(device, BF16, rows, 256, 192, kind, rank=8, save=save)
        results.append(differentiate(case.ours, leaves(case)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@ON_THE_GPU
@pytest.mark.parametrize(
    "shape",
    [(512, 2048, 6144, "swiglu", False), (1021, 1016, 4104, "gelu_tanh", True)],
    ids=["swiglu", "gelu"],
)
def test_small_gemms_avoid_torch_only_where_the_hosts_time_counts(device, shape):
    *shape, vision = shape
    case = mlp_case(device, BF16, *shape, vision=vision)
    assert_matches_plain(case)
    assert fused_launches(case) == 4
    with executing("replayed"):
        assert_matches_plain(case)
        assert fused_launches(case) < 4


@ON_THE_GPU
def test_three_weights_take_one_launch_each_way(device):
    case = norm_linear_case(device, BF16, 8_400, 1000, (640, 192, 192), biases=[0, 2])
    assert_matches_plain(case)
    assert fused_launches(case) == 2
