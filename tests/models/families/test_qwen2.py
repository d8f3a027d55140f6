"""Qwen2 and Qwen2.5 train as in transformers, from nothing but their declaration."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches
from support.chats import mixed_chats
from support.data.jobs import chat_row, write_rows
from support.families import draw_weights
from support.hosts.layouts import packed
from support.parallel.clusters import assert_same_run, log_of, train_on, write_config
from support.reference import run_stock
from tigon import liger
from tigon.cli.train import train
from tigon.demo.model import save_untrained_model

# The keys of Qwen2.5's config.json, at small sizes. It has no head_dim, and a window that is switched off.
CONFIG = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
    "sliding_window": 4,
    "max_window_layers": 1,
    "use_sliding_window": False,
    "use_mrope": False,
}
TIED = pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])


def qwen2(**settings):
    config = AutoConfig.for_model("qwen2", **CONFIG | settings)
    return draw_weights(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def write_job(folder, model):
    """Saves the model beside the demo's tokenizer, and some conversations."""
    save_untrained_model(folder / "model", ["Count up from"], seed=0)
    model.save_pretrained(folder / "model")
    write_rows(folder / "rows.json", [chat_row("Count up from", "12345"[: 1 + n]) for n in range(4)])
    return folder


@TIED
def test_the_loss_and_every_gradient_match_stock(tied, device):
    model, chats = qwen2(tie_word_embeddings=tied), mixed_chats("qwen2")
    reference, inputs = run_stock(model, chats), packed(chats, model)
    assert all(f"model.layers.0.self_attn.{name}_proj.bias" in reference.gradients for name in "qkv")
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), reference)


def test_nothing_is_left_unfused():
    assert not tigon.accelerate(qwen2()).skipped


def test_a_sliding_window_is_refused():
    with pytest.raises(tigon.TigonError, match="sliding_window = 4"):
        tigon.accelerate(qwen2(use_sliding_window=True))


def test_ligers_entry_point_exists(capsys):
    liger.apply_liger_kernel_to_qwen2(model=qwen2())
    assert "this qwen2 model" in "".join(capsys.readouterr())


def test_tigon_train_tunes_an_adapter_that_peft_loads(tmp_path):
    settings = {"finetuning_type": "lora", "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    train(
        write_config(write_job(tmp_path, qwen2(tie_word_embeddings=True)), tmp_path / "out", **settings), []
    )
    losses = [entry["loss"] for entry in log_of(tmp_path / "out") if "loss" in entry]
    assert losses[-1] < losses[0]
    tuned = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "out"
    )
    factors = [parameter for name, parameter in tuned.named_parameters() if ".lora_B." in name]
    assert len(factors) == 2 * 7 and all(factor.any() for factor in factors)


@pytest.mark.slow
def test_tensor_parallelism_splits_the_biases(tmp_path):
    job = write_job(tmp_path, qwen2(tie_word_embeddings=True))
    train_on(1, write_config(job, tmp_path / "one"))
    train_on(2, write_config(job, tmp_path / "two", tensor_parallel_size=2))
    assert_same_run(tmp_path / "two", tmp_path / "one")
