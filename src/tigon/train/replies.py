"""`Trainer.generate`: replies to a user's prompts, from the weights that train."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tigon.config.load import config_from
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import InMemoryEpochs, SampleOrder
from tigon.data.examples import ExampleGroup
from tigon.data.form import DataForm
from tigon.data.mixture import try_encode
from tigon.data.readers.sources import Source
from tigon.errors import SharedError, TigonError
from tigon.generate.generator import Generator
from tigon.generate.prediction import Prediction, Record
from tigon.generate.setup import generation_params, prompt_loader, stop_tokens
from tigon.train.setup import Job

_SAMPLING_KEYS = ("temperature", "top_p", "top_k")
_KEYS = ("max_new_tokens", "do_sample", *_SAMPLING_KEYS, "repetition_penalty", "seed", "rollout_batch_size")


def with_generation_settings(config: TrainConfig, settings: Mapping[str, object]) -> TrainConfig:
    """Returns the config with a call's own settings. Any of those for sampling turns sampling on."""
    if unknown := settings.keys() - set(_KEYS):
        raise TigonError(f"generate has no setting {min(unknown)}. It takes {', '.join(_KEYS)}.")
    given = ({"do_sample": True} if settings.keys() & set(_SAMPLING_KEYS) else {}) | dict(settings)
    required = dict.fromkeys(("model_name_or_path", "dataset", "output_dir"), "unused")
    checked, _ = config_from(required | given, "generate")
    return config.model_copy(update={key: getattr(checked, key) for key in given})


def replies_to(prompts: Source, config: TrainConfig, job: Job) -> list[str]:
    """Returns a reply for each prompt, on every rank. A prompt is a row, or the text of a question."""
    layout, host_group, start = job.resolved.layout, job.host_group, job.start
    if layout.pipeline > 1 or layout.tensor > 1:
        raise SharedError(
            "Decoding needs whole layers. Set pipeline_parallel_size and tensor_parallel_size to 1."
        )
    if config.is_mock:
        raise SharedError("A run on mock data has no tokenizer, so it cannot generate.")
    encoder, rows = replace(job.encoder, form=DataForm.PROMPT), prompts.rows
    encoder.template.require_chats()
    assert rows is not None

    def encode(index: int) -> list[ExampleGroup]:
        row = rows.row(index)
        return encoder.encode(
            {"messages": [{"role": "user", "content": row}]} if isinstance(row, str) else row, prompts
        )

    def refuse(message: str) -> None:
        """A prompt that was skipped would shift the later replies."""
        raise SharedError(message.removeprefix("skipped ").removeprefix("no reward for "))

    if not len(rows):
        return []
    lazy = [partial(try_encode, prompts.name, rows.origin(n), partial(encode, n)) for n in range(len(rows))]
    data = InMemoryEpochs(lazy, SampleOrder(None, None))
    for line in data.stats.faults[:1]:
        refuse(line)
    params = generation_params(
        config, stop_tokens(start.folder, start.model_config, encoder), samples=config.do_sample
    )
    loader = prompt_loader(config, encoder, start.model_config, host_group, host_group.rank, host_group.size)
    generator = Generator(job.step.decoder(), encoder.reply_of, None, job.step.decoding)
    records: list[Record] = []
    Prediction(generator, params, config.seed, data, loader, host_group, refuse).run(records.extend)
    return [record["predict"] for record in records]
