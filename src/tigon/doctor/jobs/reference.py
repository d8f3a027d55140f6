"""The first job of a rehearsal: it makes the stand-in for a config, and trains that in one process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tigon.config.load import read_config
from tigon.doctor.jobs.stand_in import make_stand_in
from tigon.doctor.jobs.training import train_quietly
from tigon.doctor.worker import Log


def run(
    log: Log,
    config: str,
    overrides: Sequence[str],
    gpus: int,
    gpu: str | None,
    per_node: int | None,
    folder: str,
    steps: int,
) -> None:
    stand_in: dict[str, Any] = {}

    def make() -> dict[str, Any]:
        given = read_config(Path(config), [*overrides, "output_dir=unused"])[0]
        stand_in.update(make_stand_in(given, gpus, gpu, per_node, Path(folder)))
        return stand_in

    log.require("layout", make)
    alone = {"output_dir": str(Path(folder, "reference")), "max_steps": steps}
    log.require("reference", lambda: train_quietly(stand_in["settings"] | alone))
