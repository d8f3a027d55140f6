"""GPUs as data: those in gpus.toml, or the user's own figures."""

import difflib
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tigon.errors import TigonError

MEASURED = "h100"  # The time model was fitted to this one, and has been checked on no other.
# What it sustains on a large bf16 GEMM and on a copy, as shares of its peak rates.
_SUSTAINED_GEMM = 705 / 989
_SUSTAINED_COPY = 3.0 / 3.35

_Figure = Annotated[float, Field(ge=1e-3, le=1e6)]


class Gpu(BaseModel):
    """A GPU's memory, peak rates and links. gpus.toml explains the fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str
    names: tuple[str, ...] = ()
    memory_gib: _Figure
    sms: Annotated[int, Field(ge=1, le=2**20)] = 132
    tflops: _Figure
    memory_tb_s: _Figure
    link_gb_s: _Figure = 25
    domain: Annotated[int, Field(ge=1, le=2**20)] = 8
    network_gb_s: _Figure = 12.5
    host_gb_s: _Figure = 25
    narrowest: Literal["bf16", "fp8", "mxfp8"] = "bf16"
    kernel_path: Literal["hopper", "library", "portable"] = "portable"
    is_tested: bool = False

    def has_format(self, gemm_format: str | None) -> bool:
        """Whether its tensor cores take fp8 or mxfp8. None stands for bf16."""
        order = ("bf16", "fp8", "mxfp8")
        return order.index(gemm_format or "bf16") <= order.index(self.narrowest)

    @property
    def sustained_flops(self) -> float:
        return self.tflops * 1e12 * _SUSTAINED_GEMM

    @property
    def sustained_bytes_per_second(self) -> float:
        return self.memory_tb_s * 1e12 * _SUSTAINED_COPY


@cache
def known_gpus() -> dict[str, Gpu]:
    """Returns the entries of gpus.toml by name."""
    entries = tomllib.loads(
        resources.files("tigon.runtime").joinpath("gpus.toml").read_text(encoding="utf-8")
    )
    return {name: Gpu(name=name, **entry) for name, entry in entries.items()}


def recognize(device_name: str) -> Gpu | None:
    """Returns the entry for a card that CUDA calls by this name, or None if it is not listed."""
    words = set(device_name.replace("-", " ").split())
    matches = (gpu for gpu in known_gpus().values() if any(words >= set(name.split()) for name in gpu.names))
    return next(matches, None)


def find_gpu(name_or_file: str) -> Gpu:
    """Returns the GPU that `--gpu` names: an entry of gpus.toml, or a TOML file of the user's."""
    known = known_gpus()
    if gpu := known.get(name_or_file.lower()):
        return gpu
    if (path := Path(name_or_file)).suffix.lower() == ".toml":
        return _read_gpu(path)
    close = difflib.get_close_matches(name_or_file.lower(), known, n=1)
    raise TigonError(
        f"Unknown GPU {name_or_file!r}. {f'Did you mean {close[0]}? ' if close else ''}"
        f"Choose from {', '.join(sorted(known))}, or give a .toml file of your own figures."
    )


def _read_gpu(path: Path) -> Gpu:
    """Reads a user's figures. The key `like` names a known entry that supplies those left out."""
    try:
        entry = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TigonError(f"{path} is not valid TOML in UTF-8: {error}") from None
    like = entry.pop("like", None)
    if like is not None and str(like).lower() not in known_gpus():
        raise TigonError(f"{path}: like: {like} is not one of {', '.join(sorted(known_gpus()))}.")
    base = {} if like is None else known_gpus()[str(like).lower()].model_dump()
    try:
        return Gpu.model_validate(base | entry | {"name": path.name})
    except ValidationError as error:
        problems = "; ".join(f"{each['loc'][0]}: {each['msg'].lower()}" for each in error.errors())
        keys = ", ".join(["like", *list(Gpu.model_fields)[2:]])
        raise TigonError(f"{path}: {problems}. The keys are {keys}.") from None
