"""Asserts that an operator is as accurate as its plain form."""

import pytest
import torch

from tigon.reference.compare import compare_results, compare_with_plain, differentiate, faults_among, leaves
from tigon.reference.poison import poisoned_memory

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
EVERY_DTYPE = pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=["fp32", "bf16", "fp16"])
SHORT_DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def assert_within_bounds(measured):
    faults = faults_among(measured)
    assert not faults, "\n".join(faults)


def assert_accurate(ours, plain, exact, dtype):
    """Compares dicts of tensors. `plain` was computed in `dtype`, and `exact` in fp64."""
    assert_within_bounds(compare_results(ours, plain, exact, dtype))


def assert_matches_plain(case, frozen=(), autocast=None):
    """Asserts that the case is within its bounds, and returns our results for further checks."""
    with poisoned_memory():
        ours = differentiate(case.ours, leaves(case, frozen), autocast)
    assert_within_bounds(compare_with_plain(case, ours, frozen, autocast))
    return ours
