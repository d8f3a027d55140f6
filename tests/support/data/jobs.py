"""Configs and their data, as `tigon train` opens them."""

import json

from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import PrefetchLoader
from tigon.data.datasets import open_data
from tigon.data.readers.sources import find_sources
from tigon.objectives.registry import objective_of


def chat_row(*texts, **columns):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]} | columns


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Opened:
    def __init__(self, **settings):
        written = {key: str(value) if hasattr(value, "exists") else value for key, value in settings.items()}
        self.config = config = TrainConfig.model_validate({"output_dir": "unused"} | written)
        start = StartingPoint(config, objective_of(config).data_form)
        self.encoder = start.make_encoder()
        sources = find_sources(
            () if config.reads_cache else config.dataset, config.dataset_dir, config.media_dir
        )
        self.data = open_data(config, sources, self.encoder, packs=objective_of(config).packs(config))
        self.loader = PrefetchLoader(self.encoder, start.model_config)

    @property
    def entries(self):
        return [entry for unit in self.data.training.checked for entry in unit]

    @property
    def samples(self):
        return [sample for entry in self.entries for sample in self.loader.samples(entry)]

    @property
    def said(self):
        return "\n".join(self.data.notes + self.data.training.stats.lines())
