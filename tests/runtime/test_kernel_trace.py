"""The summary of a step's kernels."""

from tigon.runtime.kernel_trace import Span, summarise


def test_overlapping_kernels_are_busy_once():
    profile = summarise(
        [
            Span(0, 3000, "void a::gemm<b::Tile>()"),
            Span(1000, 2000, "copy"),
            Span(8000, 10000, "void a::gemm<b::Tile>()"),
        ]
    )
    assert (profile.milliseconds, profile.busy_share, profile.launches) == (10, 0.5, 3)
    kernels = [(kernel.name, kernel.calls, kernel.milliseconds) for kernel in profile.kernels]
    assert kernels == [("gemm<Tile>()", 2, 5), ("copy", 1, 0)]
