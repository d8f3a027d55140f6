"""`tigon export`: writes a merged model, in its own dtypes or in FP8, or an adapter for one server.

The usual export imports neither transformers nor PEFT, which would take longer than the merging.
"""

import shlex
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tigon.checkpoint import block_fp8
from tigon.checkpoint.adapter_stack import (
    adapter_names,
    added_tokens,
    checked_stack,
    find_adapter,
    tokenizer_folder,
)
from tigon.checkpoint.fingerprint import model_fingerprint
from tigon.checkpoint.hub import (
    LEGACY_TOKENIZER_FILES,
    PROMPT_FILE,
    SIDE_FILES,
    WEIGHT_FILES,
    find_model,
    read_config_file,
)
from tigon.checkpoint.merge import MergedCheckpoint
from tigon.checkpoint.model_files import check_disk_space, export_draft
from tigon.checkpoint.output_dir import model_files_in
from tigon.checkpoint.provenance import BaseRecord, find_base, read_base
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.resized_vocab import ResizedVocab, vocabulary_for
from tigon.checkpoint.saved_names import CARD_FILES, run_settings
from tigon.checkpoint.serving.merged_files import MergedFiles, merging_device
from tigon.checkpoint.serving.model_card import ModelCard
from tigon.checkpoint.serving.separate_experts import SeparateExperts
from tigon.checkpoint.serving.served_adapter import ServedAdapter, served_rank
from tigon.checkpoint.serving.servers import (
    SERVERS,
    Server,
    adapter_command,
    model_command,
    refusal,
    servers_of_model,
)
from tigon.checkpoint.serving.upload import open_repo
from tigon.checkpoint.stored_adapter import parameter_names, parameter_shapes
from tigon.checkpoint.writer import entry_of, require_finite, size_of, write_files
from tigon.config.keys.export import ExportConfig
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE, WEIGHT_FILE, stored_keys
from tigon.models.families import spec_of
from tigon.runtime.files import expand_home
from tigon.runtime.publishing import Publisher


def with_base_model(config: ExportConfig) -> ExportConfig:
    """Returns the config with `model_name_or_path`, which an adapter's record supplies if it is unset."""
    if config.model_name_or_path:
        return config
    name = (adapter_names(config.adapter_name_or_path) or [str(config.adapter_name_or_path)])[-1]
    stored_keys(adapter := find_adapter(name))  # This refuses a folder that holds no usable adapter.
    if not (base := find_base(adapter)):
        raise TigonError(f"{name} does not say which model it was trained on. Set model_name_or_path.")
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise TigonError(
            f"{name} was trained on {base}, which is gone. Give its new place as model_name_or_path."
        )
    return config.model_copy(update={"model_name_or_path": base})


def export(config: ExportConfig, say: Callable[[str], None]) -> None:
    """Writes `export_dir`, which the caller has locked, and uploads it if the config asks."""
    with ThreadPoolExecutor(1) as background:
        if (form := config.export_format) == "vllm" or form == "sglang":
            job = _Export(config, say)
            commands = [job.write_adapter(form)]
        else:
            # CUDA takes a second to start, and the fingerprints are checked meanwhile.
            uses_gpu = config.export_device == "auto" and (form == "fp8" or bool(config.adapter_name_or_path))
            device = background.submit(merging_device, uses_gpu)
            job = _Export(config, say)
            commands = job.write_model(device)
    say(f"Saved in {config.folder}")
    say("Serve it with:")
    for command in commands:
        say(command)
    if job.repo:
        say(job.repo.upload(config, config.folder, Publisher(config.folder, "export").owned()))


class _Export:
    """The model and the adapters of one export, checked against each other."""

    def __init__(self, config: ExportConfig, say: Callable[[str], None]) -> None:
        assert config.model_name_or_path
        self._config, self._say, self._folder = config, say, config.folder
        self._base = base = Checkpoint(find_model(config.model_name_or_path, (*SIDE_FILES, *WEIGHT_FILES)))
        self._model_config = read_config_file(base.folder)
        self._is_fp8_base = block_fp8.block_shape_of(self._model_config, base.folder) is not None
        self._spec = spec_of(str(self._model_config.get("model_type")))
        names = adapter_names(config.adapter_name_or_path)
        self._stack = checked_stack(config.model_name_or_path, names, self._folder, config.allow_other_base)
        for adapter in self._stack.adapters:
            if expand_home(adapter.name) == self._folder.resolve():
                raise TigonError(f"export_dir: {self._folder} is the adapter itself. Choose another folder.")
        self._adapters = [
            find_model(adapter.name, SIDE_FILES, "adapter_name_or_path") for adapter in self._stack.adapters
        ]
        source = self._with_side_files()
        if config.export_format == "fp8" and self._spec.has_linear_attention:
            source = SeparateExperts(source)
        self._source = MergedCheckpoint(source, self._spec, self._stack.adapters)

    def write_model(self, device: "Future[torch.device]") -> list[str]:
        """Writes the whole model, and returns the commands that serve it."""
        source, is_fp8 = self._source, self._config.export_format == "fp8"
        if is_fp8 and self._is_fp8_base and self._adapters:
            raise TigonError(
                "export_format: the base model is FP8 already, so rounding the merged weights would undo "
                "most of the adapter. Use export_format: merged, vllm or sglang."
            )
        shapes = {name: stored.shape for name, stored in source.tensors.items()}
        fp8_names = block_fp8.names_to_quantize(shapes, self._spec) if is_fp8 else set()
        files = MergedFiles(source, fp8_names, int(self._config.export_size * 1e9))
        model_config = self._merged_config()
        if is_fp8:
            model_config[block_fp8.CONFIG_KEY] = block_fp8.quantization_config(shapes, fp8_names)
        for adapter in source.adapters:
            self._say(f"The adapter {adapter.folder} changes {len(adapter.whole | adapter.factors)} weights.")
        description = "a merged LoRA fine-tune" if self._adapters else "a model"
        with self._draft(size_of(files.files), {"config.json": model_config}) as (draft, card):
            with files.writing(draft, device):
                self._write_card(card, draft, card.of_model(description, is_fp8))
            # For a later adapter, weights that were rounded to FP8 are another base model.
            if len(self._stack.lineage) > 1 and not is_fp8:
                self._stack.model_copy(update={"merged_fingerprint": model_fingerprint(draft)}).write(draft)
        return [model_command(server, str(self._folder)) for server in servers_of_model(self._spec, is_fp8)]

    def write_adapter(self, server: Server) -> str:
        """Writes the adapter for a server, and returns the command that serves it."""
        if not self._adapters:
            raise TigonError(
                f"export_format: {server} is for adapters, and {self._base.folder} is a whole model. Serve "
                f"it as it is: {model_command(server, str(self._base.folder))}"
            )
        spec, source, base_model = self._spec, self._source, self._stack.model.name
        rank = served_rank(source.adapters)
        if reason := refusal(server, spec, self._adapters, rank) or self._changed_vocabulary():
            raise TigonError(
                f"{SERVERS[server]} would not serve this adapter correctly, because it {reason}. Merge it "
                f"instead: {self._merge_command()}"
            )
        text_config = self._model_config.get("text_config", self._model_config)
        served = ServedAdapter(server, spec, text_config, parameter_shapes(source, spec), source.adapters)
        for name, tensor in served.tensors.items():
            require_finite(name, tensor)
        files = {WEIGHT_FILE: {name: entry_of(tensor) for name, tensor in served.tensors.items()}}

        def command(exported: str) -> str:
            return adapter_command(server, spec, base_model, exported, self._adapters, rank, source.folder)

        # SGLang finds the processor's class in config.json. Other readers take it for a whole model's.
        model_config = self._model_config if server == "sglang" else None
        documents = {CONFIG_FILE: served.config(base_model), "config.json": model_config}
        with self._draft(size_of(files), documents) as (draft, card):
            write_files(draft, files)
            self._write_card(card, draft, card.of_served_adapter(server, command(card.location)))
        return command(str(self._folder))

    @contextmanager
    def _draft(self, nbytes: int, documents: Mapping[str, object]) -> Iterator[tuple[Path, ModelCard]]:
        check_disk_space(self._folder, self._base, nbytes, "export_dir")
        trained_in = (self._adapters or [self._base.folder])[-1]
        trained_from = run_settings(trained_in).get("model_name_or_path")
        base_model = self._stack.model.name if self._adapters or not trained_from else trained_from
        with export_draft(self._source, self._folder, documents) as draft:
            self.repo = open_repo(self._config, self._folder)
            yield draft, ModelCard(self._folder, self.repo, self._spec, base_model, trained_in)

    def _write_card(self, card: ModelCard, draft: Path, text: str) -> None:
        publisher, run_model = Publisher(self._folder, "export"), model_files_in(self._folder)
        if in_the_way := publisher.in_the_way(CARD_FILES, run_model):
            self._say(f"No model card is written, because {min(in_the_way)} is not an export's file.")
        else:
            card.write(draft, text)

    def _with_side_files(self) -> Checkpoint:
        """Returns the base model with the tokenizer, the prompt settings and the vocabulary of the result."""
        base = self._base
        if not self._adapters and ((base.folder / PROMPT_FILE).is_file() or not run_settings(base.folder)):
            return base
        if self._adapters and _has_side_files(folder := self._adapters[-1], base.folder, self._stack):
            has_own = tokenizer_folder(base.folder, folder) == folder
            tokens = 1 + max((index for index, _ in added_tokens(folder)), default=0) if has_own else 0
            return ResizedVocab(base, folder, self._spec, vocabulary_for(tokens, self._vocabulary(base)))
        from tigon.checkpoint.starting_point import with_adapter_files  # This imports transformers.

        return with_adapter_files(base, self._adapters)

    def _vocabulary(self, checkpoint: Checkpoint) -> int:
        return parameter_shapes(checkpoint, self._spec)[f"{self._spec.head}.weight"][0]

    def _merged_config(self) -> dict[str, Any]:
        config = read_config_file(self._base.folder)
        config.pop(block_fp8.CONFIG_KEY, None)
        text = config.get("text_config", config)
        text["vocab_size"] = self._vocabulary(self._source)
        if self._source.unties:
            if config.get("tie_word_embeddings") or text.get("tie_word_embeddings"):
                self._say("The head and the embedding now differ, so they are no longer tied.")
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        return config

    def _changed_vocabulary(self) -> str | None:
        """Returns the refusal for added tokens, or for a trained embedding that PEFT stored whole."""
        source, base = self._source, self._base
        if self._vocabulary(source) != self._vocabulary(base):
            return "cannot add tokens"
        stored_as = {name: stored for stored, name in parameter_names(source, self._spec).items()}
        for adapter in source.adapters:
            for name, tensor in adapter.whole.items():
                if not torch.equal(original := source.read_unmerged(stored_as[name]), tensor.to(original)):
                    return f"does not load whole weights, such as {name}"
        return None

    def _merge_command(self) -> str:
        config, adapters = self._config, str(self._config.adapter_name_or_path)
        if expand_home(adapters).is_dir() and find_base(expand_home(adapters)) == self._stack.model.name:
            return shlex.join(["tigon", "export", adapters])
        names = ["--model_name_or_path", self._stack.model.name, "--adapter_name_or_path", adapters]
        other_base = ["--allow_other_base"] if config.allow_other_base else []
        return shlex.join(["tigon", "export", *names, *other_base, "--export_dir", f"{self._folder}-merged"])


def _has_side_files(adapter: Path, model: Path, stack: BaseRecord) -> bool:
    """Returns whether Tigon saved the adapter on exactly this stack, with the result's side files."""
    record = read_base(adapter)
    names = [name for name in SIDE_FILES if name not in ("config.json", *LEGACY_TOKENIZER_FILES)]
    is_complete = all((adapter / name).is_file() for name in names if (model / name).is_file())
    return bool(record and record.lineage == stack.lineage[:-1] and is_complete)
