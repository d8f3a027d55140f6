"""The body of `tigon generate`, which runs in one process."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tigon.checkpoint.adapter_stack import adapter_names, checked_stack, find_adapter
from tigon.checkpoint.load import cast_weights
from tigon.checkpoint.merge import merged
from tigon.checkpoint.quantize import load_base, require_fused
from tigon.checkpoint.starting_point import StartingPoint
from tigon.cli.chat import Conversation, StreamedReply, converse
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import Lora
from tigon.data.batching.prompts import PromptRecord
from tigon.data.batching.windows import InMemoryEpochs, SampleOrder
from tigon.data.form import DataForm
from tigon.data.mixture import LazyRow
from tigon.data.readers.sources import Source, sources_of
from tigon.data.splits import open_splits
from tigon.errors import TigonError, is_out_of_memory
from tigon.finetune.lora import load_adapters, quantization_of
from tigon.generate.decoder import Decoder
from tigon.generate.generator import NOT_FINITE, Generator
from tigon.generate.metrics import completion_metrics, pooled_means
from tigon.generate.prediction import Prediction, Record, as_lines
from tigon.generate.setup import generation_params, prompt_loader, require_answers, start_rewards, stop_tokens
from tigon.metrics.history import for_json
from tigon.models.patch.accelerate import accelerate
from tigon.objectives.registry import objective_of
from tigon.rewards.runner import RewardRunner
from tigon.rl.reward_failures import require_rewards
from tigon.runtime.files import Origin
from tigon.runtime.host_group import SINGLE_PROCESS

_Keep = Callable[[Sequence[Record]], int]  # It returns the number of records.


class GenerateCommand:
    """Loads a model and generates from it. Results go to standard output, and all other text to `say`."""

    def __init__(self, config: TrainConfig, output: Path | None, say: Callable[[str], None]) -> None:
        if config.gemm_format:
            say("FP8 is for training, so this runs in bf16.")
        self._start = start = StartingPoint(config, objective_of(config).data_form)
        config = start.config
        self._config, self._output, self._say = config, output, say
        self._encoder = replace(start.make_encoder(), form=DataForm.PROMPT)
        stops = stop_tokens(start.folder, start.model_config, self._encoder)
        self._params = generation_params(
            config, stops, samples=config.do_sample, generations=config.num_generations
        )
        self._device = (
            torch.device("cuda", 0)
            if torch.cuda.is_available() and not config.use_cpu
            else torch.device("cpu")
        )

    def ask(self, text: str, images: Sequence[Path], videos: Sequence[Path]) -> None:
        """Answers one prompt."""
        # A bad prompt or a damaged file is refused before the model loads.
        prompt = self._encode(Conversation((), tuple(images), tuple(videos)).asking(text), "--prompt", 1)
        with self._loaded(None) as (generator, keep):
            self._reply(prompt, generator, keep)

    def chat(self, first: str | None, images: Sequence[Path], videos: Sequence[Path]) -> None:
        """Holds a conversation on standard input and output, which starts with `first` if that is given."""
        turns = itertools.count(1)
        with self._loaded(None) as (generator, keep):

            def reply_to(conversation: Conversation) -> str:
                with self._explaining_out_of_memory():
                    return self._reply(self._encode(conversation, "--chat", next(turns)), generator, keep)

            converse(reply_to, first, images, videos, self._say)

    def score_dataset(self) -> None:
        """Generates for every row, and prints the metrics as JSON.

        Without a `reward_function`, rows that have answers are scored by exact match.
        """
        config = self._config
        rows: list[LazyRow] = list(open_splits(config, sources_of(config), self._encoder)["train"].rows())
        data = InMemoryEpochs(rows, SampleOrder(None, None, config.preprocessing_num_workers or 1))
        for line in data.stats.lines():
            self._say(line)
        data.stats.require_usable_rows(config.max_bad_share, names_them=False)
        questions = (entry.item[0].question for unit in data.checked for entry in unit)
        scores = bool(config.reward_function) or any(
            each and each.ground_truth is not None for each in questions
        )
        if scores:
            require_answers(config, data)
            named = ", ".join(config.reward_function) or "exact_match, since no reward_function is given"
            self._say(f"Scoring with {named}")
        elif not self._output:
            raise TigonError("The rows have no answers to score. Set reward_function, or give --output.")
        loader = prompt_loader(config, self._encoder, self._start.model_config, SINGLE_PROCESS, 0, 1)
        with self._loaded(start_rewards(config, data) if scores else None) as (generator, keep):
            started, sizes = time.perf_counter(), []
            prediction = Prediction(
                generator, self._params, config.seed, data, loader, SINGLE_PROCESS, self._say
            )
            metrics = prediction.run(lambda records: sizes.append(keep(records)))
        if not sum(sizes):
            raise TigonError("No row could be read.")
        self._say_speed(sum(sizes), metrics, started)
        print(
            json.dumps(for_json({name: v for name, v in metrics.items() if scores or "reward" not in name}))
        )
        if scores:
            require_rewards([metrics])

    def _encode(self, conversation: Conversation, name: str, turn: int) -> PromptRecord:
        ((example,),) = self._encoder.encode(conversation.as_row(), Source(name, (), None, (Path(),)))
        assert example.question
        return PromptRecord(
            turn, 0, Origin(Path(name), turn), example.question, self._encoder.sample(example)
        )

    def _reply(self, prompt: PromptRecord, generator: Generator, keep: _Keep) -> str:
        """Prints a prompt's completions, the first as it is decoded, and returns that one."""
        tokenizer, started = self._encoder.tokenizer.backend_tokenizer, time.perf_counter()
        streamed = StreamedReply(tokenizer)
        (group,) = generator.generate(
            [prompt],
            self._params,
            self._config.seed,
            lambda _, index, token: None if index else streamed.add(token),
        )
        keep([generator.record(prompt, each) for each in group])
        streamed.finish("\n\n".join(each.text for each in group))
        self._say_speed(len(group), pooled_means([completion_metrics(group)]), started)
        return group[0].text

    @contextmanager
    def _loaded(self, rewards: RewardRunner | None) -> Iterator[tuple[Generator, _Keep]]:
        """Loads the model. It also yields the function that checks records and writes them to `--output`."""
        with ExitStack() as stack:
            stack.enter_context(self._explaining_out_of_memory())
            if rewards:
                stack.callback(rewards.close)
            file = self._output and stack.enter_context(_new_file(self._output))

            def keep(records: Sequence[Record]) -> int:
                if any(record.get("fault") == NOT_FINITE for record in records):
                    raise TigonError(
                        f"{self._start.folder}: {NOT_FINITE}. Check its weights, and any adapter's."
                    )
                if file:
                    file.write(as_lines(records))
                    file.flush()
                return len(records)

            yield Generator(self._decoder(), self._encoder.reply_of, rewards), keep

    def _say_speed(self, count: int, metrics: Mapping[str, float], started: float) -> None:
        tokens, seconds = round(metrics["completion_length"] * count), time.perf_counter() - started
        cut = round(metrics["completions_cut"] * count)
        self._say(
            f"{count:,} completion{'s' * (count > 1)}, {tokens:,} tokens in {seconds:.1f} s on {self._device}"
            + f"; {cut:,} cut at max_new_tokens={self._config.max_new_tokens}" * bool(cut)
        )

    def _decoder(self) -> Decoder:
        config, device = self._config, self._device
        uses_bf16 = config.step_precision != "fp32" or (device.type == "cuda" and config.precision == "auto")
        dtype = torch.bfloat16 if uses_bf16 else torch.float32
        source, model_config, adapter = self._start.weights(device), self._start.model_config, None
        if names := adapter_names(config.adapter_name_or_path):
            stack = checked_stack(
                config.model_name_or_path, names, config.output_dir, config.allow_other_base
            )
            source, adapter = merged(source, model_config, stack.adapters[:-1]), find_adapter(names[-1])
        bits, unquantized = quantization_of(Lora(start=adapter, base_bits=config.quantization_bit))
        model: Any = load_base(source, model_config, device, bits, unquantized)
        if adapter:
            load_adapters(model, adapter, trainable=False)
        cast_weights(model.to(device).requires_grad_(False), dtype, has_masters=True)
        report = accelerate(model.eval())
        if bits:
            require_fused(report)
        return Decoder(model, device, dtype, cuda_graphs=config.cuda_graphs and not report.skipped)

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise TigonError(
                f"Out of memory on {self._device}. The whole model must fit; beyond that, lower "
                "rollout_batch_size, max_new_tokens or image_max_pixels."
            ) from error


@contextmanager
def _new_file(path: Path) -> Iterator[Any]:
    """Creates a file, and removes it again if it stays empty, because it would block the next attempt."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        try:
            yield file
        finally:
            if not file.tell():
                path.unlink()
