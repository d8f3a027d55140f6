"""What a token cache was made from, and whether a config may use it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from tigon.config.schema import TOKENIZING_KEYS, TrainConfig
from tigon.data.examples import RowEncoder
from tigon.data.fingerprint import fingerprint_files
from tigon.data.form import DataForm
from tigon.data.readers.sources import Source, find_sources
from tigon.errors import TigonError

_SELECTING_KEYS = (
    *("max_samples", "mix_strategy", "interleave_probs", "val_size", "allow_eval_overlap"),
    *("columns", "ignore_columns", "row_order"),
)
_DATASET_KEYS = ("dataset", "eval_dataset")


def made_from(config: TrainConfig, encoder: RowEncoder) -> dict[str, Any]:
    """The record that a new cache stores."""
    sources = {key: _sources(config, key) for key in _DATASET_KEYS}
    draws_rows = bool(config.val_size or config.interleave_probs)
    draws_rows |= any(source.rows_to_draw(1) for own in sources.values() for source in own)
    keys = (*TOKENIZING_KEYS, *_SELECTING_KEYS, *["seed"] * draws_rows)
    keys += ("seed", "data_seed") * (config.row_order == "ms-swift")
    settings = config.public_settings()
    return {
        "settings": {key: settings[key] for key in keys},
        "chat_template": _chat_template_digest(encoder),
        **{key: {"names": settings[key], "files": fingerprint_files(sources[key])} for key in _DATASET_KEYS},
    }


def require_made_from(record: Mapping[str, Any], config: TrainConfig, encoder: RowEncoder) -> None:
    """Refuses a cache whose record contradicts the config.

    A config without `dataset` asks for the cache as it is, so only the keys that it sets are compared.
    """
    settings = config.public_settings()
    changes = [
        f"{key} was {json.dumps(before)} and is now {json.dumps(settings[key])}"
        for key, before in record["settings"].items()
        if (config.dataset or key in config.model_fields_set) and settings.get(key, before) != before
    ]
    if config.dataset and not changes and record["chat_template"] != _chat_template_digest(encoder):
        changes.append("the model has another chat template")
    for key in _DATASET_KEYS:
        if (config.dataset or getattr(config, key)) and (change := _dataset_change(record[key], config, key)):
            changes.append(change)
    if changes:
        raise stale_cache(Path(str(config.tokenized_path)), "; ".join(changes))


def stale_cache(folder: Path, cause: str) -> TigonError:
    return TigonError(
        f"tokenized_path: {folder} was made from other data or settings: {cause}. Choose a new folder, or "
        "remove `dataset` and the changed keys to train on the cache as it is."
    )


def _dataset_change(stored: Mapping[str, Any], config: TrainConfig, key: str) -> str | None:
    names = config.public_settings()[key]
    try:
        is_same = fingerprint_files(_sources(config, key)) == stored["files"]
    except TigonError:  # Caches are often made on one machine, and copied to another without their data.
        is_same = names == stored["names"]
    if is_same:
        return None
    if names == stored["names"]:
        return f"the files of {key} have changed"
    return f"{key} was {json.dumps(stored['names'])} and is now {json.dumps(names)}"


def _sources(config: TrainConfig, key: str) -> Sequence[Source]:
    names = getattr(config, key) or ()
    return find_sources(names, config.dataset_dir, config.media_dir, for_evaluation=key == "eval_dataset")


def _chat_template_digest(encoder: RowEncoder) -> str:
    template = None if encoder.form is DataForm.DOCUMENT else encoder.tokenizer.chat_template
    return xxh3_64_hexdigest(json.dumps(template).encode())
