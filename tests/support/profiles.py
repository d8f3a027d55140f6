"""A run that is healthy on a CPU, and the inputs that give it one fault or another."""

import json
import shutil
import string

import numpy as np
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

from support.data.jobs import chat_row, write_rows
from support.hosts.layouts import padded
from support.parallel.clusters import resize_model
from tigon.demo.model import save_untrained_model

LAYERS, EXPERTS, TOP_K = 2, 8, 2
UNLABELLED = 34  # A sample has this many rows without a label, which the last layer's experts do not see.


def write_inputs(folder):
    torch.manual_seed(0)
    save_untrained_model(folder / "model", [], seed=0)
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "moe_intermediate_size": 128}
    config = json.loads((folder / "model/config.json").read_text())
    config["vision_config"]["out_hidden_size"] = sizes["hidden_size"]
    (folder / "model/config.json").write_text(json.dumps(config))
    resize_model(folder / "model", num_hidden_layers=LAYERS, num_experts=EXPERTS, **sizes)
    # Otherwise what attention adds to all tokens alike would decide their experts.
    _change_weights(folder / "model", "embed_tokens.weight", lambda weight: weight * 50)
    shutil.copytree(folder / "model", folder / "collapsed")
    _change_weights(folder / "collapsed", "mlp.gate.weight", torch.zeros_like)

    rng = np.random.default_rng(0)

    def text(length):
        return "".join(rng.choice(list(string.ascii_letters + string.digits), length))

    for name, side in (("small", 64), ("huge", 2400)):
        noise = rng.integers(256, size=(side, side, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{name}.jpg", quality=100, progressive=True)
        rows = [
            chat_row("<image>" + text(20), text(120 + 10 * (n % 8)), images=[f"{name}.jpg"])
            for n in range(48)
        ]
        write_rows(folder / f"{name}.jsonl", rows)
    write_rows(folder / "short.jsonl", [chat_row(text(2), text(2)) for _ in range(48)])
    return folder


def _change_weights(model, ending, change):
    stored = load_file(model / "model.safetensors")
    changed = {name: change(weight) for name, weight in stored.items() if name.endswith(ending)}
    assert changed
    save_file(stored | changed, model / "model.safetensors", {"format": "pt"})


def write_config(inputs, folder, **settings):
    usual = {
        "model_name_or_path": inputs / "model",
        "dataset": inputs / "small.jsonl",
        "media_dir": inputs,
        "image_max_pixels": 64 * 64,
        "finetuning_type": "full",
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "output_dir": folder / "out",
    }
    path = folder / "run.yaml"
    path.write_text(yaml.safe_dump({key: str(value) for key, value in (usual | settings).items()}))
    return path


def trainer_for(model, chats, folder, callbacks, **settings):
    usual = {"use_cpu": True, "max_steps": 5, "per_device_train_batch_size": 4, "logging_steps": 100}
    arguments = TrainingArguments(
        folder / "out",
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        **usual | settings,
    )
    return Trainer(model, arguments, data_collator=padded, train_dataset=chats, callbacks=list(callbacks))


def read_profile(folder):
    return json.loads((folder / "profile.json").read_text())


def causes(profile):
    return [finding["cause"] for finding in profile["findings"]]
