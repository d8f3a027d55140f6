"""`tigon eval` gives the figures of the run's own evaluation, and writes nothing beside the model."""

import json
import shutil

import pytest
from PIL import Image

from support.runs import trainer_state
from tigon.cli.evaluate import evaluate
from tigon.errors import TigonError

TEXT = [{"question_id": n, "instruction": "Say a number", "output": "7" * n} for n in (1, 5, 9)]
SEEN = [{"id": "red", "instruction": "<image>Say", "output": "0", "images": ["red.png"]}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def tigon_eval(capsys):
    def run(model, *overrides, output=None):
        capsys.readouterr()
        evaluate(str(model), [*overrides, "use_cpu=true"], output)
        return json.loads(capsys.readouterr().out)

    return run


def final_results(out):
    results = json.loads((out / "eval_results.json").read_text())
    return {name: value for name, value in results.items() if name not in ("epoch", "eval_runtime")}


@pytest.mark.parametrize("method", ["full", "lora"])
def test_it_repeats_the_runs_figures_for_each_dataset(runs, tigon_eval, tmp_path, method):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    text, seen = write(tmp_path / "text.jsonl", TEXT), write(tmp_path / "seen.jsonl", SEEN)
    settings = {"eval_dataset": f"{text},{seen}", "eval_metrics": "cer", "max_new_tokens": 2}
    out = runs.train(max_steps=2, finetuning_type=method, eval_on_start=True, **settings)
    files, expected = sorted(out.rglob("*")), final_results(out)
    assert {"eval_cer", "eval_text_cer", "eval_seen_loss"} < expected.keys()

    assert tigon_eval(out, output=tmp_path / "predictions.jsonl") == pytest.approx(expected, rel=1e-5)
    assert tigon_eval(tmp_path / "out.yaml") == tigon_eval(out / "checkpoint-2")
    assert sorted(out.rglob("*")) == files
    predictions = (tmp_path / "predictions.jsonl").read_text()
    assert predictions == (out / "generated_predictions.jsonl").read_text()
    *first, last = map(json.loads, predictions.splitlines())
    assert [each["question_id"] for each in first] == [1, 5, 9]
    assert (last["id"], last["images"]) == ("red", [str(tmp_path / "red.png")])

    at_start = trainer_state(out)["log_history"][0]
    before = tigon_eval(tmp_path / "out.yaml", f"model_name_or_path={runs.inputs / 'model'}")
    assert before | {"epoch": 0, "step": 0} == pytest.approx(at_start, rel=1e-5)
    assert tigon_eval(out, f"dataset={text}")["eval_loss"] == pytest.approx(expected["eval_text_loss"])
    together = tigon_eval(out, f"eval_dataset={write(tmp_path / 'both.jsonl', TEXT + SEEN)}")
    assert together == pytest.approx({name: expected[name] for name in together}, rel=1e-5)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_dpo_run_is_compared_with_its_own_reference(runs, tigon_eval, tmp_path, capsys, method):
    pairs = [{"prompt": "Say a number", "chosen": str(n), "rejected": str(n) * 3} for n in range(6)]
    settings = {"stage": "dpo", "dataset": write(tmp_path / "pairs.jsonl", pairs), "val_size": 2}
    out = runs.train(max_steps=2, finetuning_type=method, **settings)
    assert "step 1/2  loss 0.6931  accuracy 0.000  margin 0.000" in capsys.readouterr().out
    assert abs(final_results(out)["eval_rewards/margins"]) > 1e-3
    assert tigon_eval(out) == pytest.approx(final_results(out), rel=1e-4)


def test_a_models_folder_runs_no_code_and_bad_requests_are_named(runs, tigon_eval, tmp_path):
    model, text = (
        shutil.copytree(runs.inputs / "model", tmp_path / "model"),
        write(tmp_path / "t.jsonl", TEXT),
    )
    with pytest.raises(TigonError, match="names no data to evaluate on"):
        tigon_eval(model)
    with pytest.raises(TigonError, match=r"t\.jsonl exists"):
        tigon_eval(model, f"eval_dataset={text}", output=text)
    (tmp_path / "reward.py").write_text("raise SystemExit")
    saved = f"reward_function: [{tmp_path / 'reward.py'}]\npredict_with_generate: true\nmax_new_tokens: 1\n"
    (model / "tigon_config.yaml").write_text(saved)
    assert tigon_eval(model, f"eval_dataset={text}")["eval_reward_failures"] == 0
