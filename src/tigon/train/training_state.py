"""The tensors that make a resume exact: optimizer state, master weights and random number generators.

They are keyed by parameter name, and stored in the same way for any optimizer or parallel layout.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tigon.checkpoint.model_files import SHARD_BYTES, ModelFiles
from tigon.checkpoint.output_dir import damaged_error
from tigon.checkpoint.saved_names import STATE_FOLDER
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

    def files(self) -> TensorFiles:
        """Returns the files to write.

        RNG states are captured now, and other tensors when they are written.
        """
        random = {
            _rng_name(kind, rank): replace(entry_of(state), is_local=rank == self._host_group.rank)
            for kind, state in self._rng_states().items()
            for rank in range(self._host_group.size)
        }
        return split_into_files(self._entries | random, f"{STATE_FOLDER}/tensors", SHARD_BYTES)

    def restore(self, checkpoint: Path) -> None:
        """Loads a checkpoint's weights, optimizer state and RNG states, resharding them as needed."""
        stored = _StoredTensors(checkpoint)
        wanted = self._entries
        if (
            unused := {name for name in stored.state_names if not name.startswith(_RNG_PREFIX)}
            - wanted.keys()
        ):
            raise _mismatch(checkpoint, f"it has {min(unused)}, for which this run has no place")
        stored.copy_into(self._stored_weights | wanted)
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
        _StoredTensors(checkpoint).copy_into(self._stored_weights)

    def _rng_states(self) -> dict[str, Tensor]:
        on_gpu = {"cuda": torch.cuda.get_rng_state(self._device)} if self._device.type == "cuda" else {}
        return {"cpu": torch.get_rng_state(), **on_gpu}


def _rng_name(kind: str, rank: int) -> str:
    return f"{_RNG_PREFIX}{kind}" + (f"/{rank}" if rank else "")


class _StoredTensors:
    """The tensors in a checkpoint's model files and training state files."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self._file_of: dict[str, Path] = {}
        for file in (*checkpoint.glob("*.safetensors"), *checkpoint.glob(f"{STATE_FOLDER}/*.safetensors")):
            try:
                self._file_of |= dict.fromkeys(safe_open(file, "pt").keys(), file)
            except (OSError, SafetensorError) as error:
                raise damaged_error(checkpoint, f"{file.name}: {error}") from error
        self.state_names = {name for name, file in self._file_of.items() if file.parent != checkpoint}

    def read(self, name: str) -> Tensor:
        if name not in self._file_of:
            raise _mismatch(self._checkpoint, f"it lacks {name}")
        # The file is opened for each tensor, so that the process maps only one at a time.
        with safe_open(self._file_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def copy_into(self, entries: Mapping[str, TensorEntry]) -> None:
        for name, entry in entries.items():
            values, parts = self.read(name), entry.parts()
            found, expected = (f"{each.dtype} {list(each.shape)}" for each in (values, entry))
            if found != expected:
                raise _mismatch(self._checkpoint, f"it has {name} as {found}, and this run as {expected}")
            if parts:
                own = (entry.box.of(values) if entry.box else values).flatten()
                for part, chunk in zip(parts, own.split([p.numel() for p in parts]), strict=True):
                    part.copy_(chunk.view(part.shape) if isinstance(part, Tensor) else chunk)
            heartbeat.beat()


def _mismatch(checkpoint: Path, cause: str) -> TigonError:
    return TigonError(
        f"{checkpoint} does not fit this run: {cause}. Resume from a whole checkpoint, with the model, "
        "precision, finetuning_type, LoRA and freeze settings that it was trained with."
    )
