"""The settings that decide how a prompt looks to a model. They are saved with it, and later runs keep them.

Servers read them from the chat template and the processor's files. `tigon_prompt.json` holds the settings
themselves and what those files held before, so that a later run starts from the originals.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from transformers import PreTrainedConfig

from tigon.checkpoint.hub import PROMPT_FILE
from tigon.checkpoint.saved_names import run_settings
from tigon.config.schema import TrainConfig
from tigon.config.stages import reads_documents
from tigon.data.form import DataForm
from tigon.data.media.saved_limits import IMAGE_KEYS, VIDEO_KEYS, Sizes, read_sizes, write_limits
from tigon.data.templates.options import TemplateOptions
from tigon.data.templates.saved_template import saved_template
from tigon.errors import TigonError
from tigon.models.families import spec_of
from tigon.runtime.files import read_cache_description, read_json_object

_TEMPLATE_KEYS = (
    "template",
    "default_system",
    "tool_format",
    "enable_thinking",
    "preserve_thinking",
    "reasoning_effort",
)
_MEDIA_KEYS = (*IMAGE_KEYS, *VIDEO_KEYS)
PROMPT_KEYS = (*_TEMPLATE_KEYS, *_MEDIA_KEYS)
_TEMPLATE_FILE = "chat_template.jinja"


class SavedPrompt(BaseModel):
    """The content of `tigon_prompt.json`."""

    settings: dict[str, Any] = {}  # These are the keys that a user set, in this run or an earlier one.
    mask_history: bool = False  # Under a named template, these two remove earlier thoughts.
    last_reply_only: bool = False
    own_template: str | dict[str, str] | None = None
    written_template: str | None = None  # This is the digest of the chat template that was saved.
    own_sizes: Sizes | None = None
    # If true, media were sized by the saved processor rather than as LLaMA-Factory does.
    trains_as_stock: bool = False


def read_saved_prompt(folders: Sequence[Path]) -> SavedPrompt | None:
    """Returns the prompt settings of the last folder that has any, from a model and its adapters."""
    for folder in reversed(folders):
        try:
            if saved := _read_record(folder) or _read_run(folder):
                return saved.model_copy(update={"settings": _validated(saved.settings)})
        except ValidationError as error:
            problem = error.errors()[0]
            raise TigonError(
                f"The prompt settings in {folder} are damaged ({problem['input']!r:.40}: {problem['msg']}). "
                f"Restore {PROMPT_FILE}, or delete it and set them in the config."
            ) from error
    return None


def inherit(config: TrainConfig, saved: SavedPrompt | None) -> TrainConfig:
    """Returns the config with the saved value of each prompt setting that it does not set itself."""
    given = set(config.model_fields_set)
    if not saved:
        return config
    if "template" in given and config.template != saved.settings.get("template"):
        given.add("tool_format")  # It belongs to the template that is replaced.
    config = config.model_copy(update={k: value for k, value in saved.settings.items() if k not in given})
    for kind in ("image", "video"):
        if (least := getattr(config, f"{kind}_min_pixels")) > (most := getattr(config, f"{kind}_max_pixels")):
            raise TigonError(
                f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most}), as one of them comes from "
                "the model's earlier training. Set both."
            )
    return config


def prompt_to_save(
    config: TrainConfig, form: DataForm, earlier: SavedPrompt | None, resumed: Path | None
) -> SavedPrompt | None:
    """Returns the prompt settings to save, if any, for a config that has inherited from `earlier`."""
    saved = earlier or SavedPrompt()
    settings = {key: getattr(config, key) for key in _MEDIA_KEYS if key in config.model_fields_set}
    if form is DataForm.DOCUMENT:  # Documents teach no chat format, so the model keeps the one that it had.
        settings |= {key: value for key, value in saved.settings.items() if key in _TEMPLATE_KEYS}
        history = {}
    else:
        defaults = TrainConfig.model_fields
        settings |= {
            k: getattr(config, k) for k in _TEMPLATE_KEYS if getattr(config, k) != defaults[k].default
        }
        if "preserve_thinking" in config.model_fields_set:  # False overrides a template that preserves them.
            settings["preserve_thinking"] = config.preserve_thinking
        history = {"mask_history": config.mask_history, "last_reply_only": form is DataForm.PAIR}
    if not settings and not earlier:
        return None
    # Token ids from a cache or an earlier run have fixed token counts for their media, which must not change.
    if resumed:
        as_stock = (_read_record(resumed) or SavedPrompt()).trains_as_stock
    else:
        as_stock = not (
            config.tokenized_path and config.reads_cache and _lacks_provenance(config.tokenized_path)
        )
    return saved.model_copy(update={"settings": settings, "trains_as_stock": as_stock, **history})


def write_prompt(
    folder: Path,
    saved: SavedPrompt,
    own_template: str | dict[str, str] | None,
    model_config: PreTrainedConfig,
) -> None:
    """Writes the settings into a private copy of a model's side files."""
    chosen = {key: value for key, value in saved.settings.items() if key in _TEMPLATE_KEYS}
    options = TemplateOptions(
        chosen.pop("template", None),
        mask_history=saved.mask_history,
        last_reply_only=saved.last_reply_only,
        **chosen,
    )
    if template := saved_template(own_template, options):
        (folder / _TEMPLATE_FILE).write_text(template, encoding="utf-8")
    sizes = saved.own_sizes
    limits = {key: value for key, value in saved.settings.items() if key in _MEDIA_KEYS}
    if limits and spec_of(model_config).multimodal:
        sizes = sizes or read_sizes(folder, model_config)
        write_limits(folder, model_config, sizes, limits, trains_as_stock=saved.trains_as_stock)
    written = {"own_template": own_template, "written_template": _digest(folder), "own_sizes": sizes}
    record = saved.model_copy(update=written).model_dump_json(indent=2)
    (folder / PROMPT_FILE).write_text(record + "\n", encoding="utf-8")


def _read_record(folder: Path) -> SavedPrompt | None:
    if not (folder / PROMPT_FILE).is_file():
        return None
    saved = SavedPrompt.model_validate(read_json_object(folder / PROMPT_FILE))
    if _digest(folder) in (None, saved.written_template):
        return saved
    # The user has edited the chat template since, so it is now the model's own.
    media = {key: value for key, value in saved.settings.items() if key in _MEDIA_KEYS}
    edited = (folder / _TEMPLATE_FILE).read_text(encoding="utf-8")
    return saved.model_copy(update={"settings": media, "own_template": edited})


def _read_run(folder: Path) -> SavedPrompt | None:
    """Reads the prompt settings from the run's config, for a save that has no record of its own."""
    run = run_settings(folder)
    keys = _MEDIA_KEYS if reads_documents(run.get("stage")) else PROMPT_KEYS
    settings = {key: value for key, value in run.items() if key in keys}
    return SavedPrompt(settings=settings) if settings else None


def _validated(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: TypeAdapter(TrainConfig.model_fields[key].rebuild_annotation()).validate_python(value)
        for key, value in settings.items()
        if key in PROMPT_KEYS
    }


def _digest(folder: Path) -> str | None:
    path = folder / _TEMPLATE_FILE
    return hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest() if path.is_file() else None


def _lacks_provenance(cache: Path) -> bool:
    """Returns whether a token cache is LLaMA-Factory's or of version 1, which do not say what made them."""
    description = read_cache_description(cache) or {}
    return description.get("format", 1) == 1 and description.keys() <= {"format", "stage", "tokenizer"}
