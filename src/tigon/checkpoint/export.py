"""`tigon export`: merges adapters into their model one tensor at a time, keeping the source's layout."""

from typing import Any

from torch import Tensor

from tigon.checkpoint.adapter_stack import adapter_names, checked_stack
from tigon.checkpoint.fingerprint import model_fingerprint
from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, find_model, read_model_config
from tigon.checkpoint.merge import MergedCheckpoint, merged
from tigon.checkpoint.model_files import check_disk_space, export_draft, finite_copy, write_weights
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.starting_point import with_adapter_files
from tigon.config.schema import ExportConfig
from tigon.errors import TigonError
from tigon.runtime.files import expand_home, read_json_object


def export(config: ExportConfig) -> list[str]:
    """Writes the merged model to `export_dir`, and returns the notes to show to the user."""
    source = Checkpoint(find_model(config.model_name_or_path, (*SIDE_FILES, *WEIGHT_FILES)))
    check_disk_space(config.export_dir, source, source.nbytes, "export_dir")
    names = adapter_names(config.adapter_name_or_path)
    stack = checked_stack(config.model_name_or_path, names, config.export_dir, config.allow_other_base)
    for adapter in stack.adapters:
        if expand_home(adapter.name) == config.export_dir.resolve():
            raise TigonError(f"export_dir: {config.export_dir} is the adapter itself. Choose another folder.")
    folders = [find_model(adapter.name, SIDE_FILES, "adapter_name_or_path") for adapter in stack.adapters]
    source = with_adapter_files(source, folders)

    notes, documents = [], {}
    model_config = read_model_config(source.folder)
    for adapter in stack.adapters:
        source = merged(source, model_config, [adapter])
        assert isinstance(source, MergedCheckpoint)
        notes.append(f"The adapter {adapter.name} changes {source.changed_weights} weights.")
        if source.unties:
            documents["config.json"] = _untied(read_json_object(source.folder / "config.json"))
            notes.append("The head and the embedding now differ, so they are no longer tied.")

    def fetch(name: str) -> Tensor:
        return finite_copy(name, source.read(name), source.tensors[name].dtype)

    with export_draft(source, config.export_dir, documents) as staged:
        write_weights(source.tensors, fetch, staged, int(config.export_size * 1e9))
        if len(stack.lineage) > 1:
            stack.model_copy(update={"merged_fingerprint": model_fingerprint(staged)}).write(staged)
    return [*notes, f"Saved in {config.export_dir}"]


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _untied(config["text_config"])} if "text_config" in config else {}
    return config | inner | {"tie_word_embeddings": False}
