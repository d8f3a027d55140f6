"""A small Qwen3.5-MoE that reads the same data as the model of `hosted.write_inputs`."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.families import draw_weights, make_config


def write_hybrid_model(inputs, folder):
    shutil.copytree(inputs / "model", folder, dirs_exist_ok=True)
    source = AutoConfig.from_pretrained(folder)
    config = make_config(
        "qwen3_5_moe",
        vision={"depth": 2},
        vocab_size=source.text_config.vocab_size,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
    )
    for name in ("vision_start", "vision_end", "image", "video"):
        setattr(config, f"{name}_token_id", getattr(source, f"{name}_token_id"))
    draw_weights(AutoModelForImageTextToText.from_config(config, dtype=torch.float32)).save_pretrained(folder)
    return folder
