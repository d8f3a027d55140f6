"""Two ranks under the launchers of LLaMA-Factory and ms-swift, which both read these variables."""

import json
import shutil
import socket

from safetensors.torch import load_file, save_file

from support.hosts.environments import ROOT


def two_ranks(*, deepspeed):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    settings = {"NPROC_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return settings | ({"PYTHONPATH": str(ROOT / "tests/hosts/zero_on_cpu")} if deepspeed else {})


def write_model_for_zero_3(inputs, folder):
    """There transformers takes experts to be transposed, as they are in the released files."""
    shutil.copytree(inputs / "model", path := folder / "model")
    weights = load_file(inputs / "model/model.safetensors")
    weights |= {name: weight.mT.contiguous() for name, weight in weights.items() if ".experts." in name}
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    return str(path)


def write_zero_3(folder):
    """Every weight is sharded, however small."""
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {
        "stage": 3,
        "reduce_bucket_size": 20_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    (path := folder / "zero3.json").write_text(
        json.dumps(dict.fromkeys(automatic, "auto") | {"zero_optimization": zero})
    )
    return str(path)
