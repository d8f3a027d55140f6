"""An accelerated model's `train` and `num_parameters` do what the stock ones do."""

import copy

import pytest
from peft import LoraConfig, get_peft_model
from torch import nn

import tigon
from support.accelerated import accelerated
from support.families import build


@pytest.mark.parametrize("tied", [False, True])
def test_parameters_are_counted_as_stock_counts_them_after_a_change(tied):
    model = accelerated(build("qwen3_vl", tied=tied))
    counts = [model.num_parameters(exclude_embeddings=True)]
    assert counts[0] == type(model).num_parameters(model, exclude_embeddings=True) < model.num_parameters()
    counts.append(
        get_peft_model(model, LoraConfig(target_modules=["q_proj"])).num_parameters(exclude_embeddings=True)
    )
    assert counts[0] < counts[1] == type(model).num_parameters(model, exclude_embeddings=True)


def test_train_reaches_a_module_in_another_mode_and_one_with_its_own_method():
    class Counting(nn.Module):
        calls = 0

        def train(self, mode=True):
            self.calls += 1
            return super().train(mode)

    model = accelerated(build("llama"))
    assert model.train() is model
    model.model.layers[1].mlp.eval()
    assert all(module.training for module in model.train().modules())
    model.model.counting = Counting()
    assert model.train().model.counting.calls == 1
    assert not any(module.training for module in model.eval().modules())


def test_a_copy_switches_its_own_mode_and_restore_brings_the_stock_methods_back():
    model = accelerated(build("llama")).train()
    assert not copy.deepcopy(model).eval().training and model.training
    tigon.restore(model)
    assert not vars(model).keys() & {"train", "num_parameters"}
