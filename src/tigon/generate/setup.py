"""Builds the inputs of generation from a config: prompts, their loader, rewards and sampling parameters."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tigon.config.schema import TrainConfig
from tigon.data.batching.loader import StepLoader, decoding_threads
from tigon.data.batching.prompts import PromptLoader
from tigon.data.batching.windows import EpochSource
from tigon.data.evaluation_data import EvaluationData
from tigon.data.examples import RowEncoder
from tigon.data.form import DataForm
from tigon.data.readers.sources import Source
from tigon.data.splits import open_splits
from tigon.errors import TigonError
from tigon.generate.requests import GenerationParams
from tigon.objectives.registry import objective_of
from tigon.ops.decoding import Sampling
from tigon.parallel.sampler import PromptSampler
from tigon.plan.decoding import max_rows
from tigon.rewards.builtin import NEEDS_GROUND_TRUTH
from tigon.rewards.runner import RewardRunner
from tigon.runtime.files import read_json_object
from tigon.runtime.host_group import HostGroup

_DEFAULT_REWARDS = ("exact_match",)


def start_rewards(config: TrainConfig, *datasets: EpochSource) -> RewardRunner:
    """Starts the rewards, and checks that the rows of `datasets` have the columns that they take."""
    names = config.reward_function or _DEFAULT_REWARDS
    settings = {"num_generations": config.num_generations, "max_completion_length": config.max_new_tokens}
    rewards = RewardRunner(
        names,
        config.reward_weights,
        config.reward_kwargs,
        config.reward_timeout,
        config.reward_workers,
        settings,
    )
    try:
        for prompts in datasets:
            rows = chain.from_iterable(prompts.checked)
            rewards.expect_columns(inputs for row in rows if (inputs := row.item[0].question))
    except TigonError:
        rewards.close()
        raise
    return rewards


def require_answers(config: TrainConfig, prompts: EpochSource) -> None:
    """Raises if a built-in reward compares with a ground truth, and no row has one."""
    names = [name for name in config.reward_function or _DEFAULT_REWARDS if name in NEEDS_GROUND_TRUTH]
    if not names:
        return
    rows = list(chain.from_iterable(prompts.checked))
    if all(row.item[0].question and row.item[0].question.ground_truth is None for row in rows):
        raise TigonError(
            f"reward_function: {names[0]} compares with a row's answer, but no row has one, such as "
            f"{rows[0].origin}. Give it as `answer`, `reward_model.ground_truth` or the last reply."
        )


def checked_prompts(
    config: TrainConfig,
    sources: Sequence[Source],
    encoder: RowEncoder,
    training: EpochSource,
    evaluation: EvaluationData | None,
) -> tuple[EvaluationData | None, list[EpochSource]]:
    """Returns the evaluation rows as prompts, and every set of prompts that the run completes."""
    rolls_out = objective_of(config).rolls_out
    if not rolls_out:  # The evaluation rows were read with their replies, so they are read again without.
        rows = open_splits(config, sources, replace(encoder, form=DataForm.PROMPT))["validation"].rows()
        evaluation = EvaluationData(list(rows), config.preprocessing_num_workers or 1)
        evaluation.stats.require_usable_rows(config.max_bad_share)
    datasets: list[EpochSource] = list(filter(None, (training if rolls_out else None, evaluation)))
    for prompts in datasets:
        require_answers(config, prompts)
    return evaluation, datasets


def stop_tokens(folder: Path, config: PreTrainedConfig, encoder: RowEncoder) -> tuple[int, ...]:
    """Returns every token that ends a reply, according to the model's files or its chat template."""
    path = folder / "generation_config.json"
    given: list[Any] = [
        read_json_object(path).get("eos_token_id") if path.is_file() else None,
        getattr(config.get_text_config(), "eos_token_id", None),
        encoder.tokenizer.eos_token_id,
        encoder.template.end_of_reply,
    ]
    ids = (token for each in given for token in (each if isinstance(each, list) else [each]))
    return tuple(sorted({token for token in ids if isinstance(token, int)}))


def generation_params(
    config: TrainConfig, stops: tuple[int, ...], *, samples: bool, generations: int = 1
) -> GenerationParams:
    """Returns the config's parameters for sampling if `samples` is set, and else for greedy decoding."""
    sampling = Sampling(config.temperature, max(0, config.top_k), config.top_p) if samples else Sampling(0.0)
    slots = max_rows(config.rollout_batch_size)
    return GenerationParams(
        config.max_new_tokens,
        stops,
        sampling,
        generations,
        slots,
        repetition_penalty=config.repetition_penalty,
    )


def prompt_loader(
    config: TrainConfig,
    encoder: RowEncoder,
    model: PreTrainedConfig,
    host_group: HostGroup,
    shard: int,
    shards: int,
) -> StepLoader:
    """Returns a loader that takes, of every `shards` prompts, the one at index `shard`."""
    threads = decoding_threads(config.dataloader_num_workers, host_group)
    local = PromptLoader(encoder, model, False, threads, shard, shards)
    return PromptSampler(local, host_group, shard, shards)
