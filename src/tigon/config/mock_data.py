"""Decides whether `dataset: mock` means the random samples that benchmarks train on."""

from pathlib import Path

from tigon.runtime.data_files import REGISTRY_NAME, holds_data
from tigon.runtime.files import read_json_object

MOCK = "mock"


def own_mock(dataset_dir: Path) -> Path | None:
    """Returns where the user has a dataset named `mock`, which takes precedence over the random samples."""
    registry_path = dataset_dir / REGISTRY_NAME
    if registry_path.is_file() and MOCK in read_json_object(registry_path):
        return registry_path
    return next(filter(holds_data, (Path(MOCK), dataset_dir / MOCK)), None)
