"""Checks the calls that Ada and Blackwell GPUs make to torch's scaled GEMMs, by making them on the CPU."""

import pytest
import torch

from support.scaled_mm import imitating_a_b200
from tigon.ops.fp8.state import Fp8State
from tigon.reference.checks.fp8 import check_adamw_fp8_copies

from .compare import BF16, FP32, assert_matches_plain, assert_within_bounds
from .test_fp8 import SMALL
from .test_mxfp8 import CASES, FROZEN, assert_passes_accumulate

CPU = torch.device("cpu")
DENSE = [name for name in SMALL if "expert" not in name and "chunks" not in name]


@pytest.fixture
def calls():
    with imitating_a_b200() as calls:
        yield calls


@pytest.mark.parametrize(("name", "frozen"), [(name, []) for name in DENSE] + [("linear", ["weight1"])])
def test_per_token_scales(calls, name, frozen):
    assert_matches_plain(SMALL[name](CPU, BF16, fp8=Fp8State()), frozen)
    assert calls["dense"] >= 3


@pytest.mark.parametrize(("name", "frozen"), [(name, []) for name in CASES] + FROZEN)
def test_mxfp8(calls, name, frozen):
    assert_matches_plain(CASES[name](CPU, BF16, fp8=Fp8State("mxfp8")), frozen)
    assert set(calls) == {"grouped" if "expert" in name else "dense"}


@pytest.mark.parametrize(("recipe", "name"), [("fp8", "linear"), ("mxfp8", "linear"), ("mxfp8", "experts")])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_passes_accumulate_in_sinks_with_cached_weights(calls, recipe, name, dtype):
    fp8 = Fp8State(recipe)
    assert_passes_accumulate(CASES[name](CPU, BF16, fp8=fp8), fp8, dtype)
    assert calls


def test_adamw_writes_the_same_transposed_copies(calls):
    assert_within_bounds(check_adamw_fp8_copies(CPU))
