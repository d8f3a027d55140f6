"""Adapters that PEFT has saved go on training on several processes, or are refused before weights load."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.families import build
from support.parallel.clusters import write_config
from support.parallel.divided import CPU, Case, alone, as_a_rank, assert_same_training, mixed_steps
from support.plans import resolved_on_the_cpu
from support.runs import tensors_in
from tigon import TigonError
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import fill, load_model
from tigon.checkpoint.reader import Checkpoint
from tigon.cli.train import train
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import Lora
from tigon.finetune.lora import load_adapters
from tigon.parallel.shards import whole_shards

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
FAMILY = "qwen3_vl"
DORA, TOKENS = {"use_dora": True}, {"trainable_token_indices": [5, 6]}
EMBEDDING, HEAD = ({"target_modules": ["q_proj", name]} for name in ("embed_tokens", "lm_head"))


@torch.no_grad()
def save_adapter(model, folder, with_embeddings=False, **options):
    """Any embedding, head or bias that it holds differs from the model's."""
    config = LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | options)
    adapted = get_peft_model(model, config)
    for parameter in adapted.parameters():
        parameter.mul_(1.25)
    adapted.save_pretrained(folder, save_embedding_layers=with_embeddings)
    return folder


def chosen_layout(method, **keys):
    config = TrainConfig(model_name_or_path="a", dataset="b", output_dir="c", **keys)
    return resolved_on_the_cpu(config, build(FAMILY).config, 2, method).layout


@pytest.mark.parametrize("options", [DORA, EMBEDDING, TOKENS, {"modules_to_save": ["merger"]}], ids=str)
def test_an_adapter_that_needs_whole_weights_gets_replicas(tmp_path, options):
    method = Lora(start=save_adapter(build(FAMILY), tmp_path, **options))
    assert chosen_layout(method).replicas == 2
    for key in ("data_shard_size", "tensor_parallel_size", "pipeline_parallel_size"):
        with pytest.raises(TigonError, match=f"needs the whole model, .* It would work with {key}: 1"):
            chosen_layout(method, **{key: 2})


@pytest.mark.parametrize("options", [TOKENS, {"bias": "all"}, {}], ids=str)
def test_a_run_says_what_of_its_adapter_stays_fixed(tmp_path, options):
    adapters = load_adapters(build(FAMILY), save_adapter(build(FAMILY), tmp_path, **options), trainable=True)
    assert any("do not train" in note for note in adapters.notes) == bool(options)


def test_the_adapter_that_trains_decides_and_not_the_keys_beside_it(tmp_path):
    method = Lora(start=save_adapter(build(FAMILY), tmp_path, **HEAD))
    assert chosen_layout(method, use_dora=True).shard == 2
    with pytest.raises(TigonError, match=r"lm_head is adapted.* tensor_parallel_size: 1"):
        chosen_layout(method, tensor_parallel_size=2)
    assert chosen_layout(None, use_dora=True).replicas == 2
    assert chosen_layout(None, additional_target="merger").replicas == 2


@pytest.mark.parametrize(
    ("layout", "tied", "options"),
    [
        ({"shard": 2}, False, HEAD | {"with_embeddings": True, "bias": "all"}),
        ({"pipeline": 2}, True, {"with_embeddings": True}),
        ({}, True, TOKENS),
        ({}, False, TOKENS | {"with_embeddings": True}),
    ],
    ids=["head and biases", "tied embedding", "tied tokens", "tokens and embedding"],
)
def test_an_adapter_with_base_weights_trains_as_on_one_process(pool, tmp_path, layout, tied, options):
    method = Lora(start=save_adapter(build(FAMILY, tied=tied), tmp_path / "adapter", **options))
    case = Case(layout, FAMILY, {"method": method}, {"tied": tied}, mixed_steps(FAMILY)[1:2], evaluates=False)
    folder = case.save(tmp_path / "model")
    assert_same_training(pool(2).run(as_a_rank, case, folder), alone(case, folder))


def test_base_weights_that_came_with_an_adapter_are_saved_with_it(inputs, tmp_path):
    model = load_model(Checkpoint(inputs / "model"), read_model_config(inputs / "model"), CPU)
    start = save_adapter(model, tmp_path / "adapter", with_embeddings=True)
    settings = {"finetuning_type": "lora", "adapter_name_or_path": start, "max_steps": 1}
    train(write_config(inputs, tmp_path / "out", **settings))
    before, after = tensors_in(start), tensors_in(tmp_path / "out")
    frozen = [name for name in before if ".lora_" not in name]
    assert frozen and before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in frozen)


def test_a_weight_that_the_checkpoint_has_under_another_name_is_not_left_unfilled(tmp_path):
    (model := build("qwen3")).save_pretrained(tmp_path)
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(TigonError, match=r"no weight .* lm_head\.0\.weight"):
        fill(Checkpoint(tmp_path), whole_shards(model))
