"""The tensors that make a resume exact: keyed by parameter name, and the same for either optimizer."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tigon.errors import TigonError
from tigon.train.output_folder import STATE_FOLDER, damaged
from tigon.train.saving import SHARD_BYTES, ModelFiles
from tigon.train.step import TrainingStep
from tigon.train.tensor_files import Entry, Files, entry_of, shard

_RANDOM = "random/"


class TrainingState:
    """Views of all that training changes. The device must be idle when they are read or overwritten."""

    def __init__(self, step: TrainingStep, model: ModelFiles, device: torch.device) -> None:
        self._device = device
        self._stored_weights = {name: entry for name, entry in model.entries.items() if entry.trains}
        trained = {name: p for group in step.groups if group.trains for name, p in group.parameters.items()}
        self._exact_weights = {
            f"{name}/weight": entry_of(trained[name], trains=True)
            for name in _not_stored_exactly(trained, self._stored_weights)
        }
        states = step.optimizer.state()
        self._updates = {f"{name}/updates": states[parameter].updates for name, parameter in trained.items()}
        self._optimizer = {
            f"{name}/{kind}": Entry(parameter.shape, parts[0].dtype, parts.copy, trains=True)
            for name, parameter in trained.items()
            for kind, parts in states[parameter].values.items()
        } | {name: entry_of(counts[0], trains=True) for name, counts in self._updates.items()}

    def files(self) -> Files:
        """The generators' states are taken now, and all else when it is written."""
        random = {f"{_RANDOM}cpu": entry_of(torch.get_rng_state())}
        if self._device.type == "cuda":
            random[f"{_RANDOM}cuda"] = entry_of(torch.cuda.get_rng_state(self._device))
        return shard(self._exact_weights | self._optimizer | random, f"{STATE_FOLDER}/tensors", SHARD_BYTES)

    def restore(self, checkpoint: Path) -> None:
        stored = _StoredTensors(checkpoint)
        wanted = self._exact_weights | self._optimizer
        if unused := {name for name in stored.state_names if not name.startswith(_RANDOM)} - wanted.keys():
            raise _misfit(checkpoint, f"it has {min(unused)}, for which this run has no place")
        stored.copy_into(self._stored_weights | wanted)
        for first, *others in self._updates.values():
            for count in others:
                count.copy_(first)
        torch.set_rng_state(stored.read(f"{_RANDOM}cpu").clone())
        if self._device.type == "cuda":
            if f"{_RANDOM}cuda" in stored.state_names:
                torch.cuda.set_rng_state(stored.read(f"{_RANDOM}cuda").clone(), self._device)
            torch.cuda.synchronize(self._device)

    def restore_weights(self, checkpoint: Path) -> None:
        """To the values that the checkpoint's model has. Training cannot go on afterwards."""
        _StoredTensors(checkpoint).copy_into(self._stored_weights)


class _StoredTensors:
    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self._file_of: dict[str, Path] = {}
        for file in (*checkpoint.glob("*.safetensors"), *checkpoint.glob(f"{STATE_FOLDER}/*.safetensors")):
            try:
                self._file_of |= dict.fromkeys(safe_open(file, "pt").keys(), file)
            except (OSError, SafetensorError) as error:
                raise damaged(checkpoint, f"{file.name}: {error}") from error
        self.state_names = {name for name, file in self._file_of.items() if file.parent != checkpoint}

    def read(self, name: str) -> Tensor:
        if name not in self._file_of:
            raise _misfit(self._checkpoint, f"it lacks {name}")
        # Opened for each tensor, so that the process maps one at a time.
        with safe_open(self._file_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def copy_into(self, entries: Mapping[str, Entry]) -> None:
        for name, entry in entries.items():
            values, parts = self.read(name), entry.parts()
            found, expected = (f"{each.dtype} {list(each.shape)}" for each in (values, entry))
            if found != expected:
                raise _misfit(self._checkpoint, f"it has {name} as {found}, and this run as {expected}")
            for part, piece in zip(parts, values.view(-1).split([p.numel() for p in parts]), strict=True):
                part.copy_(piece.view(part.shape))


def _not_stored_exactly(trained: Mapping[str, Tensor], stored: Mapping[str, Entry]) -> list[str]:
    """The model's files have the source's dtypes, which may be narrower than those that train."""
    exact: dict[int, bool] = {}
    for entry in stored.values():
        (place,) = entry.parts()
        memory = place.untyped_storage().data_ptr()
        exact[memory] = (
            exact.get(memory, True) and torch.promote_types(place.dtype, entry.dtype) == entry.dtype
        )
    return [name for name, p in trained.items() if not exact.get(p.untyped_storage().data_ptr())]


def _misfit(checkpoint: Path, cause: str) -> TigonError:
    return TigonError(
        f"{checkpoint} does not fit this run: {cause}. Resume from a whole checkpoint, with the model, "
        "precision, finetuning_type, LoRA and freeze settings that it was trained with."
    )
