"""The keys of `tigon export`, and those that upload a result to the Hugging Face hub."""

from typing import Annotated, Literal

from pydantic import Field

from tigon.config.keys.types import Section, UserPath

ExportFormat = Literal["merged", "fp8", "vllm", "sglang"]


class HubKeys(Section):
    """Uploading

    `tigon export` reads these keys too. The guide is docs/serving.md#uploading.
    """

    push_to_hub: bool = False
    """Upload the final model and its model card to the Hugging Face hub. Checkpoints, logs and predictions
    are never uploaded."""
    hub_model_id: str | None = None
    """The repository, as `owner/name`, or as `name` in your own account. If unset, it is the folder's
    name."""
    hub_private_repo: bool | None = None
    """If unset, a new repository is private, and an existing one stays as it is. `false` makes a new one
    public, and `true` refuses an existing one that is public."""
    hub_revision: str | None = None
    """The branch to upload to, which is created if needed. If unset, it is the main branch."""
    hub_token: Annotated[str | None, Field(repr=False)] = None
    """The access token, which is never saved or shown. If unset, it is `HF_TOKEN`, or the one from
    `hf auth login`."""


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
    """Where to merge and quantise. `auto` is the GPU, if there is one with enough free memory."""
    export_hub_model_id: str | None = None
    """LLaMA-Factory's key for `hub_model_id` together with `push_to_hub: true`."""
    overwrite_output_dir: bool = False
    """Replace a model that Tigon wrote in `export_dir`. See
    docs/checkpoints.md#which-files-tigon-replaces."""


class ExportConfig(HubKeys, ExportKeys):
    """The validated config of `tigon export`."""
