"""Reads a safetensors checkpoint, and maps each stored tensor to its parameter in a transformers model.

Loading and saving use the same mapping, so a saved model has its source's keys, shapes and dtypes.
transformers cannot be left to do this. It decides by shape alone whether to transpose stacked expert weights,
which misreads square ones, and it saves them in its own layout rather than the source's.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tigon.checkpoint import block_fp8
from tigon.errors import TigonError
from tigon.parallel.shards import Shard, chunk_of
from tigon.runtime.files import read_json_object

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}
# A file stores a layer's experts either stacked in two 3-D tensors, or as three matrices per expert.
STACKED_EXPERTS = re.compile(r".*\.experts\.(gate_up_proj|down_proj)")
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_Shaped = Mapping[str, torch.Tensor] | Mapping[str, Shard]


@dataclass(frozen=True)
class StoredTensor:
    """The file, shape and dtype of one tensor in a checkpoint."""

    file: Path
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Checkpoint:
    """The weights in a model's folder.

    Opening a checkpoint reads only the files' headers. An FP8 matrix appears as the bf16 matrix that it
    encodes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors = {
            name: stored for file in weight_files(folder) for name, stored in _header(file).items()
        }
        if not self.tensors:
            raise TigonError(f"The weight files in {folder} hold no tensors. Download the model again.")
        self._scales: dict[str, tuple[StoredTensor, tuple[int, int]]] = {}
        if fp8_names := [
            name for name, stored in self.tensors.items() if stored.dtype == torch.float8_e4m3fn
        ]:
            self._attach_scales(fp8_names)

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor, which a few fp32 norms or buffers do not change."""
        return max(self.tensors.values(), key=lambda stored: stored.shape.numel()).dtype

    def read(self, name: str) -> torch.Tensor:
        """Returns one tensor by its stored name."""
        tensor = _read(self.tensors[name].file, name)
        if name not in self._scales:
            return tensor
        scales, block = self._scales[name]
        return block_fp8.dequantize(tensor, _read(scales.file, name + block_fp8.SCALE_SUFFIX), block)

    def model_names(self, state: _Shaped) -> dict[str, str]:
        """Maps each stored name to the model's name for it.

        They differ for a text model that was extracted from a multimodal one, whose files keep the multimodal
        names.
        """
        if any(".language_model." in name for name in state):
            return {name: name for name in self.tensors}
        return {name: name.replace("model.language_model.", "model.", 1) for name in self.tensors}

    def stored_views(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Maps each stored tensor that the model uses to a view of its memory, in the stored layout."""
        transposed = self._transposes_experts(state)
        stored_views = {}
        for stored, name in self.model_names(state).items():
            if name in state:
                stored_views[stored] = (
                    state[name].mT if transposed and STACKED_EXPERTS.fullmatch(name) else state[name]
                )
            elif found := _one_expert(name, state):
                stacked, index, rows = found
                stored_views[stored] = state[stacked][index, rows.start : rows.stop]
        return stored_views

    def stored_shards(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        """Maps each stored tensor that the model uses to this rank's shard of it, in the stored layout."""
        transposed = self._transposes_experts(shards)
        stored_shards = {}
        for stored, name in self.model_names(shards).items():
            if name in shards:
                is_transposed = transposed and STACKED_EXPERTS.fullmatch(name)
                stored_shards[stored] = shards[name].transposed() if is_transposed else shards[name]
            elif found := _one_expert(name, shards):
                stored_shards[stored] = shards[found[0]].expert(*found[1:])
        return stored_shards

    def misread_by_transformers(self, state: _Shaped) -> bool:
        """Returns whether some expert weights are stored transposed, which a square shape hides."""
        square = (
            state[name].shape[1] == state[name].shape[2] for name in self._stacked_experts(state).values()
        )
        return self._transposes_experts(state) and any(square)

    def _attach_scales(self, names: list[str]) -> None:
        block = block_fp8.block_shape_of(read_json_object(self.folder / "config.json"), self.folder)
        for name in names:
            stored, scales = self.tensors[name], self.tensors.pop(name + block_fp8.SCALE_SUFFIX, None)
            if not (block and scales and scales.shape == block_fp8.scale_shape(stored.shape, block)):
                raise TigonError(
                    f"{stored.file} stores {name} as FP8, without a scale for each block of config.json's "
                    "weight_block_size. Download the model again, or use its bf16 release."
                )
            self.tensors[name], self._scales[name] = replace(stored, dtype=torch.bfloat16), (scales, block)

    def _transposes_experts(self, state: _Shaped) -> bool:
        # transformers holds [E, 2I, H] and [E, H, I]; Qwen3-VL is released as [E, H, 2I] and [E, I, H].
        # At most one of the pair is square, so the other tells the layout of both.
        return any(
            self.tensors[stored].shape != state[name].shape
            for stored, name in self._stacked_experts(state).items()
        )

    def _stacked_experts(self, state: _Shaped) -> dict[str, str]:
        names = self.model_names(state).items()
        return {stored: name for stored, name in names if name in state and STACKED_EXPERTS.fullmatch(name)}


def _read(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def _one_expert(name: str, state: _Shaped) -> tuple[str, int, range] | None:
    """Locates a separately stored expert matrix, as Qwen3-MoE releases them.

    It returns the name of the stacked parameter, the expert's index and the matrix's rows.
    """
    if not (match := ONE_EXPERT.fullmatch(name)):
        return None
    experts, index, projection = match[1], int(match[2]), match[3]
    stacked = f"{experts}.down_proj" if projection == "down" else f"{experts}.gate_up_proj"
    if stacked not in state or index >= state[stacked].shape[0]:
        return None
    rows = state[stacked].shape[1]
    return stacked, index, range(rows) if projection == "down" else chunk_of(rows, projection == "up", 2)


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files of the model in a folder."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise TigonError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights are read; "
            "transformers' save_pretrained converts others."
        )
    file_of_tensor = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(file_of_tensor, dict):
        raise TigonError(f"{folder / INDEX_FILE} has no weight_map. Download the model again.")
    return [folder / name for name in sorted(set(map(str, file_of_tensor.values())))]


def _header(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            described = {name: (part.get_shape(), part.get_dtype()) for name, part in slices.items()}
    except (OSError, SafetensorError) as error:
        raise TigonError(f"Cannot read the weights in {path} ({error}). Download the file again.") from error
    for name, (_, dtype) in described.items():
        if dtype not in DTYPES:
            raise TigonError(f"{path} stores {name} as {dtype}, which cannot be trained. Use bf16 weights.")
    return {
        name: StoredTensor(path, torch.Size(shape), DTYPES[dtype])
        for name, (shape, dtype) in described.items()
    }
