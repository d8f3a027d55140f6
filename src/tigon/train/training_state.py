"""The tensors that make a resume exact: optimizer state, master weights and random number generators.

They are keyed by parameter name, in the same way for any optimizer. Each rank stores its own shards in files
of its own, and a resumed run reads whichever regions its layout needs.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tigon.checkpoint.model_files import SHARD_BYTES, ModelFiles
from tigon.checkpoint.saved_names import STATE_FOLDER
from tigon.checkpoint.stored_state import StoredTensors, shard_name
from tigon.checkpoint.writer import TensorEntry, TensorFiles, entry_of, entry_of_shard, split_into_files
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.optim.adamw import STATE_KINDS, ParameterState
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup

_RNG_PREFIX = "random/"


class TrainingState:
    """Views of every tensor that training changes. The device must be idle when they are read or set."""

    def __init__(
        self,
        step: TrainingStep,
        model: ModelFiles,
        device: torch.device,
        host_group: HostGroup = SINGLE_PROCESS,
    ) -> None:
        self._device, self._host_group = device, host_group
        self._stored_weights = {name: entry for name, entry in model.entries.items() if entry.trains}
        shards, trained, states = step.shards(), step.trained, step.optimizer.state()
        precision = step.settings.precision
        dtype = torch.bfloat16 if precision == "pure_bf16" else torch.float32
        self._entries: dict[str, TensorEntry] = {}
        self._updates = []
        for name in (name for group in step.groups if group.trains for name in group.parameters):
            local = shards[name]
            state = states[trained[name]] if name in trained else ParameterState({}, [])
            if name in model.rounded:
                self._entries[f"{name}/weight"] = entry_of_shard(local, local.dtype)
            # A sharded weight is its own master weight, so the master must be restored last.
            for kind in STATE_KINDS[: 2 + (precision == "bf16")]:
                self._entries[f"{name}/{kind}"] = entry_of_shard(local, dtype, state.values.get(kind))
            is_first = local.is_primary and not any(part.start for part in local.box.ranges)
            count = state.updates[:1]
            self._entries[f"{name}/updates"] = TensorEntry(
                (), torch.int32, count.copy, True, None, is_first and bool(count)
            )
            self._updates += [state.updates] if count else []

    @property
    def nbytes(self) -> int:
        """The size of the state of all ranks together."""
        return sum(entry.nbytes for entry in self._entries.values())

    def files(self) -> TensorFiles:
        """Returns the files that this rank writes.

        RNG states are captured now, and other tensors when they are written.
        """
        rank = self._host_group.rank
        own = {shard_name(name, e.box): e.own_part() for name, e in self._entries.items() if e.is_primary}
        own |= {_rng_name(kind, rank): entry_of(state) for kind, state in self._rng_states().items()}
        stem = f"{STATE_FOLDER}/tensors" + (f"-rank{rank}" if rank else "")
        return split_into_files(own, stem, SHARD_BYTES)

    def restore(self, checkpoint: Path) -> None:
        """Loads a checkpoint's weights, optimizer state and RNG states, resharding them as needed."""
        stored = StoredTensors(checkpoint, self._host_group)
        wanted = self._entries
        if (
            unused := {name for name in stored.state_names if not name.startswith(_RNG_PREFIX)}
            - wanted.keys()
        ):
            raise _mismatch(checkpoint, f"it has {min(unused)}, for which this run has no place")
        _copy_into(self._stored_weights | wanted, stored, checkpoint)
        for first, *others in self._updates:
            for count in others:
                count.copy_(first)
        # A rank that the earlier run did not have keeps its own seed.
        for kind in self._rng_states():
            if (name := _rng_name(kind, self._host_group.rank)) in stored.state_names:
                state = stored.read(name).clone()
                torch.set_rng_state(state) if kind == "cpu" else torch.cuda.set_rng_state(state, self._device)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def restore_weights(self, checkpoint: Path) -> None:
        """Loads only a checkpoint's weights, after which training cannot continue."""
        _copy_into(self._stored_weights, StoredTensors(checkpoint, self._host_group), checkpoint)

    def _rng_states(self) -> dict[str, Tensor]:
        on_gpu = {"cuda": torch.cuda.get_rng_state(self._device)} if self._device.type == "cuda" else {}
        return {"cpu": torch.get_rng_state(), **on_gpu}


def _rng_name(kind: str, rank: int) -> str:
    return f"{_RNG_PREFIX}{kind}" + (f"/{rank}" if rank else "")


def _copy_into(entries: Mapping[str, TensorEntry], stored: StoredTensors, checkpoint: Path) -> None:
    for name, entry in entries.items():
        if (frame := stored.frame_of(name)) is None:
            raise _mismatch(checkpoint, f"it lacks {name}")
        # A frame may divide the tensor's last dimension in two.
        shape = tuple(entry.shape)
        if frame != shape and (*frame[: len(shape) - 1], math.prod(frame[len(shape) - 1 :])) != shape:
            raise _mismatch(checkpoint, f"it has {name} as {list(frame)}, and this run as {list(shape)}")
        if parts := list(entry.parts()):
            values = stored.read(name, entry.box).flatten()
            if values.dtype != entry.dtype:
                raise _mismatch(checkpoint, f"it has {name} as {values.dtype}, and this run as {entry.dtype}")
            for part, chunk in zip(parts, values.split([part.numel() for part in parts]), strict=True):
                part.copy_(chunk.view(part.shape) if isinstance(part, Tensor) else chunk)
        heartbeat.beat()


def _mismatch(checkpoint: Path, cause: str) -> TigonError:
    return TigonError(
        f"{checkpoint} does not fit this run: {cause}. Resume from a whole checkpoint, with the model, "
        "precision, finetuning_type, LoRA and freeze settings that it was trained with."
    )
