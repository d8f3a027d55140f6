"""The body of `tigon data`: reads all of a config's data, and shows it as the model will see it."""

import io
import json
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
from PIL import ImageDraw
from rich.console import Console
from rich.text import Text

from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.data.datasets import check_splits
from tigon.data.examples import Example, RowEncoder
from tigon.data.mixture import EncodedRow, LazyRow
from tigon.data.readers.sources import Source
from tigon.data.splits import open_splits, read_evaluation, source_notes
from tigon.data.stats import DataStats, describe, read_all
from tigon.errors import TigonError
from tigon.generate.setup import checked_prompts, start_rewards
from tigon.objectives.registry import objective_of
from tigon.runtime.publishing import Publisher, locked, require_unused
from tigon.runtime.terminal import printable

_BOX_SCALE = 1000
_MOCK_ROWS = 16
_LABELLED_STYLE = "bold green"


@dataclass(frozen=True)
class DataCommand:
    """Checks every row, prints the first `show` samples of each dataset, and summarises each split."""

    config: TrainConfig
    console: Console
    show: int = 2
    images: Path | None = None
    decode: bool = True
    as_json: bool = False

    def run(self, sources: Sequence[Source]) -> None:
        """Prints the whole report, and then fails if training on this data would fail."""
        start = StartingPoint(self.config, objective_of(self.config).data_form)
        config = start.config
        encoder = start.make_encoder()
        for note in (*start.notes, *encoder.template.notes, *(encoder.media.notes if encoder.media else ())):
            self.console.print(note)
        for note in source_notes(config, sources):
            self.console.print(printable(note))
        if config.tokenized_path and not config.reads_cache:
            require_unused(config.tokenized_path, "tokenized_path")
        splits = open_splits(config, sources, encoder)
        evaluation, splits["train"] = read_evaluation(config, splits)
        most = _MOCK_ROWS if config.is_mock else None
        if most:
            self.console.print(f"Mock samples all have one shape, so at most {most} are read.")
        split_stats = [
            self._report_split(name, islice(split.rows(), most), encoder) for name, split in splits.items()
        ]
        for stats in split_stats:
            stats.require_usable_rows(config.max_bad_share, names_them=False)
        training = check_splits(config, splits["train"], evaluation, packs=objective_of(config).packs(config))
        if config.generates:
            _, prompts = checked_prompts(config, sources, encoder, training, evaluation)
            start_rewards(config, *prompts).close()

    def _report_split(self, split: str, rows: Iterable[LazyRow], encoder: RowEncoder) -> DataStats:
        stats, shown = DataStats(), Counter[str]()
        sizes = {
            name: array("I") for name in ("tokens a sample", "labelled tokens", "tokens an image or frame")
        }
        checked = (partial(self._read, row, encoder) for row in rows)
        for reading in map(stats.add, read_all(checked, self.config.preprocessing_num_workers or 1)):
            if reading.fault:
                self.console.print(f"skipped {describe(reading)}")
            for example in chain.from_iterable(reading.items):
                for values, more in zip(
                    sizes.values(), ([len(example.ids)], [example.labelled], example.frames), strict=True
                ):
                    values.extend(more)
                if self.as_json:
                    print(
                        json.dumps(
                            {"split": split, "origin": str(reading.origin)} | _fields(example, encoder)
                        )
                    )
            if reading.items and shown[reading.source] < self.show:
                shown[reading.source] += 1
                self._display(reading, encoder, f"{split}-{shown.total()}")
        self.console.print(Text(f"\n{split}", "bold"))
        for line in chain(
            stats.counts(), (_percentiles(name, values) for name, values in sizes.items() if values)
        ):
            self.console.print(f"  {line}")
        return stats

    def _read(self, row: LazyRow, encoder: RowEncoder) -> EncodedRow:
        reading = row()
        try:
            for example in chain.from_iterable(reading.items) if self.decode or self.as_json else ():
                if example.frames:
                    encoder.sample(example)
        except (TigonError, OSError) as error:
            return reading._replace(items=(), fault=str(error))
        return reading

    def _display(self, reading: EncodedRow, encoder: RowEncoder, name: str) -> None:
        for example in reading.items[0]:
            question = example.question
            role = (
                f"with the answer {question.ground_truth!r}" if question else f"{example.labelled:,} labelled"
            )
            self.console.print(
                Text(printable(f"\n{reading.origin}: {len(example.ids):,} tokens, {role}"), "bold")
            )
            self.console.print(_render(example, encoder, marks=not self.console.color_system))
        if not (self.images and encoder.media):
            return
        example = reading.items[0][0]
        for index, source in enumerate(example.images):
            image = encoder.media.as_seen(source)
            draw = ImageDraw.Draw(image)
            for _, label, corners in (box for box in example.boxes if box[0] == index):
                xs, ys = (
                    sorted(v * image.size[axis] / _BOX_SCALE for v in corners[axis::2]) for axis in (0, 1)
                )
                draw.rectangle((xs[0], ys[0], xs[1], ys[1]), outline="red", width=2)
                draw.text((xs[0] + 3, ys[0] + 2), label, fill="red")
            image.save(encoded := io.BytesIO(), "PNG")
            with locked(self.images, "--save-images"):
                publisher, file_name = Publisher(self.images, "data"), f"{name}-{index + 1}.png"
                publisher.require_free([file_name], "--save-images")
                path = publisher.write(file_name, encoded.getvalue())
            self.console.print(f"image {index + 1}, {image.width} x {image.height}: {path}")


def _fields(example: Example, encoder: RowEncoder) -> dict[str, object]:
    sample = encoder.sample(example)
    tensors = {
        name: getattr(sample, name)
        for name in ("input_ids", "labels", "image_grid_thw", "video_grid_thw", "weights")
    }
    return {name: None if tensor is None else tensor.tolist() for name, tensor in tensors.items()}


def _render(example: Example, encoder: RowEncoder, marks: bool) -> Text:
    """Renders a sample with its labelled tokens in colour, or in brackets if `marks`.

    A run of media tokens is shown once, with its length.
    """
    repeated = encoder.media_tokens[:2] if encoder.media_tokens else ()
    text = Text()
    pairs = zip(example.ids.tolist(), example.weights.tolist(), strict=True)
    for (weight, media), run in groupby(
        pairs, lambda pair: (pair[1], pair[0] if pair[0] in repeated else None)
    ):
        ids = [token for token, _ in run]
        piece = printable(encoder.text_of(ids if media is None else ids[:1])) + (
            "" if media is None else f" x {len(ids)}"
        )
        factor = "" if weight in (0, 1) else f" (loss x {weight:g})"
        text.append(
            f"[[{piece}]]{factor}" if weight and marks else piece + factor, _LABELLED_STYLE if weight else ""
        )
    return text


def _percentiles(name: str, values: "array[int]") -> str:
    least, median, p95, most = np.percentile(values, [0, 50, 95, 100], method="higher").astype(int).tolist()
    return f"{name}: least {least:,}, median {median:,}, 95th percentile {p95:,}, most {most:,}"
