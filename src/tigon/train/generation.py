"""Connects generation to a training run: GRPO's rollouts, and evaluation by generating."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import StepLoader
from tigon.data.datasets import TrainingData
from tigon.data.examples import RowEncoder
from tigon.data.form import DataForm
from tigon.data.readers.sources import Source
from tigon.engine.step import TrainingStep
from tigon.generate.generator import Generator
from tigon.generate.metrics import Metric, built_in_metric
from tigon.generate.prediction import Prediction
from tigon.generate.setup import checked_prompts, generation_params, prompt_loader, start_rewards, stop_tokens
from tigon.optim.schedule import Schedule
from tigon.rewards.runner import RewardRunner
from tigon.rl.completion_log import CompletionLog
from tigon.rl.grpo import GrpoStep
from tigon.rl.reward_failures import FailureStreak, RolloutLoader
from tigon.runtime.host_group import HostGroup
from tigon.train.evaluation import GenerationEvaluation


class RunGeneration:
    """The rewards and the generator that a run's rollouts and evaluations share.

    It is made before the weights load, so that a reward which cannot run is refused early.
    """

    def __init__(
        self,
        config: TrainConfig,
        sources: Sequence[Source],
        start: StartingPoint,
        encoder: RowEncoder,
        data: TrainingData,
        host_group: HostGroup,
        say: Callable[[str], None],
        metrics: Sequence[Metric] = (),
    ) -> None:
        self._config, self._model_config = config, start.model_config
        self._host_group, self._say = host_group, say
        self._encoder = replace(encoder, form=DataForm.PROMPT)
        self._eval_prompts, self._all_prompts = checked_prompts(
            config, sources, encoder, data.training, data.evaluation
        )
        self._stops = stop_tokens(start.folder, start.model_config, encoder)
        self._generator: Generator | None = None
        self._metrics = [*map(built_in_metric, dict.fromkeys(config.eval_metrics)), *metrics]
        self.rewards: RewardRunner | None = None
        if config.reward_function or not self._metrics:
            host_group.run_on_all(self._start_rewards)

    def rollouts(
        self, step: TrainingStep, schedule: Schedule, size: int, tokens: int
    ) -> tuple[GrpoStep, StepLoader]:
        """Returns the GRPO step and the loader of its prompts.

        A micro-batch holds `size` completions, or with `micro_batch_size: auto` as many as fit in `tokens`.
        """
        config, host_group, generator = self._config, self._host_group, self._generator_for(step)
        params = generation_params(config, self._stops, samples=True, generations=config.num_generations)
        is_auto = config.micro_batch_size == "auto"
        failures = FailureStreak(config.max_skipped_steps)
        grpo = GrpoStep(
            step,
            generator,
            replace(params, records_routes=config.replay_routing),
            host_group,
            max_completions=None if is_auto else size,
            max_tokens=tokens if is_auto else None,
            say=self._say,
            on_rollout=CompletionLog(config, generator, schedule, self._say) if host_group.is_rank0 else None,
            failures=failures,
        )
        ranks_per_batch = step.mesh.layout.context
        loader = self._loader(host_group.rank // ranks_per_batch, host_group.size // ranks_per_batch)
        assert self.rewards
        self.rewards.trainer_state["max_steps"] = schedule.total_steps
        return grpo, RolloutLoader(loader, self.rewards, failures)

    def evaluation(self, step: TrainingStep) -> GenerationEvaluation | None:
        """Returns the evaluation by generating, if there is evaluation data."""
        if not self._eval_prompts:
            return None
        config, host_group, generator = self._config, self._host_group, self._generator_for(step)
        params = generation_params(config, self._stops, samples=config.do_sample)
        loader = self._loader(host_group.rank, host_group.size)
        predictions = {
            name: Prediction(generator, params, config.seed, prompts, loader, host_group, self._say)
            for name, prompts in self._eval_prompts.by_dataset().items()
        }
        return GenerationEvaluation(predictions, self._metrics, host_group)

    def _start_rewards(self) -> None:
        self.rewards = start_rewards(self._config, *self._all_prompts)

    def _generator_for(self, step: TrainingStep) -> Generator:
        self._generator = self._generator or Generator(
            step.decoder(), self._encoder.reply_of, self.rewards, step.decoding
        )
        return self._generator

    def _loader(self, shard: int, shards: int) -> StepLoader:
        return prompt_loader(self._config, self._encoder, self._model_config, self._host_group, shard, shards)
