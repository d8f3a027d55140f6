"""The keys of `tigon export`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tigon.config.keys.output import HubKeys
from tigon.config.keys.types import Section, UserPath
from tigon.errors import TigonError
from tigon.runtime.files import expand_home

ExportFormat = Literal["merged", "fp8", "vllm", "sglang"]


class ExportKeys(Section):
    """Export

    `tigon export` reads only these keys, and those for [uploading](#uploading). The guide is docs/serving.md.
    """

    model_name_or_path: Annotated[str, Field(min_length=1)] | None = None
    """The model to export. If unset, it is the one that the last adapter was trained on."""
    adapter_name_or_path: str | None = None
    """LoRA adapters in safetensors, from Tigon or PEFT, to merge in turn."""
    allow_other_base: bool = False
    """Merge into other base weights than the adapter was trained on."""
    export_format: ExportFormat = "merged"
    """`merged` is a whole model in the base model's dtypes, and `fp8` is that model in block-scaled FP8.
    `vllm` and `sglang` are the adapter alone, as that server reads it."""
    export_dir: UserPath | None = None
    """The folder to write. If unset, it is `FOLDER-FORMAT`, beside the folder that is exported. It is
    refused if it holds files, unless `overwrite_output_dir` is true."""
    export_size: Annotated[float, Field(gt=0, le=10**6)] = 5
    """The largest size of a safetensors shard, in GB."""
    export_device: Literal["auto", "cpu"] = "auto"
    """Where to merge and quantise: `cpu`, or `auto` for the GPU if there is one with enough free memory."""
    export_hub_model_id: str | None = None
    """LLaMA-Factory's key for `hub_model_id` together with `push_to_hub: true`."""
    overwrite_output_dir: bool = False
    """Replace a model that Tigon wrote in `export_dir`. See
    docs/checkpoints.md#which-files-tigon-replaces."""


class ExportConfig(HubKeys, ExportKeys):
    """The validated config of `tigon export`."""

    @model_validator(mode="before")
    @classmethod
    def _read_export_hub_model_id(cls, settings: dict[str, Any]) -> dict[str, Any]:
        name = settings.get("export_hub_model_id")
        return {"push_to_hub": True, "hub_model_id": name} | settings if name else settings

    @model_validator(mode="after")
    def _require_source_and_target(self) -> Self:
        if not self._source_name:
            raise ValueError("Name a run's folder, or set model_name_or_path or adapter_name_or_path")
        if not (self.export_dir or expand_home(self._source_name).is_dir()):
            raise ValueError("export_dir is missing. Set it to the folder to write")
        return self

    @property
    def folder(self) -> Path:
        """The folder to write."""
        source = expand_home(self._source_name)
        # A name such as `.` cannot take a suffix, and `..` would be misread.
        named = source.resolve() if source.name in ("", "..") else source
        return self.export_dir or default_export_dir(named, self.export_format)

    @property
    def _source_name(self) -> str:
        return self.adapter_name_or_path or self.model_name_or_path or ""


def default_export_dir(source: Path, export_format: ExportFormat) -> Path:
    """Returns the folder that an export of `source` goes to, unless the user chooses another."""
    return source.with_name(f"{source.name}-{export_format}")


def with_source_folder(settings: dict[str, object], folder: Path) -> dict[str, object]:
    """Returns the settings with the key that names a folder's adapter or model."""
    if (folder / "adapter_config.json").is_file():
        key = "adapter_name_or_path"
    elif (folder / "config.json").is_file():
        key = "model_name_or_path"
    else:
        found = sorted(folder.glob("*/*config.json"), key=lambda file: file.stat().st_mtime)
        advice = f" Name a folder in it, such as {found[-1].parent}." if found else ""
        raise TigonError(f"{folder} holds no adapter and no model, as when a run has not finished.{advice}")
    if key in settings:
        raise TigonError(f"{folder} is already the {key}. Give only one of them.")
    return {key: str(folder)} | settings
