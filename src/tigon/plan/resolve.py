"""The one place where a config's `auto` becomes a layout, a micro-batch size and an offload setting."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yaml

from tigon.config.schema import TrainConfig
from tigon.config.secrets import without_secrets
from tigon.config.step_settings import LastLayers, Lora, StepSettings
from tigon.errors import SharedError, TigonError
from tigon.objectives.registry import objective_of
from tigon.parallel.layout import Layout
from tigon.plan.candidates import batch_for, layouts_for, requested_layout
from tigon.plan.choice import Choice, layout_settings
from tigon.plan.cluster import Cluster, local_cluster
from tigon.plan.decoding import PREFILL_TOKENS, max_rows
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.search import BatchSizes, Rollouts, search
from tigon.runtime.host_group import HostGroup

_CPU_TOKENS = 8192  # The most in a micro-batch of completions, where nothing is planned.


@dataclass(frozen=True)
class Resolved:
    """A config together with the values that its `auto` keys have taken."""

    config: TrainConfig  # As the user gave it.
    settings: StepSettings
    layout: Layout
    batch: BatchSizes
    micro_batch_size: int
    choice: Choice | None  # None where nothing is planned.

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a step, on all ranks together."""
        generations = self.config.num_generations if objective_of(self.config).rolls_out else 1
        return -(-self.batch.global_batch * generations // self.micro_batch_size)

    @property
    def accumulation_steps(self) -> int:
        """The number of micro-batches that each rank runs in a step."""
        return -(-self.micro_batches // self.layout.data)

    def as_yaml(self, without: Collection[str] = ()) -> str:
        """Returns a config that runs the same steps in the same way."""
        given = self.config.model_dump(
            mode="json", exclude_unset=True, exclude={"gradient_accumulation_steps", *without}
        )
        settings = without_secrets(given) | layout_settings(self.layout) | self._batch_settings()
        lines = [f"Resolved for {self.layout.ranks} process{'es' * (self.layout.ranks > 1)}."]
        if self.choice:
            lines.append(f"In the largest micro-batch, as predicted, {self.choice.memory_summary}.")
        body = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        return "".join(f"# {line}\n" for line in lines) + body

    def _batch_settings(self) -> dict[str, int]:
        size, batch, ranks = self.micro_batch_size, self.batch, self.layout.data
        if objective_of(self.config).rolls_out:
            # A micro-batch size in the config would count completions, however short they are.
            return {"global_batch_size": batch.global_batch}
        if self.micro_batches % ranks:  # `global_batch_size` takes only whole rounds of micro-batches.
            step = {"per_device_train_batch_size": batch.requested}
            step["gradient_accumulation_steps"] = batch.global_batch // (batch.requested * ranks)
        else:
            step = {"per_device_train_batch_size": size, "global_batch_size": batch.global_batch}
        return step | {"micro_batch_size": size}


class Resolver:
    """Resolves a config for a cluster. It refuses an unworkable layout at once, before the data is known."""

    def __init__(
        self, config: TrainConfig, meta_model: MetaModel, ranks: int, node: int, cluster: Cluster | None
    ) -> None:
        self._config, self._meta_model, self._cluster = config, meta_model, cluster
        self._requested = requested_layout(config, ranks, node)
        if self._requested.pipeline > 1 and cluster and config.ddp_backend == "gloo":
            raise TigonError(
                "ddp_backend: gloo cannot pass GPU tensors between stages. Remove it, or the pipeline."
            )
        self.layouts = layouts_for(
            config, self._requested, meta_model.subject(ranks), is_planned=bool(cluster)
        )

    def resolve(self, lengths: Lengths, resumed: Path | None = None) -> Resolved:
        """Returns the best setting. `resumed` is the checkpoint whose global batch must be kept."""
        return self.options(lengths, 1, resumed)[0]

    def options(self, lengths: Lengths, count: int, resumed: Path | None = None) -> list[Resolved]:
        """Returns up to `count` settings, the best first. Without a cluster there is only one."""
        config, settings = self._config, self._meta_model.settings
        prompts, rolls_out = lengths, objective_of(config).rolls_out
        lengths = lengths.completed(config.max_new_tokens, config.num_generations) if rolls_out else lengths
        lengths = lengths if config.share_prefixes else lengths.unshared()
        batch = batch_for(config, self._requested, lengths.typical(1).tokens, resumed)
        if self._cluster is None:
            leanest = max(self.layouts, key=lambda layout: (layout.expert, layout.shard))
            size = batch.requested if batch.requested in batch.sizes and not rolls_out else batch.sizes[0]
            if rolls_out:
                size = max(
                    each
                    for each in batch.sizes
                    if each <= max(size, _CPU_TOKENS // lengths.largest(1).tokens)
                )
            return [Resolved(config, settings, leanest, batch, size, None)]
        training = self._meta_model.training(
            kernel_path=self._cluster.gpu.kernel_path,
            emulates_fp8=not self._cluster.gpu.has_format(config.gemm_format),
            is_balanced=config.force_router_balance,
        )
        searched = batch
        if rolls_out:
            training = training._replace(rollouts=_rollouts(config, prompts))
            ranks = self._requested.ranks
            searched = BatchSizes(
                -(-batch.global_batch * config.num_generations // ranks) * ranks, 0, batch.sizes
            )
        return [
            Resolved(
                config,
                replace(settings, prefers_host_optimizer=choice.offloads_optimizer),
                choice.layout,
                batch,
                choice.micro_batch_size,
                choice,
            )
            for choice in search(training, self._cluster, self.layouts, searched, lengths, count)
        ]


def _rollouts(config: TrainConfig, prompts: Lengths) -> Rollouts:
    return Rollouts(
        generations=config.num_generations,
        max_new_tokens=config.max_new_tokens,
        prompt_tokens=prompts.typical(1).tokens,
        max_prompt_tokens=prompts.largest(1).tokens,
        max_rows=max_rows(config.rollout_batch_size),
        prefill_tokens=PREFILL_TOKENS,
        mini_batches=config.num_mini_batches,
        iterations=config.num_iterations,
    )


def local_resolver(
    config: TrainConfig, meta_model: MetaModel, host_group: HostGroup, device: torch.device
) -> Resolver:
    """Returns the resolver of a running job. To agree, all ranks plan for the one with least memory."""
    nodes, clusters = zip(
        *host_group.gather((host_group.node, local_cluster(device, host_group.size, host_group.node))),
        strict=True,
    )
    if len(set(nodes)) > 1:
        raise SharedError(
            f"The nodes run from {min(nodes)} to {max(nodes)} processes. Start as many on each."
        )
    cluster = None
    if all(clusters):
        fullest = min(clusters, key=lambda each: each.memory_budget)
        cluster = replace(fullest, host_bytes=min(each.host_bytes for each in clusters))
    try:
        return Resolver(config, meta_model, host_group.size, host_group.node, cluster)
    except TigonError as error:
        raise SharedError(*error.args) from None


def step_settings(config: TrainConfig, method: Lora | LastLayers | None, on_gpu: bool) -> StepSettings:
    """Returns the part of a config that the training step reads."""
    # The CPU's memory is not planned, so there the user's hint stands.
    follows_hint = not on_gpu and config.recompute == "auto" and config.gradient_checkpointing
    return StepSettings(
        method=method,
        objective=objective_of(config),
        precision=config.step_precision,
        fp8=config.gemm_format is not None,
        fp8_recipe=config.gemm_format or "fp8",
        learning_rate=config.learning_rate,
        vision_lr=config.vision_lr,
        merger_lr=config.merger_lr,
        weight_decay=config.weight_decay,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        max_grad_norm=config.max_grad_norm,
        label_smoothing=config.label_smoothing_factor,
        moe_aux_loss_coef=config.moe_aux_loss_coef or 0.0,
        freeze_vision_tower=config.freeze_vision_tower,
        freeze_multi_modal_projector=config.freeze_multi_modal_projector,
        deepstack_is_projector=config.deepstack_is_projector,
        freeze_language_model=config.freeze_language_model,
        recompute="layer" if follows_hint else config.recompute,
        offload=config.offload if on_gpu else "none",
        cuda_graphs=config.cuda_graphs,
        share_prefixes=config.share_prefixes,
        deterministic=config.full_determinism,
        seed=config.seed,
    )
