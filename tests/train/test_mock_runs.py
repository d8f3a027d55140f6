"""Mock data and forced router balance give what they promise, and every run that uses them says so."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, TrainerState
from typer.testing import CliRunner

from support.data.jobs import Opened
from support.families import build, make_config
from support.parallel.clusters import log_of, write_inputs
from support.recipes import small_run_alone, tiny_model
from support.runs import assert_same_tensors, tensors_in, trainer_state
from tigon import accelerate
from tigon.bench.architectures import with_one_layer
from tigon.checkpoint import hub
from tigon.checkpoint.hub import model_config_named
from tigon.cli import app
from tigon.cli.train import train
from tigon.config.schema import TrainConfig
from tigon.data.batching.order import StepOrder
from tigon.data.mock import SAMPLES, mock_shape
from tigon.data.readers.sources import sources_of
from tigon.errors import TigonError
from tigon.models.architectures import LLAMA_3_2_1B
from tigon.models.balance import even_choices, force_balance
from tigon.ops.library import kernels

RECIPE = Path("qwen3-vl-30b-b200-bf16")
UNFROZEN = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
FROM_SCRATCH = {"dataset": "mock", "train_from_scratch": True, "finetuning_type": "full"}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: pytest.fail(f"fetched {name}"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "length", "pixels", "shape"),
    [
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", 4096, 768**2, (4096, 3518, (2304,))),
        ("Qwen/Qwen3.5-397B-A17B", 4096, 512**2, (4096, 3064, (1024,) * 4)),
        ("Qwen/Qwen3-VL-2B-Instruct", 4, 768**2, (4, 1, (4,))),
        ("Qwen/Qwen3-8B", 100, 768**2, (100, 99, ())),
    ],
)
def test_batches_have_the_stated_shape_and_no_padding(name, length, pixels, shape):
    assert mock_shape(model_config_named(name), length, pixels) == shape
    opened = Opened(
        model_name_or_path=name,
        cutoff_len=length,
        image_max_pixels=pixels,
        stage="pt",
        **FROM_SCRATCH | UNFROZEN,
    )
    assert opened.data.training.size == SAMPLES
    ((_, (batch,)),) = opened.loader.load(islice(StepOrder(opened.data.training, 2, 1).steps(), 1))
    assert (list(batch.sample_lengths), batch.labelled) == ([length] * 2, 2 * shape[1])
    assert tuple(batch.frame_lengths) == 2 * shape[2]


def test_samples_depend_on_the_seed_and_differ_from_each_other(tmp_path):
    def samples(seed):
        model = tiny_model(tmp_path)
        return Opened(
            model_name_or_path=model, cutoff_len=64, max_samples=2, seed=seed, **FROM_SCRATCH | UNFROZEN
        ).samples

    (first, second), (again, _), (other, _) = samples(1), samples(1), samples(2)
    for field in ("input_ids", "pixel_values"):
        same = [torch.equal(getattr(first, field), getattr(each, field)) for each in (again, second, other)]
        assert same == [True, False, False]


def test_tigon_data_shows_a_recipes_samples():
    output = CliRunner().invoke(app, ["data", "qwen3.5-vl-397b-h100-fp8"], catch_exceptions=False).stdout
    assert "4,096 tokens, 3,518 labelled" in output and "<248056> x 576" in output


@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (256, 8), (512, 10), (6, 4)])
def test_forced_choices_are_even_and_visit_ranks_as_random_ones_do(experts, top_k):
    chosen = even_choices(4096, experts, top_k)
    assert chosen.sort().values.diff().all()
    for tokens in (1, 77, 4096):
        counts = chosen[:tokens].flatten().bincount(minlength=experts)
        assert counts.max() - counts.min() <= 1
    if experts > 8:
        visited = torch.zeros(4096, 8).scatter_(1, chosen // (experts // 8), 1)
        assert visited.mean() == pytest.approx(1 - (7 / 8) ** top_k, rel=0.03)


@pytest.fixture
def loads(monkeypatch):
    """Records how many tokens each of 8 experts gets, in every MoE layer that runs."""
    seen, forward = [], kernels.layer_forward

    def counting(*arguments):
        results = forward(*arguments)
        if (chosen := results[1][-1]) is not None:
            seen.append(chosen.flatten().bincount(minlength=8).tolist())
        return results

    monkeypatch.setattr(kernels, "layer_forward", counting)
    return seen


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_forced_routing_has_the_gradients_of_stock_with_the_same_choices(device, loads, family):
    ours, stock = build(family).to(device), build(family)
    ids = torch.randint(500, (3, 12), generator=torch.Generator().manual_seed(0))
    forced = even_choices(12, 8, 2).repeat(3, 1)

    def choose(router, arguments, result):
        return result[0], result[0].gather(1, forced).softmax(-1), forced

    for layer in stock.model.language_model.layers:
        layer.mlp.gate.register_forward_hook(choose)
    expected = stock(input_ids=ids, labels=ids).loss
    expected.backward()

    accelerate(ours)
    force_balance(ours, 12, device)
    loss = ours(input_ids=ids.to(device), labels=ids.to(device)).loss
    loss.backward()

    assert loads == [[9] * 8] * 4
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for (name, p), q in zip(ours.named_parameters(), stock.parameters(), strict=True):
        if ".mlp." in name and ".visual." not in name:
            assert 0 <= (p.grad.cpu() - q.grad).norm() < 1e-4 * q.grad.norm(), name


def test_a_run_is_marked_everywhere_trains_every_part_and_resumes_exactly(tmp_path, capsys, loads):
    def run(out, **settings):
        usual = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "global_batch_size": 2}
        evaluation = {"val_size": 2, "do_eval": True}
        train(RECIPE, small_run_alone(tiny_model(tmp_path), out, **usual | evaluation | settings))
        return Path(out)

    whole = run("whole")
    assert loads[:3] == [[2 * 32 * 2 // 8] * 8] * 3  # The last layer may get only the labelled rows.
    assert capsys.readouterr().out.count("BENCHMARK ONLY: with mock data and forced router balance") == 2
    records = [
        *(TrainerState.load_from_json(file).trial_params for file in whole.glob("**/trainer_state.json")),
        *(json.loads(file.read_text()) for file in whole.glob("*_results.json")),
        *map(json.loads, (whole / "trainer_log.jsonl").read_text().splitlines()),
    ]
    assert [each["benchmark_only"] for each in records] == ["mock data, forced router balance"] * (3 + 3 + 3)
    before, after = tensors_in(whole / "checkpoint-2"), tensors_in(whole)
    assert [name for name in after if after[name].dim() > 1 and torch.equal(before[name], after[name])] == []
    AutoModelForImageTextToText.from_pretrained(whole)

    resumed = run("resumed", resume_from_checkpoint=whole / "checkpoint-2")
    assert_same_tensors(resumed, whole)
    assert log_of(resumed) == log_of(whole)
    with pytest.raises(TigonError, match="force_router_balance was true and is now false"):
        run("unforced", resume_from_checkpoint=whole / "checkpoint-2", force_router_balance=False)


def test_a_built_in_shape_trains_and_is_saved_without_the_hub(monkeypatch):
    cut = with_one_layer(LLAMA_3_2_1B) | {"hidden_size": 64, "intermediate_size": 64}
    monkeypatch.setattr(hub, "find_architecture", {"some/model": cut}.get)
    train(RECIPE, small_run_alone("some/model", "out", max_steps=1, force_router_balance=False))
    _, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and log_of("out")[0]["grad_norm"] > 0


def test_a_recipe_on_real_data_is_no_benchmark(tmp_path, capsys):
    inputs = write_inputs(tmp_path)
    real = {"dataset": inputs / "rows.json", "stage": "sft", "packing": True, "cutoff_len": 128}
    train(RECIPE, small_run_alone(inputs / "model", "out", max_steps=1, global_batch_size=2, **real))
    assert "BENCHMARK" not in capsys.readouterr().out
    assert Path("out/checkpoint-1").is_dir() and Path("out/tokenizer.json").is_file()
    assert not any("benchmark_only" in file.read_text() for file in Path("out").glob("*.json*"))


def test_stored_weights_of_a_text_model_train_on_mock_data(tmp_path):
    build("llama").save_pretrained("model")
    settings = {"train_from_scratch": False, "force_router_balance": False, "finetuning_type": "lora"}
    train(RECIPE, small_run_alone("model", "out", max_steps=1, stage="sft", **settings))
    state = trainer_state(Path("out"))
    assert state["trial_params"] == {"benchmark_only": "mock data"}
    assert state["num_input_tokens_seen"] == 8 * 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"dataset": "mine.json", "force_router_balance": True},
            "for benchmarks only, so it needs dataset: mock",
        ),
        ({"dataset": "mock,mine.json"}, "mock does not mix"),
        ({"dataset": "mine.json", "eval_dataset": "mock"}, "mock does not mix"),
        ({"streaming": True}, "streaming does not apply"),
        ({"tokenized_path": "cache"}, "tokenized_path does not apply"),
        ({"stage": "dpo"}, "has no pairs"),
        ({"cutoff_len": 3}, "cutoff_len of at least 4"),
        ({"model_name_or_path": "dense"}, "force_router_balance needs experts"),
        ({"dataset_dir": "registered"}, "here names your own data in registered/dataset_info.json"),
    ],
)
def test_what_cannot_be_a_benchmark_is_refused(tmp_path, settings, message):
    make_config("llama").save_pretrained("dense")
    Path("registered").mkdir()
    Path("registered/dataset_info.json").write_text('{"mock": {"file_name": "mine.json"}}')
    with pytest.raises(TigonError, match=message):
        train(RECIPE, small_run_alone(tiny_model(tmp_path), "out", **settings))


@pytest.mark.parametrize(
    ("file", "text", "is_mock"),
    [
        ("data/dataset_info.json", '{"mock": {"file_name": "mine.json"}}', False),
        ("data/mock/part.jsonl", "{}", False),
        ("mock/part.jsonl", "{}", False),
        ("mock/code.py", "", True),
    ],
)
def test_the_users_own_data_keeps_the_name_mock(file, text, is_mock):
    for path, content in ((Path(file), text), (Path("data/mine.json"), "[]")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    config = TrainConfig(model_name_or_path="model", dataset="mock", output_dir="out")
    (source,) = sources_of(config)
    assert (bool(config.benchmark_marks), not source.files) == (is_mock, is_mock)
