"""The same steps on one process, and on each rank of a layout."""

import itertools
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from support.accelerated import pack, samples_of
from support.chats import Chat, chat, image, video
from support.families import MULTIMODAL, build, separate_routing
from support.parallel.delays import delayed
from support.parallel.ranks import no_hidden_gathers
from tigon.bench.mirror import replacing
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.reader import Checkpoint
from tigon.config.step_settings import StepSettings
from tigon.engine import memory as memory_module
from tigon.engine.step import TrainingStep
from tigon.models.prefixes import pack_for_training
from tigon.objectives.dpo import Dpo
from tigon.ops.library import kernels
from tigon.parallel import mesh as mesh_module
from tigon.parallel.layout import Layout
from tigon.runtime.host_group import DistributedHostGroup

CPU = torch.device("cpu")
_EVERYTHING = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
_SHAPES = {
    "image": (3, image(4, 6), 12),
    "text": (13,),
    "both": (2, video(3, 4, 4), 1, image(6, 6), 9),
    "long": (41,),
    "short": (3,),
}
# Micro-batches of samples. Some steps leave ranks without an image, or without any work.
_STEPS = (
    ["image text", "text", "both", "short long", "long", "image image", "short", "both text"],
    ["text", "both short", "text long"],
    ["text", "short text", "long", "text", "long short"],
    ["both"],
    ["short", "text", "image", "long both", "text", "image"],
)


def mixed_steps(family, pairs=False):
    def sample(name, seed):
        parts = _SHAPES[name] if family in MULTIMODAL else (len(chat(*_SHAPES[name])),)
        whole = chat(*parts, seed=seed)
        return whole.keeping_labels(max(2, whole.labelled - seed % 7))

    return [
        [
            [sample(name, 99 * s + 9 * b + i) for i, name in enumerate(names.split() * (1 + pairs))]
            for b, names in enumerate(step)
        ]
        for s, step in enumerate(_STEPS)
    ]


@dataclass(frozen=True)
class Case:
    layout: dict
    family: str = "qwen3_vl_moe"
    settings: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    steps: list | None = None
    keeps_model_gathered: bool = False
    keeps_blocks: bool = False
    device: torch.device = CPU
    evaluates: bool = True
    reference: "Case | None" = None  # Its model is the reference for DPO.
    chunks: int | None = None  # The chunks of each overlapped exchange, which these sizes would not split.
    delays: bool = False  # Whether each step runs under delays, with its number as their seed.
    replays_graphs: bool = False  # Whether every rank must, on a GPU.
    runs_out_of_memory: tuple | None = None  # A rank, an operator, and its call in the last step that fails.

    @property
    def step_settings(self):
        usual = {"precision": "fp32", "learning_rate": 1e-3, "weight_decay": 0.1, "moe_aux_loss_coef": 0.1}
        # The usual epsilon turns the rounding of a gradient that should be 0 into a full step.
        return StepSettings(**usual | _EVERYTHING | {"adam_epsilon": 1e-5} | self.settings)

    def chats(self):
        return self.steps or mixed_steps(self.family, pairs=isinstance(self.settings.get("objective"), Dpo))

    def save(self, folder, change=lambda model: model):
        change(build(self.family, **self.model)).save_pretrained(folder)
        if self.reference:
            self.reference.save(folder / "reference")
        return folder

    def reference_in(self, folder):
        return self.reference and (Checkpoint(folder / "reference"), read_model_config(folder / "reference"))


@dataclass
class Outcome:
    metrics: list  # Each step's loss, gradient norm and metrics.
    evaluation: dict
    gradients: dict  # The first step's, as (box, values).
    weights: dict  # The weights after the last step.


@torch.no_grad()
def routed_by_token(model):
    """Rewires the model so that in every layer, token t chooses the experts t % 8 and (t + 1) % 8."""
    separate_routing(model)
    table = model.get_input_embeddings().weight
    tokens = torch.arange(len(table))
    table[:, :8] = 0
    table[tokens, tokens % 8], table[tokens, (tokens + 1) % 8] = 2, 1
    for name, parameter in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            parameter.copy_(torch.eye(*parameter.shape))
    return model


def tokens_choosing(first_expert, count):
    ids = first_expert + 8 * (1 + torch.arange(count) % 50)
    return Chat(ids, ids, {})


def alone(case, folder):
    torch.manual_seed(0)
    model = load_model(Checkpoint(folder), read_model_config(folder), case.device)
    reference = case.reference and load_model(*case.reference_in(folder), case.device)
    return _train(TrainingStep(model, case.step_settings, case.device, None, reference), case, case.chats())


def make_step(case, folder):
    ranks = dist.get_world_size()
    layout = Layout(**{"ranks": ranks, "node": ranks} | case.layout)
    weights = (Checkpoint(folder), read_model_config(folder))
    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(
                memory_module, "may_keep_model_gathered", return_value=case.keeps_model_gathered
            )
        )
        stack.enter_context(
            mock.patch.object(memory_module, "may_keep_blocks_gathered", return_value=case.keeps_blocks)
        )
        stack.enter_context(reusing_groups())
        return TrainingStep(
            weights,
            case.step_settings,
            case.device,
            None,
            case.reference_in(folder),
            layout=layout,
            host_group=DistributedHostGroup(layout.node),
        )


_groups = {}


@contextmanager
def reusing_groups():
    """Gives a new mesh the groups of the pool's earlier ones, since NCCL takes a while to connect one."""
    new_groups, asked = dist.new_subgroups_by_enumeration, Counter()

    def reuse(partition, timeout):
        asked[str(partition)] += 1
        if (key := (str(partition), asked[str(partition)])) not in _groups:
            _groups[key] = new_groups(partition, timeout)
        return _groups[key]

    with (
        mock.patch.object(dist, "new_subgroups_by_enumeration", reuse),
        mock.patch.object(mesh_module, "LINK_PROBE_BYTES", 16),
    ):
        yield


def in_chunks(count):
    rules = ("token_gather_chunks", "tensor_parallel_chunks", "context_parallel_chunks")
    return (
        mock.patch.multiple(kernels, create=True, **dict.fromkeys(rules, lambda *_: count))
        if count
        else nullcontext()
    )


@contextmanager
def running_out_of_memory(rank, operator, number):
    """One call of an operator fails on one rank. Rank 0 must then say that the step starts again."""
    run, calls = getattr(kernels, operator), itertools.count(1)

    def run_or_fail(*arguments):
        if next(calls) == number and dist.get_rank() == rank:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(*arguments)

    with mock.patch.object(kernels, operator, run_or_fail), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("starts again" in str(each.message) for each in caught) == (dist.get_rank() == 0)


def as_a_rank(case, folder):
    @contextmanager
    def around_step(number):
        fails = case.runs_out_of_memory and number == len(case.chats()) - 1
        with (
            delayed(number, case.device) if case.delays else nullcontext(),
            running_out_of_memory(*case.runs_out_of_memory) if fails else nullcontext(),
        ):
            yield

    with no_hidden_gathers(), in_chunks(case.chunks):
        step = make_step(case, folder)
        place, places = step.mesh.index("data"), step.mesh.layout.data
        outcome = _train(step, case, [batches[place::places] for batches in case.chats()], around_step)
    assert not (case.replays_graphs and case.device.type == "cuda") or step.memory.graphs.captured
    return outcome


def repeat_a_batch(case, folder, steps, waits_for_update):
    """Returns the losses, and how often weights were quantised to FP8 outside the optimizer."""
    step = make_step(case, folder)
    batches = [pack([chat(40, seed=step.mesh.index("data"))], step.model.config)]
    with mock.patch.object(kernels, "fp8_cast_weights", wraps=kernels.fp8_cast_weights) as quantise:
        results = [step.run(batches, waits_for_update=waits_for_update) for _ in range(steps)]
    return [result.loss.item() for result in results], quantise.call_count


def _train(step, case, steps, around_step=nullcontext):
    options = step.model.config, step.settings.share_prefixes
    steps = [[pack_for_training(samples_of(chats), *options) for chats in each] for each in steps]
    shards = step.shards()
    step.accumulate(steps[0])
    gradients = {name: (shards[name].box, as_numbers(each)) for name, each in step.gradients().items()}
    step.optimizer.discard_gradients()
    results = []
    for number, batches in enumerate(steps):
        with around_step(number):
            results.append(step.run(batches))
    return Outcome(
        [[float(v) for v in (each.loss, each.grad_norm, *each.metrics.values())] for each in results],
        step.evaluate(steps[:2]) if case.evaluates else {},
        gradients,
        {
            name: (shard.box, as_numbers(shard.values))
            for name, shard in shards.items()
            if shard.values is not None
        },
    )


def as_numbers(tensor):
    return tensor.detach().float().cpu().numpy().copy()


def assert_same_training(ranks, single, bound=2e-5):
    for outcome in ranks:
        for actual, expected in zip(outcome.metrics, single.metrics, strict=True):
            assert actual == pytest.approx(expected, rel=bound, abs=bound)
        shared = {name: single.evaluation[name] for name in outcome.evaluation}
        assert outcome.evaluation == pytest.approx(shared, rel=bound, abs=bound)
    for kind, slack in (("gradients", 1), ("weights", 5)):
        assert {name for outcome in ranks for name in getattr(outcome, kind)} == getattr(single, kind).keys()
        for name, (box, values) in (item for outcome in ranks for item in getattr(outcome, kind).items()):
            whole = getattr(single, kind)[name][1]
            error = np.linalg.norm(values.ravel() - box.of(whole).ravel())
            assert error <= slack * bound * np.linalg.norm(whole) + 1e-8, (kind, name)


def gradient_error(outcomes, exact):
    """Returns the error of the first step's gradients, relative to the norm of the exact ones."""
    parts = [
        (values, box.of(exact.gradients[name][1]))
        for o in outcomes
        for name, (box, values) in o.gradients.items()
    ]
    squares = [(np.sum((ours.ravel() - theirs.ravel()) ** 2), np.sum(theirs**2)) for ours, theirs in parts]
    error, size = np.sum(squares, 0)
    return (error / size) ** 0.5


def traffic(case, folder, without_padding=False):
    """For each step, the collectives that this rank calls, as (name, input's shape), and its tower passes."""
    step, calls, steps = make_step(case, folder), [], []

    def noting(name):
        def call(*arguments, **options):
            *_, tensor = (each for each in (*arguments, *options.values()) if torch.is_tensor(each))
            tensor = tensor[tensor.any(1)] if without_padding and tensor.dim() == 2 else tensor
            calls.append((name, tuple(tensor.shape)))
            return original(*arguments, **options)

        original = getattr(dist, name)
        return call

    names = ("all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce")
    step.model.model.visual.register_forward_pre_hook(lambda *_: calls.append(("tower", ())))
    with replacing({name: noting(name) for name in names}):
        for micro_batches in case.chats():
            own = micro_batches[step.mesh.index("data") :: step.mesh.layout.data]
            step.run([pack(chats, step.model.config) for chats in own])
            steps.append(calls.copy())
            calls.clear()
    return steps
