"""The tensors of a safetensors checkpoint, and where each one lives in a transformers model.

Loading copies into these places and saving copies out of them, so a saved model has its source's keys,
shapes and dtypes. transformers cannot be left to do this: it decides by shape alone whether to transpose
an expert bank, which misreads a square one, and it saves the banks in its own layout, not the source's.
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
EXPERT_BANK = re.compile(r".*\.experts\.(gate_up_proj|down_proj)")
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_Shaped = Mapping[str, torch.Tensor] | Mapping[str, Shard]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Checkpoint:
    """Opening one reads only the files' headers. A matrix in FP8 counts as the bf16 one it stands for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors = {
            name: stored for file in weight_files(folder) for name, stored in _header(file).items()
        }
        if not self.tensors:
            raise TigonError(f"The weight files in {folder} hold no tensors. Download the model again.")
        self._scales: dict[str, tuple[StoredTensor, tuple[int, int]]] = {}
        if narrow := [name for name, stored in self.tensors.items() if stored.dtype == torch.float8_e4m3fn]:
            self._take_scales(narrow)

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor, which a few fp32 norms or buffers do not change."""
        return max(self.tensors.values(), key=lambda stored: stored.shape.numel()).dtype

    def read(self, name: str) -> torch.Tensor:
        tensor = _read(self.tensors[name].file, name)
        if name not in self._scales:
            return tensor
        scales, block = self._scales[name]
        return block_fp8.expand(tensor, _read(scales.file, name + block_fp8.SCALE_SUFFIX), block)

    def held_names(self, state: _Shaped) -> dict[str, str]:
        """The model's name for each stored one. Text models cut from multimodal ones keep those names."""
        if any(".language_model." in name for name in state):
            return {name: name for name in self.tensors}
        return {name: name.replace("model.language_model.", "model.", 1) for name in self.tensors}

    def places(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """For each stored tensor that the model has a use for, a view of the model's memory in its layout."""
        transposed = self._transposes_experts(state)
        places = {}
        for stored, name in self.held_names(state).items():
            if name in state:
                places[stored] = state[name].mT if transposed and EXPERT_BANK.fullmatch(name) else state[name]
            elif found := _one_expert(name, state):
                bank, index, rows = found
                places[stored] = state[bank][index, rows.start : rows.stop]
        return places

    def pieces(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        """The same for a model of which a rank may hold only a part."""
        transposed = self._transposes_experts(shards)
        pieces = {}
        for stored, name in self.held_names(shards).items():
            if name in shards:
                is_turned = transposed and EXPERT_BANK.fullmatch(name)
                pieces[stored] = shards[name].transposed() if is_turned else shards[name]
            elif found := _one_expert(name, shards):
                pieces[stored] = shards[found[0]].expert(*found[1:])
        return pieces

    def misread_by_transformers(self, state: _Shaped) -> bool:
        """Whether some bank is stored transposed although its shape does not show it."""
        square = (state[name].shape[1] == state[name].shape[2] for name in self._banks(state).values())
        return self._transposes_experts(state) and any(square)

    def _take_scales(self, names: list[str]) -> None:
        block = block_fp8.block_of(read_json_object(self.folder / "config.json"), self.folder)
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
            self.tensors[stored].shape != state[name].shape for stored, name in self._banks(state).items()
        )

    def _banks(self, state: _Shaped) -> dict[str, str]:
        names = self.held_names(state).items()
        return {stored: name for stored, name in names if name in state and EXPERT_BANK.fullmatch(name)}


def _read(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def _one_expert(name: str, state: _Shaped) -> tuple[str, int, range] | None:
    """Qwen3-MoE is released with three matrices for each expert: these rows of that expert in that bank."""
    if not (match := ONE_EXPERT.fullmatch(name)):
        return None
    experts, index, projection = match[1], int(match[2]), match[3]
    bank = f"{experts}.down_proj" if projection == "down" else f"{experts}.gate_up_proj"
    if bank not in state or index >= state[bank].shape[0]:
        return None
    rows = state[bank].shape[1]
    return bank, index, range(rows) if projection == "down" else chunk_of(rows, projection == "up", 2)


def weight_files(folder: Path) -> list[Path]:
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
