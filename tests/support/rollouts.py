"""Steps of GRPO on the small models, alone or as a rank, with what each of them sampled."""

from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from support.chats import chat, image, video
from support.decoding import sample_of
from support.families import MULTIMODAL
from support.parallel.delays import delayed
from support.parallel.divided import Outcome, as_numbers, in_chunks, make_step
from support.parallel.ranks import no_hidden_gathers
from tigon.bench.mirror import replacing
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.reader import Checkpoint
from tigon.data.batching.prompts import PromptRecord
from tigon.data.formats.turns import RewardInputs
from tigon.engine.step import TrainingStep
from tigon.generate.generator import Generator
from tigon.generate.requests import GenerationParams
from tigon.objectives.grpo import Grpo, PolicyTerms
from tigon.ops.decoding import Sampling
from tigon.rewards.runner import RewardResult
from tigon.rl.grpo import GrpoStep
from tigon.runtime.files import Origin
from tigon.runtime.host_group import SINGLE_PROCESS

EVERYTHING = Grpo(
    PolicyTerms(kl_weight=0.1, entropy_weight=0.01, by_sequence=True),
    temperature=0.8,
    mini_batches=2,
    correction="sequence",
    normalizes_correction=True,
)
STOPS = tuple(range(0, 512, 8))
_SHAPES = [(3, image(4, 6), 5), (9,), (1, image(4, 4), 2, image(2, 6), 3), (2, video(2, 4, 4), 4), (4,)]


class SumRewards:
    """Scores the ids. One completion in thirteen gets no reward."""

    scores_groups = False

    def submit(self, question, ids):
        reward = Future()
        reward.set_result(
            RewardResult(float(sum(ids) % 5), {}) if sum(ids) % 13 != 1 else RewardResult(None, {}, "failed")
        )
        return reward


def prompt_chats(family, count=5, step=1):
    """Returns chats with no, one and two images, and with a video."""
    shapes = [each if family in MULTIMODAL else (len(chat(*each)),) for each in _SHAPES]
    return [chat(*shapes[(step - 1 + n) % len(shapes)], seed=10 * step + n) for n in range(count)]


def prompt_records(chats, step=1):
    return [
        PromptRecord(step, n, Origin(Path("rows"), n), RewardInputs("", None, None), sample_of(c))
        for n, c in enumerate(chats)
    ]


def grpo_of(step, *, host_group=SINGLE_PROCESS, size=None, sampled=None, **params):
    """`sampled` gains each step's groups of completions."""
    generator = Generator(step.decoder(), list, SumRewards(), step.decoding)
    chosen = replace(GenerationParams(10, STOPS, Sampling(step.objective.temperature), 4), **params)
    on_rollout = None if sampled is None else lambda _, groups: sampled.append(groups)
    return GrpoStep(step, generator, chosen, host_group, size, None, lambda _: None, on_rollout)


def grpo_alone(case, folder, params):
    torch.manual_seed(0)
    model = load_model(Checkpoint(folder), read_model_config(folder), case.device)
    return _three_steps(
        grpo_of(TrainingStep(model, case.step_settings, case.device), size=3, **params), case, 0, 1
    )


def grpo_as_a_rank(case, folder, params):
    with (
        no_hidden_gathers(),
        in_chunks(case.chunks),
        delayed(0, case.device) if case.delays else nullcontext(),
    ):
        step = make_step(case, folder)
        grpo = grpo_of(step, host_group=step.mesh.host_group, size=2, **params)
        return _three_steps(grpo, case, step.mesh.index("data"), step.mesh.layout.data)


def _three_steps(grpo, case, shard, shards):
    """The second step leaves ranks without a prompt, and a mini-batch empty."""
    results = [
        grpo.run(prompt_records(prompt_chats(case.family, count, step), step)[shard::shards])
        for step, count in enumerate((5, 1, 7), 1)
    ]
    weights = grpo.step.shards().items()
    return Outcome(
        [
            [
                float(v)
                for v in (r.loss, r.grad_norm, r.work.tokens, *dict(sorted(r.metrics.items())).values())
            ]
            for r in results
        ],
        {},
        {},
        {name: (shard.box, as_numbers(shard.values)) for name, shard in weights if shard.values is not None},
    )


def rollout_gap(case, folder, params):
    step = make_step(case, folder)
    prompts = prompt_records(prompt_chats(case.family))[step.mesh.index("data") :: step.mesh.layout.data]
    return grpo_of(step, host_group=step.mesh.host_group, **params).run(prompts).metrics["rollout_gap"].item()


def gathered_elements(case, folder):
    step, counts = make_step(case, folder), []
    for tokens in (2, 12):
        grpo = grpo_of(step, host_group=step.mesh.host_group, max_new_tokens=tokens, stop_tokens=())
        gather = mock.Mock(wraps=dist.all_gather_into_tensor)
        with replacing({"all_gather_into_tensor": gather}):
            grpo.generator.generate(prompt_records(prompt_chats(case.family, 2)), grpo.params, 0)
        given = (call.kwargs.get("input_tensor", *call.args[1:2]) for call in gather.call_args_list)
        counts.append(sum(each.numel() for each in given if each.is_floating_point()))
    return counts
