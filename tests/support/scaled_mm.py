"""Stands in on the CPU for the scaled GEMMs that torch has on a B200.

Each call must pass torch's own meta function. Its bytes are then read as cuBLASLt and the grouped kernels
document them, with none of Tigon's code.
"""

import warnings
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch


def _passes_meta(operator, *arguments, **options):
    def on_meta(each):
        assert each.data_ptr() % 16 == 0
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")

    operator(*map(on_meta, arguments), **options)


def _scale_count(rows, k):
    return -(-rows // 128) * -(-k // 128) * 512


def _dequantize(data, scales):
    """`data` is [rows, K], and its swizzled scales are the first of `scales`."""
    rows, k = data.shape
    assert k % 32 == 0
    row, block = torch.arange(rows)[:, None], torch.arange(k) // 32
    tile = row // 128 * -(-k // 128) + block // 4
    return (
        data.double()
        * scales.flatten().double()[512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]
    )


def _scaled_mm(a, b, a_scales, b_scales, *_, out, **__):
    _passes_meta(torch._scaled_mm, a, b, a_scales, b_scales, out_dtype=out.dtype)
    assert out.shape == (len(a), b.shape[1]) and out.data_ptr() % 16 == 0
    if a_scales.dtype == torch.float8_e8m0fnu:
        return out.copy_(_dequantize(a, a_scales) @ _dequantize(b.T, b_scales).T)
    # Off Hopper, rowwise scaling runs on kernels for E4M3 that write bf16.
    assert b_scales.numel() == 1 or (a.dtype, out.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    return out.copy_(a.double() @ b.double() * a_scales * b_scales)


def _scaled_grouped_mm(a, b, a_scales, b_scales, ends, *_):
    _passes_meta(torch._scaled_grouped_mm, a, b, a_scales, b_scales, ends)
    assert a_scales.dtype == torch.float8_e8m0fnu and len(a_scales) >= len(a)
    cuts_k = b.dim() == 2
    shape = (len(ends), len(a), b.shape[1]) if cuts_k else (len(a), b.shape[2])
    out = torch.full(shape, torch.nan, dtype=torch.bfloat16)  # Empty groups and later rows stay unwritten.
    a_scales, b_scales = a_scales.flatten(), b_scales.flatten()
    for group, (first, end) in enumerate(pairwise([0, *ends.tolist()])):
        left, right = (a[:, first:end], b[first:end].T) if cuts_k else (a[first:end], b[group].T)
        if end > first:
            result = _dequantize(left, a_scales) @ _dequantize(right, b_scales).T
            out[group if cuts_k else slice(first, end)] = result
        a_scales, b_scales = a_scales[_scale_count(*left.shape) :], b_scales[_scale_count(*right.shape) :]
    return out


@contextmanager
def imitating_a_b200():
    """Yields how often each of torch's operators has been called."""
    calls = Counter()

    def counted(name, function):
        return lambda *arguments, **options: calls.update([name]) or function(*arguments, **options)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.dict("os.environ", TIGON_TEST_SCALED_MM="1"),
    ):
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden.
            library.impl("_scaled_mm.out", counted("dense", _scaled_mm), "CPU")
            library.impl("_scaled_grouped_mm", counted("grouped", _scaled_grouped_mm), "CPU")
        yield calls
