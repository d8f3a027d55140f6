"""Seeded delays on the host and on every CUDA stream, which turn a missing wait into a wrong result."""

import random
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from tigon.bench.mirror import replacing
from tigon.ops.library import kernels

_TRANSFERS = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce", "all_to_all_single")
_OPERATORS = ("layer_forward", "layer_backward", "experts_forward", "experts_backward", "gather_rows")
# Ranks that share a GPU take turns of about 2 ms, so a delay must be longer to change any order.
_MAX_SECONDS = 6e-3
_CYCLES_PER_SECOND = 1.7e9


@contextmanager
def delayed(seed, device):
    """Inside, the operators, the transfers and the work on side streams each start late now and then."""
    draw = random.Random(f"{seed} {dist.get_rank()}").random
    on_gpu, set_stream = device.type == "cuda", torch.cuda.set_stream
    detour = torch.cuda.Stream(device) if on_gpu else None

    def is_due(chance):
        return draw() < chance and not (on_gpu and torch.cuda.is_current_stream_capturing())

    def delay_stream():
        torch.cuda._sleep(int(draw() * _MAX_SECONDS * _CYCLES_PER_SECOND))

    def late_operator(operator):
        def call(*arguments):
            if is_due(0.05):
                time.sleep(draw() * _MAX_SECONDS)
            if on_gpu and is_due(0.1):
                delay_stream()
            return operator(*arguments)

        return call

    def late_transfer(start, is_async):
        def call(*arguments, **options):
            if not (on_gpu and is_due(0.25)):
                return start(*arguments, **options)
            if not options.get("async_op", is_async):
                delay_stream()
                return start(*arguments, **options)
            # NCCL's own stream is out of reach, but waits for the stream from which a transfer starts.
            detour.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(detour):
                delay_stream()
                return start(*arguments, **options)

        return call

    def set_late_stream(stream):
        set_stream(stream)
        if stream != torch.cuda.default_stream() and is_due(0.25):
            delay_stream()

    starts = {name: late_transfer(getattr(dist, name), False) for name in _TRANSFERS}
    starts |= {name: late_transfer(getattr(dist, name), True) for name in ("isend", "irecv")}
    with ExitStack() as stack:
        stack.enter_context(replacing(starts))
        stack.enter_context(mock.patch.object(torch.cuda, "set_stream", set_late_stream))
        for name in _OPERATORS:
            stack.enter_context(mock.patch.object(kernels, name, late_operator(getattr(kernels, name))))
        yield
