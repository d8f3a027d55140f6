"""What the planner predicts and chooses, against real steps and what must hold."""

import math

import pytest
import torch

from support.accelerated import pack
from support.chats import chat
from support.families import build
from support.plans import LLAMA_1B, MOE_30B, VL_8B, ask, best, config_for
from tigon.checkpoint.hub import model_config_named
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.metrics.flops import Counts
from tigon.ops.library import kernels
from tigon.parallel.layout import KEYS
from tigon.plan.activations import ActivationPlanner
from tigon.plan.cluster import GIB, hypothetical_cluster
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolver, step_settings
from tigon.plan.shapes import BatchShape
from tigon.runtime.gpus import find_gpu

CPU = torch.device("cpu")
ONE_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
UNDIVIDED = dict.fromkeys(KEYS.values(), 1)


@pytest.mark.parametrize(
    "keys",
    [
        {"bf16": False},
        {},
        {"pure_bf16": True},
        {"finetuning_type": "lora", "lora_target": "all,experts"},
        {"finetuning_type": "freeze"},
        {"stage": "dpo"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("family", "tied"), [("qwen3_vl_moe", False), ("qwen3_5_moe_text", True)])
def test_it_counts_the_state_that_a_real_step_holds(family, tied, keys):
    config, model = config_for("tiny", **keys), build(family, tied=tied)
    settings = step_settings(config, config.method, on_gpu=False)
    resolver = Resolver(
        config, MetaModel(model.config, settings), 1, 1, hypothetical_cluster(find_gpu("h100"), 1)
    )
    predicted = resolver.resolve(Lengths([BatchShape.of(7, [8], [])])).choice.bytes

    step = TrainingStep(model.to(torch.bfloat16), settings, CPU)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    state = [t for each in step.optimizer.state().values() for kind in each.values.values() for t in kind]
    assert predicted["weights"] == weights * (2 if config.stage == "dpo" else 1)
    assert predicted["gradients"] == sum(gradient.tensor.nbytes for gradient in step.optimizer.gradients)
    assert predicted["optimizer"] == sum((t if torch.is_tensor(t) else t.remainder).nbytes for t in state)


def test_it_expects_the_activations_that_the_run_plans():
    model, config = build("qwen3_vl_moe"), config_for("tiny", micro_batch_size=2, recompute="products")
    settings = step_settings(config, None, on_gpu=True)
    batch = pack([chat(300)] * 2, model.config)
    resolver = Resolver(
        config, MetaModel(model.config, settings), 1, 1, hypothetical_cluster(find_gpu("a100"), 1)
    )
    choice = resolver.resolve(
        Lengths([BatchShape.of(batch.labelled // 2, batch.sample_lengths[:1], [])])
    ).choice
    assert choice.bytes["activations"] == TrainingStep(model, settings, CPU).plan(batch).needed_bytes


@pytest.mark.parametrize("labelled", [100, 2100, 2300, 4097, 4300, 12288, 12289, 40000])
def test_it_expects_the_chunks_that_the_loss_takes(labelled):
    def needed(vocabulary):
        planner = ActivationPlanner(
            build("llama", vocab_size=vocabulary), StepSettings(recompute="layer"), CPU
        )
        return planner.plan(Counts(labelled, [labelled]), 2**60).needed_bytes

    chunk = kernels.loss_chunk_rows(labelled, 64, 2, True)
    each = 2 * min(chunk, labelled) + 64 * 4 * (labelled > chunk)
    assert needed(20_001) - needed(20_000) == each


def test_a_micro_batch_that_is_too_large_is_split_and_one_that_is_too_small_is_merged():
    large = ask(LLAMA_1B, per_device_train_batch_size=94).options[0]
    assert (
        large.batch.global_batch == 94
        and large.micro_batch_size < 47
        and "no GEMM" in large.choice.memory_summary
    )
    small = ask(LLAMA_1B, tokens=128, per_device_train_batch_size=1, gradient_accumulation_steps=64).options[
        0
    ]
    assert small.batch.global_batch == 64 and small.micro_batch_size >= 16


@pytest.mark.parametrize(
    "keys",
    [
        {"moe_aux_loss_coef": 0.01},
        {"stage": "dpo", "pref_loss": "kto_pair"},
        {"full_determinism": True},
        {"micro_batch_size": 1},
    ],
    ids=str,
)
def test_a_micro_batch_stays_where_the_result_depends_on_it(keys):
    assert best(LLAMA_1B, tokens=128, **ONE_AT_A_TIME, **keys).micro_batch_size == 1


def test_the_optimizer_moves_to_the_host_if_it_must_or_if_that_is_much_faster():
    assert not best(LLAMA_1B, **ONE_AT_A_TIME).offloads_optimizer
    assert best("Qwen/Qwen3-VL-4B", gpu="l40s", **ONE_AT_A_TIME).offloads_optimizer
    tight = {"cutoff_len": 16384, "per_device_train_batch_size": 1, "pure_bf16": True}
    few, many = (best("Qwen/Qwen3-8B", gradient_accumulation_steps=n, **tight) for n in (1, 64))
    assert many.offloads_optimizer and not few.offloads_optimizer
    assert many.step_seconds < 64 * few.step_seconds


def test_a_small_model_is_replicated_and_a_larger_one_sharded():
    assert best(LLAMA_1B, 8).layout.replicas == 8
    assert best(VL_8B, 8, **ONE_AT_A_TIME).layout.shard == 8


@pytest.mark.parametrize("gpus", [8, 24, 64])
def test_every_option_keeps_the_global_batch_and_what_was_given(gpus):
    options = ask(MOE_30B, gpus, top=8, tensor_parallel_size=2, **ONE_AT_A_TIME).options
    assert len({str(option.layout) for option in options}) == 8
    for option in options:
        assert option.layout.tensor == 2 and option.choice.fits
        assert option.micro_batch_size * option.accumulation_steps * option.layout.data == 4 * gpus // 2
        assert option.choice.peak_bytes <= 77.1 * GIB


def test_one_sample_that_no_gpu_could_hold_is_divided():
    choice = best(VL_8B, 8, cutoff_len=2**19, per_device_train_batch_size=1)
    assert choice.fits and choice.layout.sequence_ranks > 1


def test_a_pipeline_gives_the_ends_fewer_layers_and_its_bubble_shrinks_with_the_step():
    keys = UNDIVIDED | {"pipeline_parallel_size": 4, "micro_batch_size": 1, "freeze_vision_tower": False}
    keys |= {"image_max_pixels": 2**20}
    short, long = (best(VL_8B, 4, per_device_train_batch_size=n, **keys) for n in (4, 64))
    first, *middle, last = long.layout.stage_layers
    assert max(first, last) < min(middle) and first + sum(middle) + last == 36
    even = best(VL_8B, 4, per_device_train_batch_size=64, pipeline_layers="9,9,9,9", **keys)
    assert even.layout.stage_layers == (9,) * 4 and even.step_seconds > 1.1 * long.step_seconds
    for choice, count in ((short, 4), (long, 64)):
        assert choice.seconds["bubble"] / choice.step_seconds == pytest.approx(3 / (count + 3), rel=0.15)


def test_slower_links_expose_more_communication():
    def communication(**figures):
        config = config_for(VL_8B, **UNDIVIDED | {"data_shard_size": 16}, per_device_train_batch_size=1)
        cluster = hypothetical_cluster(find_gpu("h100").model_copy(update=figures), 16)
        meta_model = MetaModel(model_config_named(VL_8B), step_settings(config, None, True))
        lengths = Lengths([BatchShape.of(4096, [4096], [])])
        return Resolver(config, meta_model, 16, 8, cluster).resolve(lengths).choice.seconds["communication"]

    # Weights in bf16 and gradients in fp32 cross 8 adapters of 1 GB/s, which nothing can hide.
    assert communication(network_gb_s=1) > 8.19 * 6 * 15 / 16 / 8 > 20 * communication()


def test_the_sms_that_nccl_holds_are_counted(monkeypatch):
    def communication(blocks):
        monkeypatch.setenv("NCCL_MAX_CTAS", str(blocks))
        config = config_for(VL_8B, **UNDIVIDED | {"data_shard_size": 8}, per_device_train_batch_size=1)
        cluster = hypothetical_cluster(find_gpu("h100"), 8)
        meta_model = MetaModel(model_config_named(VL_8B), step_settings(config, None, True))
        lengths = Lengths([BatchShape.of(4096, [4096], [])])
        return Resolver(config, meta_model, 8, 8, cluster).resolve(lengths).choice.seconds["communication"]

    assert communication(32) > 1.2 * communication(16) > 1.4 * communication(4)


def test_a_short_last_group_of_micro_batches_adds_to_an_interleaved_bubble():
    sizes = UNDIVIDED | {"pipeline_parallel_size": 4, "virtual_pipeline_size": 3, "micro_batch_size": 1}
    full, short = (
        best(VL_8B, 4, **sizes, per_device_train_batch_size=1, gradient_accumulation_steps=count).seconds
        for count in (8, 9)
    )
    # Filling and draining take 3 slots, and each of the 3 missing micro-batches leaves 2 empty.
    assert short["bubble"] / full["bubble"] == pytest.approx((3 + 3 * 2) / 3, rel=0.15)


@pytest.mark.timed
def test_256_gpus_are_searched_in_under_two_seconds():
    found = ask("Qwen/Qwen3-VL-235B-A22B", 256, top=5, **ONE_AT_A_TIME)
    assert found.layouts > 2000 and found.options[0].choice.fits
    assert found.search_seconds < 2


def test_whatever_is_said_to_fit_instead_does():
    keys = {"per_device_train_batch_size": 1, "recompute": "none", "offload": "none"}
    found = ask(VL_8B, **keys)
    assert not found.options[0].choice.fits
    assert {"finetuning_type: lora", "--gpus 2", "--gpu h200", "pure_bf16: true"} <= set(found.remedies)
    assert best(VL_8B, **keys, finetuning_type="lora").fits and best(VL_8B, 2, **keys).fits
    assert best(VL_8B, gpu="h200", **keys).fits and best(VL_8B, **keys, pure_bf16=True).fits


def test_lengths_bound_any_micro_batch():
    lengths = Lengths(
        [BatchShape.of(1, [10], [16, 4]), BatchShape.of(9, [30], []), BatchShape.of(5, [20], [8])]
    )
    assert lengths.largest(2) == BatchShape(50, 650, 14, 28, 336, 16)
    assert lengths.typical(3)[:4] == (60, 700, 15, 28) and lengths.largest(5).tokens == 100
    assert lengths.variation == pytest.approx(math.sqrt(200 / 3) / 20)


@pytest.mark.parametrize("keys", [{}, {"pipeline_parallel_size": 4}], ids=str)
def test_pipeline_layers_of_auto_are_searched_as_if_not_given(keys):
    plain, named = ask(LLAMA_1B, 4, **keys), ask(LLAMA_1B, 4, pipeline_layers="auto", **keys)
    assert (named.layouts, named.options[0].choice) == (plain.layouts, plain.options[0].choice)


@pytest.mark.parametrize(("gpus", "total"), [(8, 32), (3, 9), (1, 12)])
def test_a_global_batch_alone_need_only_divide_among_the_ranks(gpus, total):
    option = ask(LLAMA_1B, gpus, global_batch_size=total).options[0]
    assert option.micro_batch_size * option.accumulation_steps * option.layout.data == total


def test_a_micro_batch_that_auto_must_keep_is_named_if_it_is_what_does_not_fit():
    keys = {"per_device_train_batch_size": 64, "full_determinism": True, "recompute": "none"}
    (remedy,) = (each for each in ask(LLAMA_1B, offload="none", **keys).remedies if "micro_batch" in each)
    size = int(remedy.removeprefix("micro_batch_size: "))
    fits = [best(LLAMA_1B, offload="none", micro_batch_size=n, **keys).fits for n in (size, 2 * size)]
    assert fits == [True, False]


def test_no_remedy_contradicts_the_precision():
    assert "--gpu b200" in ask("Qwen/Qwen3-8B", gpu="rtx-5090", precision="mxfp8").remedies
    wide = ask("Qwen/Qwen3-8B", precision="fp32", bf16=False, offload="none")
    assert "precision: bf16, pure_bf16: true" in wide.remedies
