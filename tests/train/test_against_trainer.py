"""A pretrained model, trained by `tigon train` and by stock Trainer from the same settings."""

import json

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, find_model
from tigon.errors import TigonError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIALOGUES = [
    ["What is a tigon?", "The cub of a male tiger and a lioness."],
    ["Name a prime.", "Seven.", "And the next?", "Eleven comes next."],
    ["Translate 'cat' into French.", "Chat."],
    ["Why is the sky blue?", "Air scatters short wavelengths more than long ones."],
    ["Count to three.", "One, two, three."],
    ["Is ice lighter than water?", "Yes.", "So?", "So it floats."],
    ["What is 6 times 7?", "42"],
]
# Seven chats in pairs, three pairs a step: every second step is a short one, of a single chat.
SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 4,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "logging_steps": 1,
    "use_cpu": True,
}


def exact_loss(outputs, labels, num_items_in_batch):
    """transformers' loss without its cast to fp32, whose softmax on a CPU moves this curve by 1e-4."""
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def trainer_log(folder, chats, output_dir):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    samples = []
    for messages in chats:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(ids)
        for turn in range(1, len(messages), 2):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            )
            end = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"])
            labels[start:end] = ids[start:end]
        samples.append({"input_ids": ids, "labels": labels})
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(folder, dtype="float64"),
        TrainingArguments(output_dir, save_strategy="no", disable_tqdm=True, **SETTINGS),
        DataCollatorForSeq2Seq(tokenizer),
        samples,
        compute_loss_func=exact_loss,
    )
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow
def test_a_pretrained_model_follows_trainers_curve(tigon_train, tmp_path):
    try:
        folder = find_model(MODEL, SIDE_FILES + WEIGHT_FILES)
    except TigonError:
        pytest.skip(f"{MODEL} is not cached and cannot be downloaded")
    chats = [
        [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(dialogue)]
        for dialogue in DIALOGUES
    ]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": messages} for messages in chats]))

    ours = tigon_train(model_name_or_path=MODEL, dataset=tmp_path / "chats.json", **SETTINGS)
    theirs = trainer_log(folder, chats, tmp_path / "trainer")

    assert len(ours) == len(theirs) == 8
    tolerances = {"step": 0, "epoch": 1e-12, "learning_rate": 1e-12, "loss": 1e-5, "grad_norm": 1e-5}
    for key, tolerance in tolerances.items():
        worst = max(abs(a[key] - b[key]) / (abs(b[key]) or 1) for a, b in zip(ours, theirs, strict=True))
        print(f"largest relative difference in {key}: {worst:.1e}")
        assert worst <= tolerance, key
