"""Writes a result's model card: what it is, the commands that serve it, and how it was trained."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tigon.checkpoint.adapter_stack import find_adapter
from tigon.checkpoint.output_dir import run_files
from tigon.checkpoint.provenance import read_base
from tigon.checkpoint.saved_names import (
    CARD_FILE,
    CARD_FILES,
    CARD_PLOT,
    TRAINER_STATE_FILE,
    json_in,
    run_settings,
)
from tigon.checkpoint.serving.servers import (
    SERVERS,
    Server,
    adapter_command,
    model_command,
    refusal,
    servers_of_model,
)
from tigon.checkpoint.serving.upload import Repo
from tigon.config.keys.export import default_export_dir
from tigon.config.keys.output import HubKeys
from tigon.config.secrets import HIDDEN, without_secrets
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE
from tigon.metrics.results import draw_curve
from tigon.models.spec import ModelSpec
from tigon.runtime.files import expand_home, read_json_object
from tigon.runtime.publishing import draft_in

# These say where a run keeps its files or sends them, or hold arguments of the user's own code.
_PRIVATE_KEYS = {
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "logging_dir", "tokenized_path"),
    *("dataset_dir", "media_dir", "reward_kwargs", *HubKeys.model_fields),
}
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s,]+")  # A signed URL has its credentials there.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ModelCard:
    """The card of the result in `folder`, which the run that saved `trained_in` produced."""

    folder: Path
    repo: Repo | None
    spec: ModelSpec
    base_model: str | None
    trained_in: Path

    @property
    def location(self) -> str:
        """The folder as the card's commands name it. A reader on the hub downloads it first."""
        return self.repo.name if self.repo else str(self.folder.resolve())

    def of_model(self, description: str, is_fp8: bool = False) -> str:
        """Returns the card of a whole model."""
        revision = (
            f" --revision {shlex.quote(self.repo.revision)}" if self.repo and self.repo.revision else ""
        )
        model, serving = self.repo.id if self.repo else self.location, []
        for server, title in SERVERS.items():
            if server in servers_of_model(self.spec, is_fp8):
                serving += [f"With {title}:", _fenced(model_command(server, model) + revision)]
            else:
                serving.append(f"{title} misreads this model, without an error.")
        return self._text("transformers", description + " in block-scaled FP8" * is_fp8, serving)

    def of_served_adapter(self, server: Server, command: str) -> str:
        """Returns the card of an adapter that was exported for one server."""
        description = f"a LoRA adapter in the form that {SERVERS[server]} reads"
        return self._text("peft", description, [*self._download(), _fenced(command), _asking(server)])

    def of_adapter(self, adapters: Sequence[Path]) -> str:
        """Returns the card of a run's adapter, which is the last of `adapters`."""
        rank = sum(int(str(read_json_object(folder / CONFIG_FILE)["r"])) for folder in adapters)
        export = f"tigon export {shlex.quote(self.location)}"
        merged = str(default_export_dir(Path(self.location), "merged"))
        commands = [export, *(model_command(server, merged) for server in SERVERS)]
        serving = [
            *self._download(),
            "Merge it into the base model, and start either server:",
            _fenced(*commands),
        ]
        for server, title in SERVERS.items():
            if reason := refusal(server, self.spec, adapters, rank):
                serving.append(f"{title} needs the merged model, because it {reason}.")
                continue
            exported = str(default_export_dir(Path(self.location), server))
            base = self.base_model or "BASE"
            command = adapter_command(server, self.spec, base, exported, adapters, rank, self.folder)
            serving.append(f"Or serve the adapter with {title}. {_asking(server)}")
            serving.append(_fenced(f"{export} --export_format {server}", command))
        return self._text("peft", "a LoRA adapter", serving)

    def write(self, draft: Path, text: str) -> None:
        """Writes the card and its plot into a draft."""
        (draft / CARD_FILE).write_text(text, encoding="utf-8", errors="backslashreplace")
        draw_curve(_losses(self._state()), "loss", draft / CARD_PLOT)

    def _download(self) -> list[str]:
        if not self.repo:
            return []
        revision = ["--revision", self.repo.revision] if self.repo.revision else []
        command = shlex.join(["hf", "download", self.repo.id, *revision, "--local-dir", self.location])
        return ["Download it first:", _fenced(command)]

    def _text(self, library: str, description: str, serving: Sequence[str]) -> str:
        task = "image-text-to-text" if self.spec.multimodal else "text-generation"
        metadata: dict[str, object] = {"library_name": library, "pipeline_tag": task, "tags": ["tigon"]}
        base = self.base_model
        # The hub refuses a card whose base model is a path.
        if base and _HUB_NAME.fullmatch(base) and not expand_home(base).exists():
            metadata["base_model"] = base
        parts = [
            f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
            f"# {self.repo.name if self.repo else self.folder.resolve().name}",
            f"This is {description}." + (f" Its base model is `{base}`." if base else ""),
            "## Serving",
            *serving,
            *self._training(),
        ]
        return "\n\n".join(parts) + "\n"

    def _training(self) -> Iterator[str]:
        state, settings = self._state(), _public(run_settings(self.trained_in))
        if not (state or settings):
            return
        yield "## Training"
        if "benchmark_only" in (state.get("trial_params") or ()):
            yield "This was a benchmark run, so its losses and weights mean nothing."
        figures = {key: state.get(key) for key in ("global_step", "epoch", "num_input_tokens_seen")}
        for entry in state.get("log_history") or ():  # The last value of each metric stays.
            figures |= {key: entry[key] for key in entry if key == "loss" or key.startswith("eval_")}
        if state.get("best_global_step"):
            figures |= {key: state.get(key) for key in ("best_global_step", "best_metric")}
        rows = [
            f"| `{key}` | {value:{',' if isinstance(value, int) else '.4g'}} |"
            for key, value in figures.items()
            if isinstance(value, int | float)
        ]
        if rows:
            yield "\n".join(["| Last logged | Value |", "|---|--:|", *rows])
        if _losses(state):
            yield f"![The training loss at each logged step]({CARD_PLOT})"
        if settings:
            yield "It was trained by `tigon train` with these settings:"
            yield _fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip(), kind="yaml")

    def _state(self) -> dict[str, Any]:
        return json_in(self.trained_in / TRAINER_STATE_FILE)


def write_run_card(folder: Path, spec: ModelSpec, repo: Repo | None, say: Callable[[str], None]) -> None:
    """Adds a card to a run's final model. The model is saved by now, so a failure here is only reported."""
    files, record = run_files(folder), read_base(folder)
    try:
        if in_the_way := files.in_the_way(CARD_FILES):
            say(f"No model card is written, because {min(in_the_way)} is not this run's file.")
            return
        if (folder / CONFIG_FILE).is_file():
            base = read_json_object(folder / CONFIG_FILE).get("base_model_name_or_path")
            below = [find_adapter(adapter.name) for adapter in (record.adapters if record else ())]
            card = ModelCard(folder, repo, spec, str(base), folder)
            text = card.of_adapter([*below, folder])
        else:
            card = ModelCard(folder, repo, spec, run_settings(folder).get("model_name_or_path"), folder)
            text = card.of_model("a fine-tuned model")
        with draft_in(folder) as draft:
            card.write(draft, text)
            files.publish(draft)
    except (ImportError, OSError, TigonError) as error:
        say(f"The model card was not written: {error}")


def _asking(server: Server) -> str:
    model = "the adapter's name" if server == "vllm" else "`BASE:NAME`, with the adapter's name as NAME"
    return f"A request's `model` must be {model}, or else the base model answers."


def _losses(state: Mapping[str, Any]) -> list[tuple[int, float]]:
    entries = state.get("log_history") or ()
    return [
        (entry["step"], entry["loss"])
        for entry in entries
        if entry.get("loss") is not None and "step" in entry
    ]


def _public(settings: Mapping[str, Any]) -> dict[str, Any]:
    def without_queries(value: object) -> object:
        if isinstance(value, list):
            return list(map(without_queries, value))
        return _URL_QUERY.sub(rf"\1{HIDDEN}", value) if isinstance(value, str) else value

    shown = without_secrets(settings).items()
    return {key: without_queries(value) for key, value in shown if key not in _PRIVATE_KEYS}


def _fenced(*lines: str, kind: str = "sh") -> str:
    """Returns a code block that no text inside it can close."""
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{kind}\n{text}\n{fence}"
