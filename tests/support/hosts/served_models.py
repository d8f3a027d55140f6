"""Exports for vLLM and SGLang to load, and a stock model filled with the weights that a server then has."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from support.adapted import EXPERT_TARGETS, MLP, TEXT, VISION, with_lora
from support.exports import exported, fp8_sizes, save_release
from support.families import HYBRID, MOE, MULTIMODAL, round_weights
from tigon.demo.model import save_untrained_model

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", *HYBRID)
REFUSED = {("qwen3_5_text", "sglang"), ("qwen3_5_moe_text", "sglang")}
IMAGE_TOKENS = 16  # The adapters' limit, which the scripts' image of 640 x 640 pixels exceeds.

_DELTA_RULE = ["in_proj_qkv", "in_proj_z", "out_proj"]
_GATES = ["in_proj_a", "in_proj_b", "shared_expert_gate"]
# The servers fuse these, in this order.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_CONTAINERS = re.compile(r"\b(model|language_model|self_attn|base_layer|routed_experts)\.")


class Case(NamedTuple):
    command: list | None  # as the export's model card gives it
    adapter: Path
    export: Path


def options_for(family, server, kind):
    """An adapter on "all" that the server takes, or on "some" parts of its fused matrices."""
    # The scale is 2, so that it multiplies bf16 exactly. A server that ignores rsLoRA would take 1.
    scale = {"r": 4, "lora_alpha": 4, "use_rslora": True}
    mlp = MLP if family not in MOE else [f"shared_expert.{name}" for name in MLP if family in HYBRID]
    if kind == "some":
        experts = EXPERT_TARGETS[1:] if family in MOE else None
        return scale | {"target_modules": ["v_proj", "in_proj_z", *mlp[1:2]], "target_parameters": experts}
    tower = [name for name in VISION if (family, name) != ("qwen3_vl_moe", "qkv")]
    modules = [*TEXT, *mlp, *_DELTA_RULE, "lm_head", "embed_tokens", *(tower + _GATES) * (server == "vllm")]
    return scale | {"target_modules": modules, "target_parameters": EXPERT_TARGETS if family in MOE else None}


def base_model(folder, family):
    """Saves the family's model in bf16 with a tokenizer and a processor, and returns it in fp32."""
    if not (side_files := folder.parent / "side_files").exists():
        save_untrained_model(side_files, ["Say a number"], seed=0)
        processor = json.loads((path := side_files / "preprocessor_config.json").read_text())
        path.write_text(json.dumps(processor | {"size": {"shortest_edge": 32**2, "longest_edge": 1024**2}}))
    unused = ["*.safetensors", "generation_config.json", *["*processor*"] * (family not in MULTIMODAL)]
    shutil.copytree(side_files, folder, ignore=shutil.ignore_patterns(*unused), dirs_exist_ok=True)
    vision = {"deepstack_visual_indexes": []} if family in HYBRID else None
    options = {"tied": family in ("qwen3", "qwen3_vl"), "vision": vision, **fp8_sizes(family)}
    model = save_release(folder, family, torch.bfloat16, **options).float()
    # The released configs have these keys, which transformers does without and the servers do not.
    released = (
        {"full_attention_interval": 2}
        if family in HYBRID
        else {"norm_topk_prob": True}
        if family in MOE
        else {}
    )
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(released)
    (folder / "config.json").write_text(json.dumps(config))
    model.name_or_path = str(folder)
    return model


def write_cases(folder, server, families):
    """Returns each family's exports by name: two adapters, and the first one merged and in FP8."""
    cases = {}
    for family in families:
        for kind, forms in {"all": (server, "merged", "fp8"), "some": (server,)}.items():
            adapted = with_lora(base_model(folder / family, family), **options_for(family, server, kind))
            round_weights(adapted, torch.bfloat16).save_pretrained(adapter := folder / f"{family}-{kind}")
            (adapter / "tigon_prompt.json").write_text(
                json.dumps({"settings": {"image_max_pixels": IMAGE_TOKENS * 32**2}})
            )
            for form in (form for form in forms if (family, form) not in REFUSED):
                export = exported(adapter, form)
                cases[export.name] = Case(command_in(export, server), adapter, export)
    return cases


def command_in(folder, server):
    """The arguments of the model card's command for a server, if it has one."""
    card = (folder / "README.md").read_text().replace("\\\n", "")
    found = re.search(rf"^{server} serve (.*)", card, re.MULTILINE)
    return shlex.split(found[1]) if found else None


@torch.no_grad()
def fill(model, served):
    """Overwrites every parameter of a stock model with a server's, and returns the model."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # Adapters untie it.
    served = {_CONTAINERS.sub("", name): tensor for name, tensor in served.items()}
    parameters = {_CONTAINERS.sub("", name): parameter for name, parameter in model.named_parameters()}
    for name, parameter in parameters.items():
        stem, leaf = f".{name}".rsplit(".", 1)
        parent, _, module = stem.rpartition(".")
        renamed = {"gate_up_proj": f"{stem}.w13_weight", "down_proj": f"{stem}.w2_weight"}.get(leaf)
        other = (renamed or f".{name}".replace(".attn.qkv.", ".attn.qkv_proj."))[1:]
        start, tensor = 0, served.get(name, served.get(other))
        for fused, parts in _FUSED.items():
            if tensor is None and module in parts:
                before = parts[: parts.index(module)]
                start = sum(len(parameters[f"{parent}.{part}.{leaf}"[1:]]) for part in before)
                tensor = served[f"{parent}.{fused}.{leaf}"[1:]]
        assert tensor is not None, f"the server has no {name}"
        parameter.copy_(tensor[start : start + len(parameter)].reshape(parameter.shape))
    return model
