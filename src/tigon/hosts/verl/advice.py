"""For an engine that builds no transformers model, the FSDP2 settings that divide the job in the same way."""

from typing import Any

from tigon.errors import TigonError
from tigon.hosts.verl.ulysses import can_split
from tigon.models.spec import family_of

# What verl's engines call each size.
_NAMES = {
    "tensor": ("tensor_model_parallel_size", "tensor_parallel_size", "tp_size"),
    "context": ("context_parallel_size", "ulysses_parallel_size", "cp_size"),
    "pipeline": ("pipeline_model_parallel_size", "pipeline_parallel_size", "pp_size"),
    "expert": ("expert_model_parallel_size", "expert_parallel_size", "ep_size"),
}


def advice(backend: str, layout: Any, config: Any) -> str:
    """Takes verl's config of the engine, and transformers' of the model."""
    opening = (
        f"Tigon does not apply under verl's {backend} engine, which builds and divides the model itself."
    )
    try:
        family_of(config)
    except TigonError as error:
        return f"{opening} Nor would it under another: {error}"
    given = layout.turbo_config.get("distributed", {}) if backend == "fsdp_turbo" else layout
    sizes = {kind: max(given.get(name) or 1 for name in names) for kind, names in _NAMES.items()}
    sharing = sizes["tensor"] * sizes["context"]
    ulysses = max(n for n in range(1, sharing + 1) if sharing % n == 0 and can_split(config, n))
    settings = {
        "model.use_liger": "true",
        "model.use_remove_padding": "true",
        "model.use_fused_kernels": "true",
        "actor.strategy": "fsdp2",
        "ref.strategy": "fsdp2",
        "actor.fsdp_config.fsdp_size": -1,
        "actor.ulysses_sequence_parallel_size": ulysses,
        "actor.fsdp_config.param_offload": str(layout.param_offload).lower(),
        "actor.fsdp_config.optimizer_offload": str(layout.optimizer_offload).lower(),
    }
    if layout.use_dynamic_bsz and layout.max_token_len_per_gpu:
        # verl multiplies this by the ranks that split a sequence, and a micro-batch is to stay as large.
        tokens = layout.max_token_len_per_gpu * sizes["context"]
        settings["actor.ppo_max_token_len_per_gpu"] = -(-tokens // ulysses)
    return "\n".join(
        [
            opening,
            f"To use Tigon, drop the {backend} keys and any --config-name, and give verl.trainer.main_ppo",
            "  model_engine=dp \\",
            " \\\n".join(f"  actor_rollout_ref.{key}={value}" for key, value in settings.items()),
            f"Ulysses ({ulysses}) takes the place of tensor ({sizes['tensor']}) and context "
            f"({sizes['context']}) parallelism, and shards over all GPUs that of pipeline "
            f"({sizes['pipeline']}) and expert ({sizes['expert']}) parallelism.",
        ]
    )
