"""Merges adapters into a checkpoint lazily, as its tensors are read, keeping its names and layout."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tigon.checkpoint.adapter_stack import find_adapter
from tigon.checkpoint.block_fp8 import BLOCK
from tigon.checkpoint.provenance import WeightsRecord
from tigon.checkpoint.reader import STACKED_EXPERTS, Checkpoint
from tigon.checkpoint.stored_adapter import (
    LowRank,
    StoredAdapter,
    parameter_names,
    parameter_shapes,
    stacked_place,
)
from tigon.models.families import spec_of
from tigon.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_CHUNK_ELEMENTS = 2**22  # The allocator reuses buffers of this size, and maps larger ones anew each time.

Change = Tensor | LowRank  # A tensor replaces the weight.


def merged(source: Checkpoint, config: "PreTrainedConfig", adapters: Sequence[WeightsRecord]) -> Checkpoint:
    """Merges the adapters in turn. If one changes the head or the embedding, this unties them in `config`."""
    if not adapters:
        return source
    checkpoint = MergedCheckpoint(source, spec_of(config), adapters)
    if checkpoint.unties:
        for part in (config, config.get_text_config()):
            part.tie_word_embeddings = False
    return checkpoint


class MergedCheckpoint(Checkpoint):
    """A checkpoint with adapters merged in. Any rows of any tensor can be merged on their own, on any device.

    Each adapter's sum is rounded to the stored dtype, so merging two equals exporting one and then the other.
    """

    def __init__(self, source: Checkpoint, spec: ModelSpec, adapters: Sequence[WeightsRecord]) -> None:
        self._source, self.folder, self.tensors = source, source.folder, dict(source.tensors)
        names, shapes = parameter_names(source, spec), parameter_shapes(source, spec)
        self.adapters = [StoredAdapter(find_adapter(each.name), shapes) for each in adapters]
        by_parameter: defaultdict[str, list[Change]] = defaultdict(list)
        for adapter in self.adapters:
            for name, tensor in adapter.whole.items():
                by_parameter[name].append(tensor)
            for name, factors in adapter.factors.items():
                by_parameter[name].append(factors)

        tied = (f"{spec.embedding_path}.weight", f"{spec.head}.weight")
        self.unties = any(name in by_parameter for name in tied)
        self._copy_of: dict[str, str] = {}
        for name in set(tied) - set(names.values()) if self.unties else ():
            original = self._copy_of[name] = next(stored for stored in names if names[stored] in tied)
            self.tensors[name], names[name] = self.tensors[original], name

        self._changes: dict[str, list[Change]] = {}
        is_transposed = any(
            self.tensors[stored].shape != shapes[name]
            for stored, name in names.items()
            if STACKED_EXPERTS.fullmatch(name)
        )
        for stored, name in names.items():
            if place := stacked_place(name):
                changes = [_of_expert(each, *place[1:]) for each in by_parameter.get(place[0], ())]
            else:
                flips = is_transposed and STACKED_EXPERTS.fullmatch(name)
                changes = [each.mT if flips else each for each in by_parameter.get(name, ())]
            if changes:
                self._changes[stored] = changes

    def is_changed(self, name: str) -> bool:
        return name in self._changes

    def read_unmerged(self, name: str) -> Tensor:
        """Returns a tensor as the source has it."""
        return self._source.read(self._copy_of.get(name, name))

    def row_ranges(self, name: str) -> Iterator[slice]:
        """Splits a tensor's first dimension into ranges of a few megabytes, which split no FP8 block."""
        shape = self.tensors[name].shape
        if len(shape) < 2 or any(map(_normalizes_columns, self._changes.get(name, ()))):
            yield slice(None)
            return
        multiple = BLOCK if len(shape) == 2 else 1
        step = max(1, _CHUNK_ELEMENTS // (multiple * shape[1:].numel())) * multiple
        yield from (slice(start, start + step) for start in range(0, shape[0], step))

    def merge_rows(self, name: str, rows: slice, values: Tensor) -> Tensor:
        """Takes `values`, which are these rows of the unmerged tensor, and returns them merged."""
        for change in self._changes.get(name, ()):
            values = (
                change[rows].to(values) if isinstance(change, Tensor) else change.rows(rows).add_to(values)
            )
        return values

    def read(self, name: str) -> Tensor:
        stored = self.read_unmerged(name)
        if not self.is_changed(name):
            return stored
        values = torch.empty_like(stored)
        for rows in self.row_ranges(name):
            values[rows] = self.merge_rows(name, rows, stored[rows])
        return values


def _of_expert(change: Change, index: int, half: int | None) -> Change:
    if isinstance(change, Tensor):
        return change[index] if half is None else change[index].chunk(2)[half]
    change, width = change.expert(index), change.b.shape[1] // 2
    return change if half is None else change.rows(slice(half * width, (half + 1) * width))


def _normalizes_columns(change: Change) -> bool:
    return isinstance(change, LowRank) and change.magnitude is not None and change.magnitude.shape[1] > 1
