"""A step of GRPO and its rollouts, beside TRL's: `python -m tigon.bench.grpo WORKLOAD`."""

import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from tigon.bench.grpo_workloads import GRPO_WORKLOADS, GrpoWorkload, reward_of
from tigon.bench.limit import SUSTAINED_BYTES_PER_SECOND
from tigon.bench.mirror import mirrored
from tigon.bench.one_rank import GPUS_IN_A_NODE, save_during
from tigon.bench.report import profile_table
from tigon.bench.weights import model_config
from tigon.bench.workloads import SEED
from tigon.checkpoint.random_init import RandomInit
from tigon.config.schema import TrainConfig
from tigon.data.formats.turns import Question
from tigon.engine.step import TrainingStep
from tigon.engine.step_queue import quick_collections
from tigon.generate.generator import Generator
from tigon.generate.requests import Decoding
from tigon.metrics.flops import Counts
from tigon.plan.cluster import NCCL_BYTES
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import resolver_here, step_settings
from tigon.plan.shapes import Load, text_of
from tigon.rewards.runner import RewardResult, RewardRunner
from tigon.rl.grpo import Grpo
from tigon.runtime.host_group import SINGLE_PROCESS
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import (
    device_name,
    peak_memory_gib,
    release_memory,
    require_gpu,
    reset_peak_memory,
    synchronize,
)


class _Counting(RewardRunner):
    def submit(self, question: Question, completion: str) -> Future[RewardResult]:
        verdict: Future[RewardResult] = Future()
        verdict.set_result(RewardResult(reward_of(json.loads(completion)), {}))
        return verdict


def config_of(workload: GrpoWorkload) -> TrainConfig:
    """On one GPU all is bf16, as in TRL. A rank of several has the default fp32 optimizer state."""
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


def measure(
    workload: GrpoWorkload, device: torch.device, steps: int = 1, profile: bool = False
) -> dict[str, Any]:
    """Of the last step. No token stops a completion. A rank of several saves a checkpoint meanwhile."""
    release_memory(device)
    reset_peak_memory(device)
    config, architecture = config_of(workload), model_config(workload.architecture)
    asked, prompt = workload.asked(architecture), workload.prompt
    frames = [prompt.image_tokens * architecture.vision_config.spatial_merge_size**2]
    outline = MetaModel(architecture, step_settings(config, config.method, device.type == "cuda"))
    with ExitStack() as stack:
        ranks = workload.ranks
        host_group = (
            stack.enter_context(mirrored(ranks, min(ranks, GPUS_IN_A_NODE), device))
            if ranks > 1
            else SINGLE_PROCESS
        )
        resolved = resolver_here(config, outline, host_group, device).resolve(
            Lengths([Load.of(0, [prompt.tokens], frames)])
        )
        size, longest = resolved.micro_batch_size, prompt.tokens + workload.new_tokens
        largest = Counts(size * workload.new_tokens, [longest] * size, frames * size)
        torch.manual_seed(SEED)
        set_aside = torch.empty(
            NCCL_BYTES * (ranks > 1 and device.type == "cuda"), dtype=torch.uint8, device=device
        )
        source = RandomInit(architecture, Path(), torch.bfloat16, device, SEED)
        model = (source, architecture) if ranks > 1 else workload.model(device)
        step = TrainingStep(
            model, resolved.settings, device, largest, layout=resolved.layout, host_group=host_group
        )
        rollouts: list[float] = []
        timed = partial(_timing, step.decoding, rollouts, device)
        answerer = Generator(step.decoder(), json.dumps, _Counting(()), timed)
        how = Decoding(workload.new_tokens, generations=workload.generations)
        grpo = Grpo(step, answerer, how, host_group, None, size * longest, print)

        stack.enter_context(quick_collections())
        replace(grpo, how=replace(how, max_new_tokens=workload.warm_up().new_tokens)).run(asked)
        results, wholes = [], list[float]()

        def run() -> None:
            with _timing(ExitStack, wholes, device):
                results.append(grpo.run(asked))

        for _ in range(steps):
            save_during(run, step, source, host_group, device) if ranks > 1 else run()
        figures = {
            "gpu": device_name(device),
            "step_seconds": wholes[-1],
            "rollout_seconds": rollouts[-1],
            "peak_memory_gib": peak_memory_gib(device),
            "layout": str(resolved.layout),
            "micro_batch_size": size,
            "setting": str(step.plan(largest))
            + "; the optimizer's state is on the host" * step.offloads_optimizer,
            **answerer.decoder.usage._asdict(),
            **{name: float(results[-1].metrics[name]) for name in ("rollout_gap", "kl", "entropy")},
        }
        if choice := resolved.choice:
            figures["predicted"] = [
                choice.step_seconds,
                choice.seconds["rollouts"],
                choice.peak_bytes / 2**30,
            ]
        if ranks == 1:
            figures["floor_seconds"] = _floor_bytes(grpo, workload, asked) / SUSTAINED_BYTES_PER_SECOND
        short = replace(how, max_new_tokens=min(64, how.max_new_tokens))
        if profile and (kernels := profile_call(partial(answerer.answer, asked, short, SEED), device)):
            Console(width=160, stderr=True).print(profile_table("a rollout of 64 tokens", kernels))
        del set_aside
    return figures


def _floor_bytes(grpo: Grpo, workload: GrpoWorkload, asked: Any) -> float:
    """What the steps of a rollout must read: the weights that each uses, and every distinct key and value."""
    model, tokens = grpo.step.model, workload.new_tokens
    layers, text = text_of(model).layers, model.config.get_text_config()
    banks = sum(p.nbytes for name, p in layers.named_parameters() if ".experts." in name)
    weights = sum(p.nbytes for p in (*layers.parameters(), *model.lm_head.parameters())) - banks
    if banks:  # Only the experts that some row chooses count, so the routes of one more rollout are recorded.
        groups = grpo.answerer.answer(asked, replace(grpo.how, records_routes=True), SEED)
        routes = torch.cat(
            [a.completion.routes[1] for group in groups for a in group if a.completion.routes], 2
        )
        is_used = torch.zeros(*routes.shape[:2], text.num_experts).scatter_(2, routes.long(), 1)
        weights += banks * float(is_used.mean())
    cached = workload.prompts * (workload.prompt.tokens + workload.generations * tokens / 2)
    return float(tokens * (weights + cached * len(layers) * 4 * text.num_key_value_heads * text.head_dim))


@contextmanager
def _timing(inner: Callable[[], Any], seconds: list[float], device: torch.device) -> Iterator[None]:
    synchronize(device)
    started = time.perf_counter()
    with inner():
        yield
    synchronize(device)
    seconds.append(time.perf_counter() - started)


def _main(
    names: Annotated[list[str], typer.Argument(help=", ".join(GRPO_WORKLOADS))],
    trl: Annotated[bool, typer.Option(help="Time TRL in place of Tigon.")] = False,
    steps: Annotated[int, typer.Option(min=1, help="Of which the last is reported.")] = 1,
    profile: Annotated[bool, typer.Option(help="Show the longest kernels of a short rollout.")] = False,
) -> None:
    from tigon.bench.grpo_peer import measure_trl

    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # As `tigon` does.
    for name in names:
        if name not in GRPO_WORKLOADS or (trl and GRPO_WORKLOADS[name].ranks > 1):
            raise typer.BadParameter(f"There is no workload {name}{' for TRL' * trl}.")
    for name in names:
        how = measure_trl if trl else partial(measure, profile=profile)
        figures = how(GRPO_WORKLOADS[name], require_gpu(), steps)
        print(json.dumps({"workload": name, "system": "trl" if trl else "tigon"} | figures), flush=True)


if __name__ == "__main__":
    typer.run(_main)
