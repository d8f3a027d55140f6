"""Records which weights an adapter or a merged model was made from, and finds those weights again."""

import os
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tigon.checkpoint.fingerprint import model_fingerprint
from tigon.errors import TigonError
from tigon.runtime.files import expand_home, read_json_object

# PEFT warns of unknown keys in adapter_config.json, so the record has a file of its own.
BASE_FILE = "tigon_base.json"


class WeightsRecord(BaseModel, frozen=True):
    """The location and fingerprint of a model or an adapter."""

    name: str  # This is an absolute path, or a name on the hub.
    relative: str | None  # This is the path from the run's output folder.
    fingerprint: str

    @staticmethod
    def at(name: str, fingerprint: str, output_dir: Path) -> "WeightsRecord":
        """Describes the weights called `name`, as seen from `output_dir`."""
        if not (folder := expand_home(name)).is_dir():
            return WeightsRecord(name=name, relative=None, fingerprint=fingerprint)
        relative = os.path.relpath(folder.resolve(), output_dir.resolve())
        return WeightsRecord(name=str(folder.resolve()), relative=relative, fingerprint=fingerprint)

    def find(self, recorded_in: Path, fingerprint_of: Callable[[Path], str], *also: Path) -> str:
        """Returns the first folder with these weights, trying `also` first, or else the recorded name."""
        candidates = list(also)
        if self.relative:
            # A checkpoint lies one folder below the run's, or two once it has been set aside.
            own = recorded_in.resolve()
            candidates += [Path(self.name), *(folder / self.relative for folder in (own, *own.parents[:2]))]
        for candidate in dict.fromkeys(candidate.resolve() for candidate in candidates if candidate.is_dir()):
            try:
                if fingerprint_of(candidate) == self.fingerprint:
                    return str(candidate)
            except TigonError:  # That folder holds something else.
                continue
        return self.name


class BaseRecord(BaseModel, frozen=True):
    """A model and the adapters that were merged into it, in order. It is stored as tigon_base.json."""

    model: WeightsRecord
    # For an exported model, these are the fingerprints of the original and of each adapter merged into it.
    model_lineage: tuple[str, ...]
    adapters: tuple[WeightsRecord, ...] = ()
    merged_fingerprint: str | None = None  # Only the record in a merged model has one.

    @property
    def lineage(self) -> tuple[str, ...]:
        """The fingerprints in order, whether the adapters were merged at export or at load."""
        return (*self.model_lineage, *(adapter.fingerprint for adapter in self.adapters))

    def write(self, folder: Path) -> None:
        (folder / BASE_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_base(folder: Path) -> BaseRecord | None:
    """Reads a folder's record. Adapters from PEFT and from earlier versions of Tigon have none."""
    if not (path := folder / BASE_FILE).is_file():
        return None
    try:
        return BaseRecord.model_validate(read_json_object(path))
    except ValidationError as error:
        raise TigonError(f"{path} is not as Tigon wrote it. Copy it again, or delete it.") from error


def lineage_of(model: Path, fingerprint: str) -> tuple[str, ...]:
    """Returns a model's lineage. Its record counts only while its weights are the ones that were merged."""
    record = read_base(model)
    return record.lineage if record and record.merged_fingerprint == fingerprint else (fingerprint,)


def find_base(adapter: Path, *also: Path) -> str | None:
    """Returns the folder or hub name of the model that an adapter was trained on, trying `also` first."""
    if record := read_base(adapter):
        return record.model.find(adapter, model_fingerprint, *also)
    name = read_json_object(adapter / "adapter_config.json").get("base_model_name_or_path")
    return name if isinstance(name, str) and name else None
