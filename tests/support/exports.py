"""Small models stored as their families are released, and `tigon export` in this process."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from support.families import HYBRID, MOE, build, cast_weights
from tigon.cli.export import export


def save_release(folder, family, dtype=torch.float32, **options):
    """Returns the model, after saving it with its experts in its family's layout."""
    model = cast_weights(build(family, **options), dtype).eval()
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    model.config.save_pretrained(folder)
    stored = {}
    for name, tensor in model.named_parameters():
        experts, _, leaf = name.rpartition(".")
        if not experts.endswith(".experts") or family in HYBRID:
            stored[name] = tensor
        elif family == "qwen3_vl_moe":
            stored[name] = tensor.mT
        else:
            parts = ("down",) if leaf == "down_proj" else ("gate", "up")
            for index, matrix in enumerate(tensor):
                names = (f"{experts}.{index}.{part}_proj.weight" for part in parts)
                stored |= zip(names, matrix.chunk(len(parts)), strict=True)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def fp8_sizes(family):
    """The options of `save_release` for a model that FP8 blocks tile."""
    sizes = (
        {"moe_intermediate_size": 384, "num_experts": 4, "num_experts_per_tok": 2} if family in MOE else {}
    )
    shared = {"shared_expert_intermediate_size": 128} if family in MOE and family in HYBRID else {}
    return {"wide": True, **sizes, **shared}


def exported(source, form="merged", *overrides):
    """Exports a folder, and returns the folder that this writes by default."""
    export(Path(source), [f"export_format={form}", *map(str, overrides)])
    return Path(f"{source}-{form}")
