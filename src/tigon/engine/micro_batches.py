"""Lines up the ranks' micro-batches, so that all ranks run the same collectives whatever their data holds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.engine.cuda_graphs import padded_rows
from tigon.metrics.flops import Counts, FlopCounter, Work, rows_in
from tigon.models.batch import PackedBatch, Patches, Sample, pack_samples
from tigon.models.families import spec_of
from tigon.models.passes import PassInputs
from tigon.models.patch.trainer_inputs import with_blank_image
from tigon.parallel.mesh import Mesh
from tigon.parallel.pipeline import Pipeline
from tigon.parallel.sequence import SequenceParallel


class StepTotals(NamedTuple):
    """What all ranks know of a step before they begin it."""

    largest: list[Counts]  # For each position in the step, the largest micro-batch that any rank has there.
    micro_batches: int  # Their number over all ranks.
    loss_count: int  # The labelled tokens, or the pairs, that the summed loss is divided by.
    work: Work

    @property
    def has_media(self) -> bool:
        return any(counts.frame_lengths for counts in self.largest)


class MicroBatch(NamedTuple):
    """A micro-batch as this rank runs it."""

    parallel: SequenceParallel  # Its `batch` is this rank's rows, still on the host.
    largest: Counts  # Of those that the ranks run at the same time. Memory is planned for it.
    is_dummy: bool  # It only keeps this rank's collectives in step, and its loss counts for nothing.


class MicroBatcher:
    """Turns the batches that a rank is given into those that it runs on its pipeline `stages`.

    Each data-parallel rank is given its own batches. The ranks of one pipeline, context or tensor-parallel
    group are all given the same ones.
    """

    def __init__(
        self, config: PreTrainedConfig, mesh: Mesh, stages: Sequence[int], count_flops: FlopCounter
    ) -> None:
        self._config, self._mesh, self._stages, self._count_flops = config, mesh, stages, count_flops
        self._dims = dims = spec_of(config).dims(config)
        # For each stage after the first, the deepstack features that must be sent on to it.
        later_stages = mesh.layout.stages(dims.layers)[1:]
        self._features_sent = [max(0, dims.deepstack_layers - layers.start) for layers in later_stages]
        # Up to so many rows, a rank may replay CUDA graphs with the experts' collectives between them.
        self.max_graph_rows = 0.0
        self._copy_stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None

    def build_pipeline(self, forward_passes: int, dtype: torch.dtype) -> Pipeline | None:
        """The schedule of this rank's stages, if the mesh has a pipeline."""
        if not self._mesh.pipeline:
            return None
        inputs = [0, *(forward_passes * (1 + features) for features in self._features_sent)]
        return Pipeline(self._mesh, inputs, self._dims.hidden_size, dtype)

    def totals(self, batches: Sequence[PackedBatch], count: Callable[[PackedBatch], int]) -> StepTotals:
        """Exchanges the batches' sizes between the ranks, on the host."""
        # Of the ranks that are given the same batches, only the first reports them.
        own = batches if self._mesh.index("pipeline", "context", "tensor") == 0 else ()
        sizes = list(map(Counts.of, own))
        reports = self._mesh.host_group.gather((sizes, sum(map(count, own)), self._count_flops.work(own)))
        sizes_by_rank, counts, works = zip(*reports, strict=True)
        positions = range(max(map(len, sizes_by_rank)))
        largest = [_upper_bound([each[at] for each in sizes_by_rank if at < len(each)]) for at in positions]
        work = Work(*map(sum, zip(*works, strict=True)))
        return StepTotals(largest, sum(map(len, sizes_by_rank)), sum(counts), work)

    def may_replay(self, largest: Counts) -> bool:
        """Whether some rank may replay graphs around the experts' collectives for these micro-batches."""
        return rows_in(largest) <= self.max_graph_rows

    def _max_rows(self, largest: Counts) -> int:
        """The most rows that any rank has, with the padding of a graph."""
        rows = max(rows_in(largest), self._dummy.rows)
        return padded_rows(rows) if self.may_replay(largest) else rows

    def micro_batch(self, batches: Sequence[PackedBatch], totals: StepTotals, index: int) -> MicroBatch:
        """The micro-batch at `index`, or a dummy if this rank has run out of them."""
        is_dummy = index >= len(batches)
        batch = self._dummy if is_dummy else batches[index]
        largest = totals.largest[index]
        # If any rank runs the tower, all must. So must a first stage that sends features on, because a
        # pipeline's messages have one shape, with images or without.
        runs_tower = 0 in self._stages and (largest.frame_lengths or any(self._features_sent))
        blank = self._blank_image if runs_tower else None
        parallel = SequenceParallel(batch, self._mesh, self._dims.vocab_size, blank, self._max_rows(largest))
        return MicroBatch(parallel, largest, is_dummy)

    def inputs(self, micro_batch: MicroBatch, stage: int, incoming: Sequence[Tensor]) -> PassInputs:
        """What a stage reads, on the device. `incoming` is the message from the stage before."""
        batch = micro_batch.parallel.batch
        batch = batch if stage == 0 else replace(batch, patches=None, features=None)
        return PassInputs(self._to_device(batch), list(incoming))

    def _to_device(self, batch: PackedBatch) -> PackedBatch:
        device = self._mesh.device
        if self._copy_stream is None:
            return batch.to(device)
        # The host runs ahead of the GPU, so on a stream of its own the copy overlaps the micro-batch before.
        with torch.cuda.stream(self._copy_stream):
            moved = batch.to(device)
        compute = torch.cuda.current_stream(device)
        compute.wait_stream(self._copy_stream)
        moved.record_stream(compute)
        return moved

    @cached_property
    def _dummy(self) -> PackedBatch:
        """A tiny batch. It has two samples, so that it is also a pair for DPO."""
        return pack_samples([Sample(*torch.zeros(2, 2, dtype=torch.int64, device="cpu"))] * 2, self._config)

    @cached_property
    def _blank_image(self) -> Patches | None:
        return with_blank_image(self._dummy, self._config).patches


def _upper_bound(batches: Sequence[Counts]) -> Counts:
    """Returns counts with as many labels, tokens, rows and patches as any of these have."""
    labelled, samples, frames, _ = zip(*batches, strict=True)
    longest = max(samples, key=sum)
    shared = sum(longest) - max(map(rows_in, batches))
    return Counts(max(labelled), longest, max(frames, key=sum), (shared,) if shared else ())
