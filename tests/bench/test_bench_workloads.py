"""The workloads are the published ones, and every system gets the same weights and samples."""

import statistics
from dataclasses import replace

import pytest
import torch

from tigon.bench.limit import Limit
from tigon.bench.samples import SampleSource
from tigon.bench.systems.base import step_settings
from tigon.bench.weights import empty_model, model_config, random_model
from tigon.bench.workloads import WORKLOADS, Case, count_tokens
from tigon.finetune.lora import add_adapters
from tigon.finetune.param_groups import group_parameters
from tigon.models.batch import pack_samples
from tigon.profile.stock_loop import prepare_stock_model

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "tokens", "limit"),
    [
        ("moe-full", 4 * 8192, 108_000),
        ("hybrid-moe", 4 * 8192, 153_200),
        ("moe-lora", 8192, 32_400),
        ("vl-dense", 4 * 5828, 21_950),
        ("llama-1b", 16 * 4000, 85_000),
    ],
)
def test_steps_have_the_stated_size_and_limit(name, tokens, limit):
    case = Case(WORKLOADS[name])
    model = empty_model(case.workload.architecture, torch.device("meta"))
    if case.workload.lora:
        add_adapters(model, case.workload.lora, step_settings(case))
    group_parameters(model, step_settings(case))
    step = case.step_shapes()[0]
    assert count_tokens(step) == tokens
    assert tokens / Limit(model, case.precision).seconds(step) == pytest.approx(limit, rel=5e-3)


@pytest.mark.parametrize("name", WORKLOADS)
def test_fresh_shapes_vary_around_the_fixed_ones(name):

    mean = count_tokens(Case(replace(WORKLOADS[name], always_fresh=False)).step_shapes()[0])
    case = Case(WORKLOADS[name], fresh_shapes=True, steps=200)
    steps = case.step_shapes()
    assert steps == case.step_shapes()
    # A step of one short sample has few shapes, so some recur by chance.
    assert len(set(steps)) == len(steps) or (name == "vl-small" and len(set(steps)) > 150)
    assert statistics.mean(map(count_tokens, steps)) == pytest.approx(mean, rel=0.02)
    images = {turn.image for step in steps for batch in step for sample in batch for turn in sample}
    assert images == {None} or len(images) > len(WORKLOADS[name].micro_batch)


@pytest.mark.parametrize(
    ("name", "tokens", "billions", "rank", "dropout"),
    [
        ("doc-lora", 2 * 3630, 8.8, 16, 0),
        ("doc-lora-dropout", 2 * 3630, 8.8, 64, 0.05),
        ("doc-lora-2b", 2 * 3630, 2.1, 16, 0),
        ("doc-lora-hybrid", 2 * 3630, 9.4, 16, 0),
        ("doc-lora-moe", 3630, 31.1, 16, 0),
        ("video-lora", 124 * 264 + 230, 8.8, 16, 0),
    ],
)
def test_everyday_workloads_adapt_only_the_text_layers(name, tokens, billions, rank, dropout):
    workload = WORKLOADS[name]
    assert count_tokens((workload.micro_batch,) * workload.micro_batches_per_step) == tokens
    assert (workload.lora.rank, workload.lora.dropout) == (rank, dropout)
    model = empty_model(workload.architecture, torch.device("meta"))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
    prepare_stock_model(model, step_settings(Case(workload)), checkpointing=False)
    trained = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    assert trained and all("language_model.layers" in key and "lora_" in key for key in trained)


def test_samples_have_their_shapes_and_repeat(small_workload):
    config = model_config(small_workload.architecture)
    shape = Case(small_workload, fresh_shapes=True).step_shapes()[0]
    first, second = (SampleSource(config).draw_step(shape) for _ in range(2))

    assert sum(pack_samples(samples, config).tokens for samples in first) == count_tokens(shape)
    for sample, again, turns in zip(first[0], second[0], shape[0], strict=True):
        assert torch.equal(sample.input_ids, again.input_ids)
        assert (sample.labels != -100).sum() == sum(turn.answer for turn in turns)
        assert sample.pixel_values is None or torch.equal(sample.pixel_values, again.pixel_values)


def test_weights_are_random_and_repeat(small_workload):
    first, second = (random_model(small_workload.architecture, CPU) for _ in range(2))

    for (name, weight), again in zip(first.named_parameters(), second.parameters(), strict=True):
        assert weight.dtype == torch.bfloat16, name
        assert torch.equal(weight, again), name
        assert weight.ndim == 1 or weight.float().std().item() == pytest.approx(0.02, rel=0.2), name
    assert {buffer.dtype for buffer in first.buffers()} == {torch.float32}
    tied = first.lm_head.weight is first.get_input_embeddings().weight
    assert tied == small_workload.architecture["tie_word_embeddings"]
