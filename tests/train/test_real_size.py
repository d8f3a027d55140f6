"""Eight layers of Qwen3-VL-30B-A3B, from the released layout to a folder that transformers loads."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from support.devices import TUNED
from support.hosts.mllm_demo import stock_loss
from tigon.bench.weights import random_model
from tigon.bench.workloads import WORKLOADS
from tigon.runtime.timing import release_memory


def write_30b_layers(folder, tokenizer, device):
    model = random_model(WORKLOADS["moe-full"].architecture, device)
    model.config.save_pretrained(folder)
    weights = {
        name: w.mT.contiguous() if ".experts." in name else w for name, w in model.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    for file in tokenizer.iterdir():
        shutil.copyfile(file, folder / file.name)


def shapes_in(folder):
    shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return shapes


@pytest.mark.parametrize("device", [TUNED], indirect=True)
def test_eight_layers_of_the_30b_train_on_image_chats(shared, tigon_train, tmp_path, device):
    if torch.cuda.get_device_properties(device).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    data, release, out = shared / "data/llamafactory/data", tmp_path / "release", tmp_path / "out"
    write_30b_layers(release, shared / "models/Qwen3-VL-tokenizer", device)
    assert shapes_in(release)["model.language_model.layers.7.mlp.experts.gate_up_proj"] == [128, 2048, 1536]
    before = stock_loss(release, data, torch.bfloat16, device)

    log = tigon_train(
        model_name_or_path=release,
        dataset="mllm_demo",
        dataset_dir=data,
        per_device_train_batch_size=6,
        num_train_epochs=20,
        learning_rate=1e-4,
        pure_bf16=True,
        use_cpu=False,
    )

    release_memory(device)
    after = stock_loss(out, data, torch.bfloat16, device)
    print(f"stock's loss: {before:.4f} before, {after:.4f} after")
    assert log[0]["loss"] == pytest.approx(before, rel=5e-3)
    assert log[-1]["loss"] < before / 4
    assert after < log[-1]["loss"] * 1.05
    assert shapes_in(out) == shapes_in(release)
