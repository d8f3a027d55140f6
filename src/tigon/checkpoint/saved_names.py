"""The names of the files that a run writes, and how to recognise them in a folder without a manifest."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tigon.config.load import RESOLVED_FILE, read_settings
from tigon.config.schema import TrainConfig
from tigon.config.stages import rolls_out
from tigon.errors import TigonError
from tigon.metrics.reporters import LOG_FILE
from tigon.metrics.results import PLOT_FILES, RESULT_FILES
from tigon.runtime.files import read_json_object
from tigon.runtime.publishing import MODEL_ENTRY_FILES, Publisher

UNFINISHED_FILE = ".unfinished"  # This file exists from a run's first step until its last file is written.
COMPLETIONS_FILE = "completions.jsonl"
PREDICTIONS_FILE = "generated_predictions.jsonl"
TRAINER_STATE_FILE = "trainer_state.json"
STATE_FOLDER = "training_state"  # Servers would load any safetensors file that lay beside the weights.
STATE_FILE = f"{STATE_FOLDER}/state.json"
# The model card is published with the model, and is replaced with it.
CARD_FILES = CARD_FILE, CARD_PLOT = "README.md", "loss.png"
# These are all the files that a run may write beside its model.
RUN_FILES = (
    *(UNFINISHED_FILE, RESOLVED_FILE, LOG_FILE, COMPLETIONS_FILE, PREDICTIONS_FILE),
    *(*RESULT_FILES, *PLOT_FILES.values()),
)

# These are the files of the versions that wrote no manifest, so the list never grows.
_EARLY_SIDE_FILES = """generation_config.json tokenizer.json tokenizer.model tokenizer_config.json
special_tokens_map.json added_tokens.json vocab.json merges.txt chat_template.jinja chat_template.json
preprocessor_config.json video_preprocessor_config.json processor_config.json"""


def saved_step(folder: Path) -> int | None:
    """Returns the step at which Tigon saved the model in a folder, or None if Tigon did not save it."""
    state = json_in(folder / TRAINER_STATE_FILE)
    # transformers' Trainer writes every field of its state, and Tigon only some.
    is_tigons = "num_input_tokens_seen" in state and "is_world_process_zero" not in state
    return state.get("global_step") if is_tigons else None


def run_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings of the run that saved a folder. A parent folder may hold another run's."""
    if (folder / STATE_FILE).is_file():
        settings = read_json_object(folder / STATE_FILE).get("settings")
        fields = TrainConfig.model_fields
        stored = settings.items() if isinstance(settings, dict) else ()
        return {key: value for key, value in stored if key in fields and value != fields[key].default}
    # An export over a run's model leaves that run's config behind.
    is_from_run = (folder / RESOLVED_FILE).is_file() and not Publisher(folder, "export").owned(
        ["config.json"]
    )
    return read_settings(folder / RESOLVED_FILE) if is_from_run else {}


def recognize_model(folder: Path) -> Iterator[str]:
    """Yields the file names of a checkpoint or a final model that has no manifest."""
    if saved_step(folder) is None:
        return
    yield from (TRAINER_STATE_FILE, STATE_FILE, *_EARLY_SIDE_FILES.split())
    for path in folder.glob(f"{STATE_FOLDER}/*"):
        if re.fullmatch(r"tensors(-\d{5}-of-\d{5})?\.safetensors", path.name):
            yield f"{STATE_FOLDER}/{path.name}"
    _, index, adapter = MODEL_ENTRY_FILES
    present = [name for name in MODEL_ENTRY_FILES if (folder / name).is_file()]
    if len(present) != 1:  # A save left one model in the folder, so one of two is the user's.
        return
    (entry_file,) = present
    yield from (entry_file, "adapter_config.json" if entry_file == adapter else "config.json")
    if entry_file == index:
        yield from set(json_in(folder / index).get("weight_map", {}).values())


def recognize_run(folder: Path) -> Iterator[str]:
    """Yields the file names of a run whose output folder has no manifest."""
    has_config, is_unfinished = _starts_with(folder / RESOLVED_FILE, b"# Resolved for "), _is_marked(folder)
    if not (has_config or is_unfinished):
        return
    yield from [RESOLVED_FILE] * has_config + [UNFINISHED_FILE] * is_unfinished
    yield from recognize_model(folder)
    if _starts_with(folder / LOG_FILE, b'{"current_steps": ', b'{"benchmark_only": '):
        yield LOG_FILE
    if _starts_with(folder / COMPLETIONS_FILE, b'{"step": '):
        yield COMPLETIONS_FILE
    if "train_tokens_per_second" in (results := json_in(folder / "all_results.json")):
        for name in RESULT_FILES:
            if (own := json_in(folder / name)) and own.items() <= results.items():
                yield name
    with suppress(TigonError):
        settings = {key: str(value).lower() for key, value in read_settings(folder / RESOLVED_FILE).items()}
        if settings.get("plot_loss") == "true":
            yield from PLOT_FILES.values()
        evaluates = settings.get("do_eval") == "true" or settings.get("eval_strategy", "no") != "no"
        generates = rolls_out(settings.get("stage")) or settings.get("predict_with_generate") == "true"
        if evaluates and generates:
            yield PREDICTIONS_FILE


def finish_early_save(folder: Path) -> None:
    """Completes an interrupted save of a version without manifests, whose drafts had fixed names."""
    if not _is_marked(folder):
        return
    for name in (".saving", ".removing"):
        shutil.rmtree(folder / name, ignore_errors=True)
    if not (whole := folder / ".saved").is_dir():
        return
    if (stale_list := whole / ".replaces").exists():
        for name in json.loads(stale_list.read_bytes()):
            (folder / Path(name).name).unlink(missing_ok=True)
        stale_list.unlink()
    for file in sorted(whole.iterdir(), key=lambda file: file.name in MODEL_ENTRY_FILES):
        file.replace(folder / file.name)
    whole.rmdir()


def _is_marked(folder: Path) -> bool:
    """Returns whether the folder has the empty unfinished mark that versions without manifests wrote."""
    return (mark := folder / UNFINISHED_FILE).is_file() and not mark.stat().st_size


def _starts_with(path: Path, *starts: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(max(map(len, starts))).startswith(starts)


def json_in(path: Path) -> dict[str, Any]:
    """Returns a file's JSON object, or an empty one if the file is absent or damaged."""
    try:
        return read_json_object(path)
    except (TigonError, OSError):
        return {}
