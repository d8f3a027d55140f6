"""Recipes cut down to what a CPU can train."""

from pathlib import Path

from support.families import make_config
from tigon.config.load import read_config
from tigon.train.trainer import Trainer

LAYERS = 5  # Neither two stages nor four divide them.


def tiny_model(folder, family="qwen3_vl_moe", **sizes):
    """A config alone: no tokenizer, no processor and no weights."""
    if not (folder / family).exists():
        vision = {"depth": 3, "patch_size": 4}
        make_config(family, num_hidden_layers=LAYERS, vision=vision, **sizes).save_pretrained(folder / family)
    return folder / family


def small_run(model, out, **settings):
    """Overrides that leave a recipe's layout alone."""
    usual = {
        "model_name_or_path": model,
        "output_dir": out,
        "cutoff_len": 32,
        "global_batch_size": 8,
        "max_samples": 64,
        "max_steps": 2,
        "warmup_ratio": 0,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-5,
        "use_cpu": True,
    }
    return [f"{key}={value}" for key, value in (usual | settings).items()]


def small_run_alone(model, out, **settings):
    sizes = {f"{name}_parallel_size": 1 for name in ("tensor", "pipeline", "expert")}
    return small_run(model, out, **sizes | {"micro_batch_size": 2} | settings)


def train_as_a_rank(name, overrides):
    Trainer(read_config(Path(name), overrides)).train()
