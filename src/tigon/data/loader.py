"""Prepares the coming steps' batches in the background while the device trains on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from transformers import PreTrainedConfig

from tigon.data.order import PlannedStep
from tigon.models.batch import PackedBatch, Sample, pack_samples

# Enough to ride out one slow step; more would only hold more pinned memory.
STEPS_AHEAD = 2

LoadedStep = tuple[PlannedStep, list[PackedBatch]]


def load_steps(
    steps: Iterable[PlannedStep],
    sample_at: Callable[[int], Sample],
    model_config: PreTrainedConfig,
    *,
    pin: bool,
    decoders: int = 1,
) -> Generator[LoadedStep, None, None]:
    """Yields each step with its packed micro-batches. An error surfaces at the step that it belongs to."""
    # Threads suffice: Pillow, NumPy and torch release the interpreter lock for the heavy parts.
    decoding = ThreadPoolExecutor(decoders, thread_name_prefix="tigon-decode")
    packing = ThreadPoolExecutor(1, thread_name_prefix="tigon-pack")

    def load(step: PlannedStep) -> LoadedStep:
        # `map` queues its work at once, so all the micro-batches share the decoders.
        decoded = [decoding.map(sample_at, indices) for indices in step.micro_batches]
        batches = (pack_samples(list(samples), model_config) for samples in decoded)
        return step, [batch.pin_memory() if pin else batch for batch in batches]

    ahead: deque[Future[LoadedStep]] = deque()
    try:
        for step in steps:
            ahead.append(packing.submit(load, step))
            if len(ahead) > STEPS_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        decoding.shutdown(cancel_futures=True)
        packing.shutdown(cancel_futures=True)
