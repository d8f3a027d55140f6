"""PEFT adapters for the small models."""

import peft
import torch

from support.families import MOE

TEXT = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
VISION = ["qkv", "attn.proj", "linear_fc1", "linear_fc2"]
EXPERT_TARGETS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def everywhere(family):
    """The options of a LoraConfig that reaches every part."""
    return {
        "target_modules": [*TEXT, *([] if family in MOE else MLP), *VISION, "lm_head"],
        "target_parameters": EXPERT_TARGETS if family in MOE else None,
    }


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options)
    return stir(peft.get_peft_model(model, config))


@torch.no_grad()
def stir(model):
    """B starts at zero, which would hide both the adapter and the gradient of A."""
    generator = torch.Generator().manual_seed(1)
    for name, parameter in sorted(model.named_parameters()):
        if ".lora_B." in name or ".modules_to_save." in name:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model
