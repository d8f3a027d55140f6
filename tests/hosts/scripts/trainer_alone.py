"""A user's Trainer script: chats with images from files, through the model's own processor."""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

inputs, arguments = Path(sys.argv[1]), json.loads(sys.argv[2])
processor = AutoProcessor.from_pretrained(inputs / "model")
model = AutoModelForImageTextToText.from_pretrained(inputs / "model")
rows = json.loads((inputs / "rows.json").read_text())


def collate(rows):
    texts = [
        processor.apply_chat_template(row["messages"]).replace(
            "<image>", "<|vision_start|><|image_pad|><|vision_end|>"
        )
        for row in rows
    ]
    images = [Image.open(path) for row in rows for path in row["images"]]
    batch = processor(text=texts, images=images or None, padding=True, return_tensors="pt")
    is_ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == processor.image_token_id)
    return {**batch, "labels": batch["input_ids"].masked_fill(is_ignored, -100)}


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": float((guesses == labels)[labels >= 0].mean())}


trainer = Trainer(
    model,
    TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        learning_rate=1e-3,
        num_train_epochs=2,
        logging_steps=1,
        remove_unused_columns=False,
        **arguments,
    ),
    collate,
    train_dataset=rows,
    eval_dataset=rows,
    preprocess_logits_for_metrics=lambda logits, _: (
        logits[0] if isinstance(logits, tuple) else logits
    ).argmax(-1),
)
trainer.train()

made_logits = []
model.register_forward_hook(lambda _, __, output: made_logits.append(output.logits is not None))
results = {"loss_only": trainer.evaluate(), "made_logits": any(made_logits)}
trainer.compute_metrics = accuracy
results["with_metrics"] = trainer.evaluate()
prompt = collate(rows[:1])
del prompt["labels"]
results["generated"] = model.generate(**prompt, max_new_tokens=6, do_sample=False).tolist()
trainer.save_model()
reloaded = AutoModelForImageTextToText.from_pretrained("out")
results["saved_whole"] = all(map(torch.equal, reloaded.parameters(), model.parameters()))
Path("results.json").write_text(json.dumps(results | {"log": trainer.state.log_history}))
