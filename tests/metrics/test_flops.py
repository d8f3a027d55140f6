"""The FLOP count against PyTorch's own count of the GEMMs that stock transformers runs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.accelerated import pack
from support.chats import chat, image
from support.families import MULTIMODAL, build
from tigon.metrics.flops import FlopCounter, peak_flops


def count_by_running(model, sample):
    """Runs the model with nothing fused, and the head on the labelled rows only."""
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    inputs = {"input_ids": sample.input_ids[None]}
    if sample.media:
        inputs |= sample.media
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    rows = (sample.labels[1:] != -100).nonzero()[:, 0]
    with FlopCounterMode(display=False) as counter:
        model(**inputs, logits_to_keep=rows, use_cache=False).logits.sum().backward()
    # The rotary tables are written as a GEMM too, but are no part of the model's arithmetic.
    counts = counter.get_flop_counts()
    rotary = sum(sum(flops.values()) for name, flops in counts.items() if name.endswith("rotary_emb"))
    # Every row costs the same after the last layer's attention, and those without a label need none of it.
    last = f"layers.{model.config.get_text_config().num_hidden_layers - 1}"
    after_attention = (f"{last}.self_attn.o_proj", f"{last}.mlp")
    of_all_rows = sum(sum(flops.values()) for name, flops in counts.items() if name.endswith(after_attention))
    return counter.get_total_flops() - rotary - of_all_rows * (1 - len(rows) / len(sample.input_ids))


@pytest.mark.parametrize(
    ("family", "trains"),
    [
        ("llama", lambda name: True),
        ("qwen3_vl", lambda name: True),
        ("qwen3_vl", lambda name: "visual" not in name),
        ("qwen3_vl", lambda name: "merger" in name),
        ("llama", lambda name: "proj" in name),
        ("qwen3_vl_moe", lambda name: "visual" not in name or "merger" in name),
    ],
    ids=["text", "everything", "frozen vision", "mergers only", "projections only", "experts"],
)
def test_count_is_what_stock_transformers_runs_less_the_masked_half(family, trains):
    model = build(family).float()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name))
    sample = chat(3, image(4, 6), 21) if family in MULTIMODAL else chat(24)
    text = model.config.get_text_config()
    pairs = len(sample.input_ids) ** 2 / 2
    masked_half = text.num_hidden_layers * 6 * 2 * pairs * text.num_attention_heads * text.head_dim

    counted = FlopCounter(model)(pack([sample], model.config))

    assert counted == pytest.approx(count_by_running(model, sample) - masked_half, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peak_follows_the_name_of_the_gpu(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda")) == peak


def test_a_cpu_has_no_peak():
    assert peak_flops(torch.device("cpu")) is None
