"""The parts of a run that generate, made from its config: rollouts, and evaluation by generating."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from transformers import PreTrainedConfig

from tigon.checkpoint.saved_names import PREDICTIONS_FILE
from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import Loads
from tigon.data.batching.prompts import PromptLoader
from tigon.data.batching.windows import Arrangement, Epochs, Whole
from tigon.data.datasets import Data
from tigon.data.examples import RowEncoder
from tigon.data.form import DataForm
from tigon.data.readers.sources import Source
from tigon.data.splits import open_splits
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.generate.generator import Generator, stop_tokens
from tigon.generate.prediction import Prediction
from tigon.generate.requests import Decoding
from tigon.ops.decoding import Sampling
from tigon.optim.schedule import Schedule
from tigon.parallel.sampler import PromptSampler
from tigon.plan.decoding import most_rows
from tigon.rewards.builtin import NEEDS_TRUTH
from tigon.rewards.runner import RewardRunner
from tigon.rl.completion_log import CompletionLog
from tigon.rl.grpo import Grpo
from tigon.rl.reward_failures import FailureStreak, RewardedLoader
from tigon.runtime.host_group import HostGroup

_USUAL_REWARDS = ("exact_match",)

Evaluate = Callable[[], dict[str, float]]


def start_rewards(config: TrainConfig, *data: Epochs) -> RewardRunner:
    """Starts the rewards, and checks that the rows of `data` have the columns that they take."""
    names = config.reward_function or _USUAL_REWARDS
    settings = {"num_generations": config.num_generations, "max_completion_length": config.max_new_tokens}
    judge = RewardRunner(
        names,
        config.reward_weights,
        config.reward_kwargs,
        config.reward_timeout,
        config.reward_workers,
        settings,
    )
    try:
        for prompts in data:
            entries = chain.from_iterable(prompts.checked)
            judge.expect_columns(question for entry in entries if (question := entry.item[0].question))
    except TigonError:
        judge.close()
        raise
    return judge


def require_answers(config: TrainConfig, data: Epochs) -> None:
    if not (needy := [name for name in config.reward_function or _USUAL_REWARDS if name in NEEDS_TRUTH]):
        return
    entries = list(chain.from_iterable(data.checked))
    if all(entry.item[0].question and entry.item[0].question.ground_truth is None for entry in entries):
        raise TigonError(
            f"reward_function: {needy[0]} compares with a row's answer, but no row has one, such as "
            f"{entries[0].origin}. Give it as `answer`, `reward_model.ground_truth` or the last reply."
        )


def checked_prompts(
    config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder, training: Epochs, held: Whole | None
) -> tuple[Whole | None, list[Epochs]]:
    """The evaluation rows as prompts, and every set of prompts that the run completes."""
    if config.stage != "grpo":
        rows = open_splits(config, sources, replace(encoder, form=DataForm.PROMPT))["validation"].rows()
        held = Whole(list(rows), Arrangement(None, None, config.preprocessing_num_workers or 1))
        held.survey.require_enough(config.max_bad_share)
    prompts: list[Epochs] = list(filter(None, (training if config.stage == "grpo" else None, held)))
    for each in prompts:
        require_answers(config, each)
    return held, prompts


def decoding_of(
    config: TrainConfig, stops: tuple[int, ...], *, samples: bool, generations: int = 1
) -> Decoding:
    sampling = Sampling(config.temperature, max(0, config.top_k), config.top_p) if samples else Sampling(0.0)
    rows = most_rows(config.rollout_batch_size)
    return Decoding(config.max_new_tokens, stops, sampling, generations, rows)


def prompt_loader(
    config: TrainConfig,
    encoder: RowEncoder,
    model: PreTrainedConfig,
    host_group: HostGroup,
    place: int,
    places: int,
) -> Loads:
    own = PromptLoader(encoder, model, False, max(1, config.dataloader_num_workers), place, places)
    return PromptSampler(own, host_group, place, places)


class Generating:
    """It is made before the weights load, so that a reward which cannot run is refused early."""

    def __init__(
        self,
        config: TrainConfig,
        sources: Sequence[Source],
        start: StartingPoint,
        encoder: RowEncoder,
        data: Data,
        host_group: HostGroup,
        say: Callable[[str], None],
    ) -> None:
        self._config, self._model_config, self._host_group, self._say = (
            config,
            start.model_config,
            host_group,
            say,
        )
        self._encoder = replace(encoder, form=DataForm.PROMPT)
        self._held, self._prompts = checked_prompts(config, sources, encoder, data.training, data.evaluation)
        self._stops = stop_tokens(start.folder, start.model_config, encoder)
        self._answerer: Generator | None = None
        host_group.each(self._start_judge)

    def rollouts(self, step: TrainingStep, schedule: Schedule, size: int, tokens: int) -> tuple[Grpo, Loads]:
        """With the loader of its prompts. `size` completions have at most so many `tokens`."""
        config, host_group, answerer = self._config, self._host_group, self._answerer_on(step)
        how = decoding_of(config, self._stops, samples=True, generations=config.num_generations)
        how = replace(how, records_routes=config.replay_routing)
        limits: tuple[int | None, int | None] = (
            (None, tokens) if config.micro_batch_size == "auto" else (size, None)
        )
        log = CompletionLog(config, answerer, schedule, self._say) if host_group.is_rank0 else None
        sharers = step.sharing[1]
        loader = self._loader(host_group.rank // sharers, host_group.size // sharers)
        streak = FailureStreak(config.max_skipped_steps)
        self.judge.trainer_state["max_steps"] = schedule.total_steps
        grpo = Grpo(step, answerer, how, host_group, *limits, self._say, log, streak)
        return grpo, RewardedLoader(loader, self.judge, streak)

    def evaluation(self, step: TrainingStep, losses: Evaluate | None) -> Evaluate | None:
        if not self._held:
            return None
        config, host_group = self._config, self._host_group
        how, loader = (
            decoding_of(config, self._stops, samples=config.do_sample),
            self._loader(host_group.rank, host_group.size),
        )
        prediction = Prediction(
            self._answerer_on(step), how, config.seed, self._held, loader, host_group, self._say
        )
        return lambda: (
            (losses() if losses else {}) | prediction.evaluate(config.output_dir / PREDICTIONS_FILE)
        )

    def _start_judge(self) -> None:
        self.judge = start_rewards(self._config, *self._prompts)

    def _answerer_on(self, step: TrainingStep) -> Generator:
        self._answerer = self._answerer or Generator(
            step.decoder(), self._encoder.reply_of, self.judge, step.decoding
        )
        return self._answerer

    def _loader(self, place: int, places: int) -> Loads:
        return prompt_loader(self._config, self._encoder, self._model_config, self._host_group, place, places)
