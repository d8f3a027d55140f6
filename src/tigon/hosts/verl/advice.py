"""Suggests equivalent FSDP2 settings for a verl engine that builds no transformers model."""

from typing import Any

from tigon.errors import TigonError
from tigon.hosts.verl.ulysses import can_split
from tigon.models.families import checked_spec

# These are the names that verl's engines use for each parallel size.
_SIZE_KEYS = {
    "tensor": ("tensor_model_parallel_size", "tensor_parallel_size", "tp_size"),
    "context": ("context_parallel_size", "ulysses_parallel_size", "cp_size"),
    "pipeline": ("pipeline_model_parallel_size", "pipeline_parallel_size", "pp_size"),
    "expert": ("expert_model_parallel_size", "expert_parallel_size", "ep_size"),
}


def fsdp2_advice(backend: str, engine_config: Any, config: Any) -> str:
    """Returns the message for this backend, from verl's engine config and transformers' model config."""
    opening = (
        f"Tigon does not apply under verl's {backend} engine, which builds and divides the model itself."
    )
    try:
        checked_spec(config)
    except TigonError as error:
        return f"{opening} Nor would it under another: {error}"
    given = engine_config.turbo_config.get("distributed", {}) if backend == "fsdp_turbo" else engine_config
    sizes = {kind: max(given.get(name) or 1 for name in names) for kind, names in _SIZE_KEYS.items()}
    ranks_per_sequence = sizes["tensor"] * sizes["context"]
    ulysses = max(
        n for n in range(1, ranks_per_sequence + 1) if ranks_per_sequence % n == 0 and can_split(config, n)
    )
    settings = {
        "model.use_liger": "true",
        "model.use_remove_padding": "true",
        "model.use_fused_kernels": "true",
        "actor.strategy": "fsdp2",
        "ref.strategy": "fsdp2",
        "actor.fsdp_config.fsdp_size": -1,
        "actor.ulysses_sequence_parallel_size": ulysses,
        "actor.fsdp_config.param_offload": str(engine_config.param_offload).lower(),
        "actor.fsdp_config.optimizer_offload": str(engine_config.optimizer_offload).lower(),
    }
    if engine_config.use_dynamic_bsz and engine_config.max_token_len_per_gpu:
        # verl multiplies this by the ranks that split a sequence, and a micro-batch is to stay as large.
        tokens = engine_config.max_token_len_per_gpu * sizes["context"]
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
