"""Names the shards in a checkpoint's training state, and reads any region of a tensor back from them.

A rank stores its shard under the tensor's name and its region, as in `weight/master[0:16/128,0:64/64]`, where
each dimension has its start, its stop and the whole tensor's size. A whole tensor has its plain name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tigon.checkpoint.output_dir import damaged_error
from tigon.checkpoint.saved_names import STATE_FOLDER
from tigon.parallel.shards import Region
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.storage import wait_for_files

_SHARD_NAME = re.compile(r"(.+)\[(\d+:\d+/\d+(?:,\d+:\d+/\d+)*)\]")


def shard_name(name: str, region: Region | None) -> str:
    """Returns the name under which a region of a tensor is stored."""
    if not region or region.shape == region.frame:
        return name
    extents = zip(region.ranges, region.frame, strict=True)
    return f"{name}[{','.join(f'{part.start}:{part.stop}/{size}' for part, size in extents)}]"


class _StoredShard(NamedTuple):
    file: Path
    stored_name: str
    region: Region


class StoredTensors:
    """The tensors in a checkpoint's model files and training state. All ranks open it together."""

    def __init__(self, checkpoint: Path, host_group: HostGroup = SINGLE_PROCESS) -> None:
        self._checkpoint = checkpoint
        self._shards: dict[str, list[_StoredShard]] = defaultdict(list)
        patterns = ("*.safetensors", f"{STATE_FOLDER}/*.safetensors")
        names = host_group.run_on_rank0(
            lambda: [file.relative_to(checkpoint) for each in patterns for file in checkpoint.glob(each)]
        )
        for headers in host_group.run_on_all(partial(self._read_share_of_headers, names, host_group)):
            for name, shard in headers:
                self._shards[name].append(shard)
        self.state_names = {name for name, (shard, *_) in self._shards.items() if shard.file.parent.name}

    def frame_of(self, name: str) -> tuple[int, ...] | None:
        """Returns a tensor's shape or a finer view of it, or None if the checkpoint lacks the tensor."""
        return self._shards[name][0].region.frame if name in self._shards else None

    def read(self, name: str, region: Region | None = None) -> Tensor:
        """Returns a region of a tensor, or all of it. Files are memory-mapped, so nothing else is read."""
        shards = self._shards[name]
        frame = shards[0].region.frame
        if (stored := sum(shard.region.numel for shard in shards)) != math.prod(frame):
            raise damaged_error(
                self._checkpoint, f"it has {stored} of the {math.prod(frame)} values of {name}"
            )
        if region and region.frame != frame:  # Only adapters are viewed in two ways, and they are small.
            return region.of(self.read(name))
        region, values = region or Region.whole(frame), None
        for shard in shards:
            if common := region.intersection(shard.region):
                # The file is opened for each shard, so that the process maps only one at a time.
                with safe_open(self._checkpoint / shard.file, "pt") as file:
                    piece = common.within(shard.region).of(file.get_tensor(shard.stored_name))
                if common == region:
                    return piece
                values = piece.new_empty(region.shape) if values is None else values
                common.within(region).of(values).copy_(piece)
        assert values is not None
        return values

    def _read_share_of_headers(
        self, names: Sequence[Path], host_group: HostGroup
    ) -> list[tuple[str, _StoredShard]]:
        wait_for_files(self._checkpoint / name for name in names)
        shards = []
        for file in names[host_group.rank :: host_group.size]:
            try:
                with safe_open(self._checkpoint / file, "pt") as opened:
                    for stored_name in opened.keys():  # noqa: SIM118
                        name, region = _parse(stored_name, opened.get_slice(stored_name).get_shape())
                        shards.append((name, _StoredShard(file, stored_name, region)))
            except (OSError, SafetensorError) as error:
                raise damaged_error(self._checkpoint, f"{file.name}: {error}") from error
        return shards


def _parse(stored_name: str, shape: Sequence[int]) -> tuple[str, Region]:
    if not (match := _SHARD_NAME.fullmatch(stored_name)):
        return stored_name, Region.whole(shape)
    extents = [list(map(int, re.split("[:/]", each))) for each in match[2].split(",")]
    return match[1], Region(tuple(size for *_, size in extents), tuple(range(a, b) for a, b, _ in extents))
