"""Times Tigon's GRPO step and its rollouts."""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tigon.bench.grpo.workloads import GrpoWorkload, reward_of
from tigon.bench.limit import H100_RATES
from tigon.bench.mirror import mirrored
from tigon.bench.results import Metrics
from tigon.bench.steps.one_rank import GPUS_IN_A_NODE, save_during
from tigon.bench.weights import model_config
from tigon.bench.workloads import SEED
from tigon.checkpoint.random_init import RandomInit
from tigon.config.schema import TrainConfig
from tigon.data.formats.turns import RewardInputs
from tigon.engine.step import TrainingStep
from tigon.engine.step_queue import frozen_gc
from tigon.generate.generator import Generator
from tigon.generate.requests import GenerationParams
from tigon.metrics.flops import Counts
from tigon.models.families import spec_of
from tigon.plan.cluster import NCCL_BYTES
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import local_resolver, step_settings
from tigon.plan.shapes import BatchShape
from tigon.rewards.runner import RewardResult, RewardRunner
from tigon.rl.grpo import GrpoStep
from tigon.runtime.host_group import SINGLE_PROCESS
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import peak_memory_gib, synchronize


class _FreeRewards(RewardRunner):
    """Computes `reward_of` at once, with no worker process."""

    def submit(self, question: RewardInputs, completion: str) -> Future[RewardResult]:
        future: Future[RewardResult] = Future()
        future.set_result(RewardResult(reward_of(json.loads(completion)), {}))
        return future


def config_of(workload: GrpoWorkload) -> TrainConfig:
    """Returns the workload as a config.

    One GPU uses bf16 throughout, as TRL does; a rank keeps fp32 state.
    """
    settings: dict[str, object] = dict.fromkeys(("model_name_or_path", "dataset", "output_dir"), "bench")
    if lora := workload.lora:
        settings |= {"lora_target": lora.targets, "lora_rank": lora.rank, "lora_alpha": lora.alpha}
    return TrainConfig.model_validate(
        settings
        | {
            "stage": "grpo",
            "reward_function": "format",
            "finetuning_type": "lora" if lora else "full",
            "bf16" if workload.ranks > 1 else "pure_bf16": True,
            "learning_rate": 1e-6,
            "global_batch_size": workload.prompts * workload.ranks,
            "num_generations": workload.generations,
            "max_new_tokens": workload.new_tokens,
            "kl_loss_coef": workload.kl_weight,
        }
    )


def measure(workload: GrpoWorkload, device: torch.device, steps: int = 1, profile: bool = False) -> Metrics:
    """Returns the metrics of the last step.

    No token stops a completion. One rank of a larger job saves a checkpoint during the step.
    """
    config, architecture = config_of(workload), model_config(workload.architecture)
    prompts, prompt = workload.draw_prompts(architecture), workload.prompt
    frames = [prompt.image_tokens * spec_of(architecture).vision_config(architecture).spatial_merge_size ** 2]
    meta_model = MetaModel(architecture, step_settings(config, config.method, device.type == "cuda"))
    with ExitStack() as stack:
        ranks = workload.ranks
        host_group = (
            stack.enter_context(mirrored(ranks, min(ranks, GPUS_IN_A_NODE), device))
            if ranks > 1
            else SINGLE_PROCESS
        )
        resolved = local_resolver(config, meta_model, host_group, device).resolve(
            Lengths([BatchShape.of(0, [prompt.tokens], frames)])
        )
        size, max_seqlen = resolved.micro_batch_size, prompt.tokens + workload.new_tokens
        largest = Counts(size * workload.new_tokens, [max_seqlen] * size, frames * size)
        torch.manual_seed(SEED)
        nccl_reserve = torch.empty(
            NCCL_BYTES * (ranks > 1 and device.type == "cuda"), dtype=torch.uint8, device=device
        )
        source = RandomInit(architecture, Path(), torch.bfloat16, device, SEED)
        model = (source, architecture) if ranks > 1 else workload.model(device)
        step = TrainingStep(
            model, resolved.settings, device, largest, layout=resolved.layout, host_group=host_group
        )
        rollout_seconds: list[float] = []
        timed = partial(_timing, step.decoding, rollout_seconds, device)
        generator = Generator(step.decoder(), json.dumps, _FreeRewards(()), timed)
        params = GenerationParams(workload.new_tokens, generations=workload.generations)
        grpo = GrpoStep(step, generator, params, host_group, None, size * max_seqlen, print)

        stack.enter_context(frozen_gc())
        replace(grpo, params=replace(params, max_new_tokens=workload.warm_up().new_tokens)).run(prompts)
        results, step_seconds = [], list[float]()

        def run() -> None:
            with _timing(ExitStack, step_seconds, device):
                results.append(grpo.run(prompts))

        for _ in range(steps):
            if ranks > 1:
                save_during(run, step, source, host_group, device)
            else:
                run()
        metrics: Metrics = {
            "step_seconds": step_seconds[-1],
            "rollout_seconds": rollout_seconds[-1],
            "peak_memory_gib": peak_memory_gib(device),
            "layout": str(resolved.layout),
            "micro_batch_size": size,
            "setting": str(step.plan(largest))
            + "; the optimizer's state is offloaded" * step.offloads_optimizer,
            **generator.decoder.stats._asdict(),
            **{name: float(results[-1].metrics[name]) for name in ("rollout_gap", "kl", "entropy")},
        }
        if choice := resolved.choice:
            metrics["predicted"] = [
                choice.step_seconds,
                choice.seconds["rollouts"],
                choice.peak_bytes / 2**30,
            ]
        if ranks == 1:
            metrics["floor_seconds"] = _floor_bytes(grpo, workload, prompts) / H100_RATES.bytes_per_second
        short = replace(params, max_new_tokens=min(64, params.max_new_tokens))
        if profile:
            metrics["profile"] = profile_call(partial(generator.generate, prompts, short, SEED), device)
        del nccl_reserve
    return metrics


def _floor_bytes(grpo: GrpoStep, workload: GrpoWorkload, prompts: Any) -> float:
    """Returns the bytes that a rollout must read: each decoding step's weights, and the distinct KV cache."""
    model, tokens = grpo.step.model, workload.new_tokens
    spec = spec_of(model)
    layers, dims = spec.layers_of(model), spec.dims(model.config)
    experts = [module for module in map(spec.experts_of, layers) if module is not None]
    expert_bytes = sum(p.nbytes for module in experts for p in module.parameters())
    weights = sum(p.nbytes for p in (*layers.parameters(), *spec.head_of(model).parameters())) - expert_bytes
    if expert_bytes:
        # Only the experts that some token chooses are read, so one more rollout records its routes.
        groups = grpo.generator.generate(prompts, replace(grpo.params, records_routes=True), SEED)
        routes = torch.cat(
            [each.completion.routes[1] for group in groups for each in group if each.completion.routes], 2
        )
        is_used = torch.zeros(*routes.shape[:2], dims.experts).scatter_(2, routes.long(), 1)
        weights += expert_bytes * float(is_used.mean())
    cached = workload.prompts * (workload.prompt.tokens + workload.generations * tokens / 2)
    return float(tokens * (weights + cached * len(layers) * 4 * dims.kv_heads * dims.head_dim))


@contextmanager
def _timing(inner: Callable[[], Any], seconds: list[float], device: torch.device) -> Iterator[None]:
    """Runs the body inside the context `inner()`, and appends its time to `seconds`."""
    synchronize(device)
    started = time.perf_counter()
    with inner():
        yield
    synchronize(device)
    seconds.append(time.perf_counter() - started)
