"""`tigon generate`: single prompts, datasets, and its refusals."""

import io
import json
import shutil
import sys

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from support.data.jobs import write_rows
from support.devices import ONE_GPU_PATH
from support.parallel.clusters import WORDS, write_config
from tigon import TigonError
from tigon.cli import main
from tigon.cli.chat import StreamedReply, converse
from tigon.cli.train import train
from tigon.data.media.stock_processor import image_processor_class


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns a function that runs the command, and gives its exit status and what it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tigon", "generate", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def adapter(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "adapter"
    settings = {
        "finetuning_type": "lora",
        "lora_target": "all,experts",
        "learning_rate": 1e-2,
        "max_steps": 8,
    }
    train(write_config(inputs, out, default_system="Be brief", **settings))
    return out


def stock_answer(inputs, adapter):
    model, tokenizer = (
        kind.from_pretrained(inputs / "model") for kind in (AutoModelForImageTextToText, AutoTokenizer)
    )
    pixels = image_processor_class().from_pretrained(inputs / "model")(
        [Image.open(inputs / "0.png")], return_tensors="pt"
    )
    chat = [{"role": "user", "content": f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>{WORDS}"}]
    chat[:0] = [{"role": "system", "content": "Be brief"}] * bool(adapter)
    ids = torch.tensor(
        [tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))]
    )
    stops = [tokenizer.eos_token_id, *model.generation_config.eos_token_id]
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    marks = (ids == model.config.image_token_id).int()
    answer = model.generate(
        input_ids=ids, mm_token_type_ids=marks, **pixels, max_new_tokens=6, eos_token_id=stops
    )
    return tokenizer.decode(
        [token for token in answer[0, ids.shape[1] :].tolist() if token not in stops],
        skip_special_tokens=True,
    )


@ONE_GPU_PATH
@pytest.mark.parametrize("kind", ["model", "adapter", "checkpoint", "config"])
def test_it_answers_about_an_image_as_transformers_does_with_the_prompt_of_training(
    inputs, adapter, command, kind, device
):
    given = {
        "model": inputs / "model",
        "adapter": adapter,
        "checkpoint": adapter / "checkpoint-8",
        "config": adapter.with_suffix(".yaml"),
    }
    where = ["precision=fp32", f"use_cpu={device.type == 'cpu'}"]
    status, out, _ = command(
        given[kind], "--image", inputs / "0.png", "--prompt", WORDS, "--max_new_tokens", 6, *where
    )
    assert (status, out) == (0, stock_answer(inputs, None if kind == "model" else adapter) + "\n")


def test_a_chat_keeps_its_turns_and_media_until_it_is_cleared(inputs, command, monkeypatch, tmp_path):
    lines = f"/image '{inputs / '0.png'}'\n{WORDS}\n\nAnd then\n/clear\nAnew\n/exit\nUnread\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    status, out, _ = command(
        inputs / "model", "--chat", "max_new_tokens=6", "use_cpu=true", "--output", tmp_path / "log"
    )
    first, second, third = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (status, out) == (0, "".join(each["predict"] + "\n" for each in (first, second, third)))
    assert first["predict"] == stock_answer(inputs, None)
    assert second["prompt"].startswith(first["prompt"] + first["predict"]) and "And then" in second["prompt"]
    assert "Anew" in third["prompt"] and WORDS not in third["prompt"]


def test_a_turn_that_fails_is_dropped_on_a_terminal_and_ends_a_piped_chat(monkeypatch, tmp_path):
    def reply_to(conversation):
        if error := {"long": TigonError("too long"), "stop": KeyboardInterrupt()}.get(
            conversation.messages[-1]["content"]
        ):
            raise error
        asked.append([message["content"] for message in conversation.messages])
        return "reply"

    asked, said, lines = [], [], f"long\n/image {tmp_path / 'gone.png'}\nstop\n/etc is what\n"
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(lines))
    terminal.isatty = lambda: True
    converse(reply_to, "first", (), (), said.append)
    assert asked == [["first"], ["first", "reply", "/etc is what"]]
    assert said[1:] == [
        "error: too long",
        f"error: There is no file {tmp_path / 'gone.png'}.",
        "\nInterrupted.",
    ]
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    with pytest.raises(TigonError, match="too long"):
        converse(reply_to, None, (), (), said.append)


def test_a_reply_is_printed_in_whole_characters_as_they_are_decoded(inputs, capsys, monkeypatch):
    tokenizer, text = AutoTokenizer.from_pretrained(inputs / "model"), "a虎🐅\x1b[2J"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    reply, pieces = StreamedReply(tokenizer.backend_tokenizer), []
    for token in tokenizer.encode(text)[:-1]:
        reply.add(token)
        pieces.append(capsys.readouterr().out)
    reply.finish(text)
    assert [*filter(None, pieces), capsys.readouterr().out] == ["a", "虎", "🐅", "\\x1b", "[", "2", "J\n"]


def test_it_scores_a_dataset_and_keeps_every_completion_in_order(inputs, command, tmp_path):
    settings = [
        f"dataset={inputs / 'rows.json'}",
        f"reward_function={inputs / 'reward.py'}",
        "max_new_tokens=5",
    ]
    settings += ["temperature=0.8", "num_generations=2", "rollout_batch_size=3"]
    outcomes = [
        command(inputs / "model", *settings, f"seed={seed}", "--output", tmp_path / name)
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    ]
    first, again, other = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()] for name in "abc"
    )
    assert first == again != other
    assert [each["row"].rpartition(" ")[2] for each in first] == [str(1 + n // 2) for n in range(24)]
    assert first[4]["label"] == "222"
    assert json.loads(outcomes[0][1])["reward"] == pytest.approx(sum(each["reward"] for each in first) / 24)


@pytest.mark.parametrize(
    ("trained_with", "scored_with"), [("format", "format"), ("a.py", "exact_match, since")]
)
def test_a_model_brings_its_built_in_rewards_but_no_code(
    inputs, command, tmp_path, trained_with, scored_with
):
    model = shutil.copytree(inputs / "model", tmp_path / "model")
    (model / "tigon_config.yaml").write_text(f"reward_function: [{trained_with}]")
    status, _, output = command(model, f"dataset={inputs / 'rows.json'}", "max_new_tokens=1")
    assert status == 0 and f"Scoring with {scored_with}" in output


@pytest.mark.parametrize(
    ("line", "message"),
    [("temprature: 0.7", "Did you mean"), ("num_beams: 4", "beam search"), ("top_p: 0.5", "need sampling")],
)
def test_a_mistake_in_a_file_is_named(inputs, command, tmp_path, line, message):
    (file := tmp_path / "ask.yaml").write_text(
        f"model_name_or_path: {inputs / 'model'}\ninfer_backend: huggingface\nfinetuning_type: lora\n{line}"
    )
    status, _, output = command(file, "--prompt", "Hi")
    assert status == 1 and message in output and "infer_backend" not in output


def test_a_model_that_gives_nan_is_an_error(inputs, command, tmp_path):
    weights = shutil.copytree(inputs / "model", tmp_path / "model") / "model.safetensors"
    save_file({name: each * torch.nan for name, each in load_file(weights).items()}, weights)
    status, out, output = command(weights.parent, "--prompt", "Hi", "max_new_tokens=2")
    assert (status, out) == (1, "") and "logits hold NaN" in output


def test_tigon_data_shows_the_answer_that_a_reward_gets(inputs, tmp_path, monkeypatch, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": WORDS, "answer": 7}])
    config = write_config(inputs, tmp_path / "out", stage="grpo", reward_function="format", dataset=rows)
    monkeypatch.setattr(sys, "argv", ["tigon", "data", str(config)])
    with pytest.raises(SystemExit):
        main()
    assert "with the answer 7" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a question as --prompt"),
        (["--image", "0.png"], "go with a question"),
        (["--prompt", "Hi", "dataset=rows.json"], "not both"),
        (["--prompt", "Hi", "learning_rate=1"], "learning_rate has no meaning for tigon generate"),
        (["--prompt", "Hi", "max_new_token=1"], "Did you mean max_new_tokens"),
        (["--prompt", "Hi", "reward_function=format"], "--prompt is not scored"),
        (["--prompt", "Hi", "top_k=5"], "need sampling"),
        (["--prompt", "Hi", "--image", "missing.png"], "missing.png"),
        (["--prompt", "Hi", "--image", "reward.py"], "reward.py"),
        (["--prompt", "Hi", "--output", "rows.json"], "exists"),
        (["dataset=bare.jsonl"], "no answers to score"),
    ],
    ids=str,
)
def test_a_mistake_is_named(inputs, command, arguments, message, monkeypatch):
    monkeypatch.chdir(inputs)
    write_rows(inputs / "bare.jsonl", [{"prompt": WORDS}])
    status, out, error = command("model", *arguments)
    assert (status, out) == (1, "") and message in error
