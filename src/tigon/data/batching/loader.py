"""Prepares the coming steps' batches in the background while the device trains on this one."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from transformers import PreTrainedConfig

from tigon.data.batching.order import PlannedStep
from tigon.data.batching.windows import RowEntry
from tigon.data.examples import RowEncoder
from tigon.data.mixture import EncodedRow
from tigon.errors import TigonError
from tigon.models.batch import Sample
from tigon.models.prefixes import pack_for_training
from tigon.runtime.cores import cores_of_rank
from tigon.runtime.host_group import HostGroup

# Enough to ride out one slow step; more would only hold more pinned memory.
STEPS_AHEAD = 2
# Each decoding thread holds a whole image, and competes for the interpreter lock.
_MAX_DECODING_THREADS = 16

LoadedStep = tuple[PlannedStep, list[Any]]  # A step comes with its packed micro-batches, or its prompts.


def decoding_threads(requested: int, host_group: HostGroup) -> int:
    """Returns the threads that `dataloader_num_workers` stands for. All ranks must call it together."""
    # One core is left to the thread that launches kernels.
    return requested or max(1, min(cores_of_rank(host_group) - 1, _MAX_DECODING_THREADS))


class StepLoader(Protocol):
    """Turns planned steps into loaded ones."""

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]: ...


@dataclass(frozen=True)
class PrefetchLoader:
    """Decodes media and packs micro-batches on background threads, `STEPS_AHEAD` steps ahead."""

    encoder: RowEncoder
    model_config: PreTrainedConfig
    pin: bool = False
    decoders: int = 1
    share_prefixes: bool = field(default=True, kw_only=True)

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]:
        """Yields each step with its packed micro-batches. A row that fails now joins the step's faults."""
        # Threads suffice: decoding, resizing and tokenising release the interpreter lock.
        planning = ThreadPoolExecutor(1, thread_name_prefix="tigon-plan")
        decoding = ThreadPoolExecutor(self.decoders, thread_name_prefix="tigon-decode")
        packing = ThreadPoolExecutor(1, thread_name_prefix="tigon-pack")
        planned = iter(steps)

        def start_next() -> Future[LoadedStep] | None:
            if (step := next(planned, None)) is None:
                return None
            entries = [[entry for item in items for entry in item] for items in step.micro_batches]
            # `map` queues its work at once, so the micro-batches of all the coming steps share the decoders.
            decoded = [decoding.map(self.samples, each) for each in entries]
            return packing.submit(self._pack, step, entries, decoded)

        ahead = deque(planning.submit(start_next) for _ in range(STEPS_AHEAD))
        try:
            while (started := ahead.popleft().result()) is not None:
                loaded = started.result()
                ahead.append(planning.submit(start_next))
                yield loaded
        finally:
            for pool in (planning, decoding, packing):
                pool.shutdown(cancel_futures=True)

    def _pack(
        self,
        step: PlannedStep,
        entries: Sequence[Sequence[RowEntry]],
        decoded: Iterable[Iterable[list[Sample] | EncodedRow]],
    ) -> LoadedStep:
        batches, faults = [], list(step.faults)
        for turn, results in enumerate(map(list, decoded)):
            faults += [result for result in results if isinstance(result, EncodedRow)]
            if samples := [sample for result in results if isinstance(result, list) for sample in result]:
                batches.append(self.collate(step.number, turn, entries[turn], samples))
        return replace(step, faults=faults), batches

    def collate(self, step: int, turn: int, entries: Sequence[RowEntry], samples: list[Sample]) -> Any:
        return pack_for_training(samples, self.model_config, self.share_prefixes, pins=self.pin)

    def samples(self, entry: RowEntry) -> list[Sample] | EncodedRow:
        """Decodes a row's media, or returns the reason why that failed."""
        item = entry.item
        if entry.reread:
            if (encoded := entry.reread()).fault:
                return encoded
            (item,) = encoded.items
        try:
            return [self.encoder.sample(example) for example in item]
        except (TigonError, OSError) as error:
            return EncodedRow("", entry.origin, fault=str(error))
