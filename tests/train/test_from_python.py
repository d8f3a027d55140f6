"""`tigon.Trainer`: rows, losses, metrics and callbacks from Python, against the command's run."""

import json
import math
import runpy
import signal

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import EarlyStoppingCallback, TrainerCallback

import tigon
from support.devices import ONE_GPU_PATH
from support.parallel.clusters import assert_same_run, log_of, write_inputs
from support.parallel.ranks import Pool
from support.runs import assert_same_tensors, saved_steps, tensors_in
from support.scripts import (
    EXAMPLE,
    generate_on_rank0_only,
    on_two_ranks,
    run_example,
    train_with_a_loss_by_sample,
)
from tigon.cli.train import train
from tigon.errors import TigonError

ROWS = [{"instruction": "Say a number", "output": str(n) * (n + 1)} for n in range(10)]
HELD_OUT = [{"id": "a", "instruction": "Say a number", "output": "21"}]


@pytest.fixture
def config(runs):
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    yield runs.defaults | {"output_dir": runs.folder / "python", "max_steps": 3, "max_new_tokens": 3}
    torch.use_deterministic_algorithms(was_deterministic)


def write_rows(path, rows):
    for number, row in enumerate(rows):
        row["images"][0].save(image := path.with_name(f"{path.stem}-{number}.png"))
        row["images"] = [image.name]
    path.write_text(json.dumps(rows))
    return path


@pytest.mark.skipif(torch.cuda.is_available(), reason="the example would train on the GPU")
def test_the_example_equals_the_command_on_one_process_and_on_two(run_inputs, tmp_path, capsys):
    model, example = run_inputs / "model", runpy.run_path(str(EXAMPLE))
    settings = example["SETTINGS"] | {
        "model_name_or_path": model,
        "output_dir": tmp_path / "command",
        "dataset": write_rows(tmp_path / "train.json", example["make_rows"](64, 96)),
        "eval_dataset": write_rows(tmp_path / "eval.json", example["make_rows"](128)),
        "use_dft_loss": True,
        "eval_metrics": "exact_match,cer",
    }
    (tmp_path / "run.yaml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
    train(tmp_path / "run.yaml")
    expected = json.loads((tmp_path / "command/eval_results.json").read_text())

    results = run_example(model, tmp_path / "one")["results"]
    asked = [line for line in capsys.readouterr().out.splitlines() if line.startswith("After epoch")]
    assert len(asked) == 2
    assert log_of(tmp_path / "one") == log_of(tmp_path / "command")
    assert_same_tensors(tmp_path / "one", tmp_path / "command")
    assert (results["eval_loss"], results["eval_cer"]) == (expected["eval_loss"], expected["eval_cer"])

    statuses, output = on_two_ranks(tmp_path, run_example, model, tmp_path / "two")
    assert statuses == [0, 0], output
    assert [line for line in output.splitlines() if line.startswith("After epoch")] == asked
    assert output.count(f"The character error rate is {expected['eval_cer']:.2f}") == 2
    assert_same_run(tmp_path / "two", tmp_path / "command")


@pytest.mark.slow
def test_a_call_on_one_rank_alone_ends_the_job_but_idling_does_not(config, tmp_path):
    statuses, output = on_two_ranks(tmp_path, generate_on_rank0_only, config | {"stall_timeout": 3})
    assert statuses[0] == 1 and "has called Trainer.generate, and rank 1 has not" in output, output


@pytest.mark.slow
def test_a_loss_sees_whole_samples_in_every_layout_of_the_users_own_process_group(config, tmp_path):
    inputs = write_inputs(tmp_path, rows=8)
    config |= {"model_name_or_path": inputs / "model", "dataset": inputs / "rows.json", "max_steps": 2}
    config |= {"global_batch_size": 4, "adam_epsilon": 1e-3, "save_strategy": "no"}
    expected, pool = train_with_a_loss_by_sample(config), Pool(2)
    try:
        for kind in ("context", "tensor", "pipeline"):
            layout = {f"{kind}_parallel_size": 2, "output_dir": tmp_path / kind}
            losses = pool.run(train_with_a_loss_by_sample, config | layout)
            assert losses == pytest.approx([expected] * 2, rel=1e-5)
            assert_same_run(tmp_path / kind, config["output_dir"])
    finally:
        pool.close()


@ONE_GPU_PATH
def test_a_loss_gets_each_samples_labels_and_is_weighted_as_the_data_asks(runs, config, tmp_path, device):
    def chat(reply, **weight):
        return {
            "messages": [
                {"role": "user", "content": "Say"},
                {"role": "assistant", "content": reply, **weight},
            ]
        }

    def cross_entropy(log_probs, lengths, labels):
        seen.append([each.tolist() for each in labels.split(lengths)])
        return -log_probs

    rows, seen = [chat("1", loss_scale=3.0), chat("22")], []
    (path := tmp_path / "weighted.json").write_text(json.dumps(rows))
    settings = {"max_steps": 1, "disable_shuffling": True, "adam_epsilon": 1e-3}
    tigon.Trainer(config | settings, train_dataset=iter(rows), loss=cross_entropy).train()
    ((one, two),) = seen
    assert len(two) == len(one) + 1 and two[0] == two[1] != one[0] and one[1:] == two[2:]
    assert_same_run(config["output_dir"], runs.train(dataset=path, **settings))


@ONE_GPU_PATH
def test_a_loss_for_pairs_gets_the_reference(runs, config, tmp_path, device):
    def dpo(log_probs, reference_log_probs, lengths):
        ratios = torch.stack([each.sum() for each in (log_probs - reference_log_probs).split(lengths)])
        return -logsigmoid(0.1 * (ratios[0::2] - ratios[1::2]))

    pairs = [{"prompt": "Say a number", "chosen": str(n), "rejected": str(n) * 3} for n in range(4)]
    (path := tmp_path / "pairs.json").write_text(json.dumps(pairs))
    settings = {"stage": "dpo", "max_steps": 2, "adam_epsilon": 1e-3}
    tigon.Trainer(config | settings, train_dataset=pairs, loss=dpo).train()
    assert_same_run(config["output_dir"], runs.train(dataset=path, **settings))


@ONE_GPU_PATH
def test_evaluating_and_generating_follow_the_weights_and_change_nothing(runs, config, tmp_path, device):
    def characters(predictions):
        return sum(len(each["label"]) for each in predictions)

    settings = {"finetuning_type": "lora", "lora_dropout": 0.3, "max_steps": 3}
    held_out = {"short": HELD_OUT, "long": [{"instruction": "Say a number", "output": "54321"}]}
    trainer = tigon.Trainer(config | settings, train_dataset=ROWS, eval_dataset=held_out, metrics=characters)
    before = trainer.evaluate()
    assert [before[f"eval_{name}characters"] for name in ("", "short_", "long_")] == [7, 2, 5]
    assert not config["output_dir"].exists()

    results, after = trainer.train(), trainer.evaluate(tmp_path / "predictions.jsonl")
    assert after["eval_loss"] == results["eval_loss"] != before["eval_loss"]
    assert_same_tensors(config["output_dir"], runs.train(**settings))
    first = json.loads((tmp_path / "predictions.jsonl").read_text().splitlines()[0])
    assert (first["id"], first["row"]) == ("a", "short, row 1")
    assert trainer.generate(["Say a number", HELD_OUT[0]]) == [first["predict"]] * 2
    assert trainer.generate("Say a number", temperature=9, seed=1) != first["predict"]
    with pytest.raises(TigonError, match=r"prompts, row 2: .*gone\.png"):
        trainer.generate(["Say", {"prompt": "<image>Say", "images": ["gone.png"]}])
    with pytest.raises(TigonError, match="no setting num_beams"):
        trainer.generate("Say", num_beams=2)


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_train_begin(self, args, state, control, **kwargs):
        self.events.append(f"begin {state.global_step}")

    def on_step_end(self, args, state, control, **kwargs):
        control.should_evaluate = control.should_save = state.global_step == 1
        control.should_training_stop = state.global_step == 3

    def on_log(self, args, state, control, logs, **kwargs):
        self.events.append(f"log {state.global_step} {next(iter(logs))}")

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.events.append(f"evaluate {state.global_step}")

    def on_save(self, args, state, control, **kwargs):
        assert tensors_in(self.folder / f"checkpoint-{state.global_step}")
        self.events.append(f"save {state.global_step}")

    def on_train_end(self, args, state, control, model, **kwargs):
        self.events.append(f"end {state.global_step} {model.config.model_type}")


def test_callbacks_get_trainers_events_and_steer_the_run(config):
    recorder = Recorder()
    recorder.folder = config["output_dir"]
    tigon.Trainer(config | {"max_steps": 9}, eval_dataset=HELD_OUT, callbacks=[recorder]).train()
    assert recorder.events == [
        *("begin 0", "log 1 eval_loss", "evaluate 1", "save 1", "log 2 loss", "log 3 loss", "save 3"),
        *("evaluate 3", "end 3 qwen3_vl_moe"),
    ]


def test_transformers_early_stopping_callback_works(config):
    def score(predictions):
        return next(scores)

    scores = iter([1, 3, 2, 2.5, 9])
    config |= {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    tigon.Trainer(
        config, eval_dataset=HELD_OUT, metrics=[score], callbacks=[EarlyStoppingCallback(2)]
    ).train()
    assert saved_steps(config["output_dir"]) == [4]


def test_a_callback_that_fails_costs_neither_a_step_nor_the_best_model(config):
    class Failing(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            raise ConnectionError

    scores, out = iter([9, 1, 2]), config["output_dir"]
    config |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "lambda"}
    arguments = {"config": config | {"load_best_model_at_end": True}, "metrics": [lambda _: next(scores, 0)]}
    with pytest.raises(ConnectionError):
        tigon.Trainer(**arguments, eval_dataset=HELD_OUT, callbacks=[Failing()]).train()
    tigon.Trainer(**arguments, eval_dataset=HELD_OUT).train()
    assert_same_tensors(out, out / "checkpoint-1")


def test_a_stopped_run_resumes_only_with_the_same_rows_and_loss(runs, config):
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            signal.raise_signal(signal.SIGINT)

    stopped = tigon.Trainer(config, train_dataset=ROWS, callbacks=[Interrupt])
    with pytest.raises(SystemExit):
        stopped.train()
    assert isinstance(stopped.generate("Say a number"), str)
    with pytest.raises(TigonError, match="the data's fingerprint"):
        tigon.Trainer(config, train_dataset=[ROWS[0] | {"id": 1}, *ROWS[1:]]).train()
    with pytest.raises(TigonError, match="a loss from Python was false"):
        tigon.Trainer(config, train_dataset=ROWS, loss=lambda log_probs: -log_probs).train()
    tigon.Trainer(config, train_dataset=ROWS).train()
    assert_same_tensors(config["output_dir"], runs.train(max_steps=3))
    with pytest.raises(TigonError, match=r"passed to tigon\.Trainer"):
        train(config["output_dir"] / "tigon_config.yaml", [f"output_dir={runs.folder / 'again'}"])


class InAStep(TrainerCallback):
    def on_optimizer_step(self, args, state, control, **kwargs): ...


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"learnig_rate": 1}, {}, "Did you mean learning_rate"),
        ({}, {"train_dataset": "rows.json"}, "is a name, and not rows"),
        ({}, {"train_dataset": {"train": ROWS}}, "is a dict, but must hold rows"),
        ({}, {"eval_dataset": HELD_OUT[0]}, "must hold rows|and not rows"),
        ({"streaming": True}, {"train_dataset": iter(ROWS)}, "can be read only once"),
        ({"tokenized_path": "cache"}, {"train_dataset": ROWS}, "these come from Python"),
        ({}, {"loss": lambda logits, targets: 0}, "missing a required argument: 'targets'"),
        ({}, {"loss": lambda log_probs, reference_log_probs: 0}, "no reference model"),
        ({"use_dft_loss": True}, {"loss": lambda log_probs: 0}, "changes the built-in loss"),
        ({}, {"loss": lambda log_probs: -log_probs.mean()}, "one value for each labelled token"),
        ({}, {"loss": lambda log_probs: -log_probs.detach()}, "have no gradient"),
        ({}, {"metrics": ["bleu"], "eval_dataset": HELD_OUT}, "eval_metrics: .* is not supported"),
        ({}, {"callbacks": [print]}, "is not a transformers.TrainerCallback"),
        ({}, {"callbacks": [InAStep()]}, "InAStep has on_optimizer_step"),
    ],
)
def test_a_mistake_is_named(config, settings, arguments, message):
    with pytest.raises(TigonError, match=message):
        tigon.Trainer(config | settings, **arguments).train()


def test_without_training_data_a_trainer_only_evaluates(config):
    del config["dataset"]
    trainer = tigon.Trainer(config, eval_dataset=HELD_OUT)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(320), rel=0.1)
    assert sum(parameter.numel() for parameter in trainer._job.step.trained.values()) == 64
    with pytest.raises(TigonError, match="nothing to train on"):
        trainer.train()
