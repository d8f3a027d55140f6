"""Teaches a vision-language model to name colours, with images, a loss and a callback from Python.

python examples/train_from_python.py Qwen/Qwen3-VL-2B-Instruct saves/colours
torchrun --nproc-per-node 2 examples/train_from_python.py Qwen/Qwen3-VL-2B-Instruct saves/colours
"""

import sys

from PIL import Image
from transformers import TrainerCallback

import tigon

QUESTION = "<image>Name the colour."
COLOURS = ["red", "green", "blue", "yellow"]
SETTINGS = {"global_batch_size": 4, "num_train_epochs": 2, "learning_rate": 1e-3, "max_new_tokens": 4}


def make_rows(*widths):
    return [
        {"prompt": QUESTION, "images": [Image.new("RGB", (width, 64), colour)], "response": colour}
        for width in widths
        for colour in COLOURS
    ]


def weighted_by_confidence(log_probs):
    """Dynamic fine-tuning: a token's cross-entropy counts as much as the model already believes the token."""
    return -log_probs.detach().exp() * log_probs


class AskAfterEachEpoch(TrainerCallback):
    def on_epoch_end(self, args, state, control, **kwargs):
        # Every rank generates, and one prints.
        reply = trainer.generate({"prompt": QUESTION, "images": [Image.new("RGB", (64, 64), "red")]})
        if state.is_world_process_zero:
            print(f"After epoch {state.epoch:g}, red is {reply!r}")


if __name__ == "__main__":
    model, output_dir = sys.argv[1:]
    trainer = tigon.Trainer(
        {"model_name_or_path": model, "output_dir": output_dir, **SETTINGS},
        train_dataset=make_rows(64, 96),
        eval_dataset=make_rows(128),
        loss=weighted_by_confidence,
        metrics=["exact_match", "cer"],
        callbacks=[AskAfterEachEpoch()],
    )
    results = trainer.train()
    print(f"The character error rate is {results['eval_cer']:.2f}")
