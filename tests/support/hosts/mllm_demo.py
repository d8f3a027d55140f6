"""Stock transformers' view of LLaMA-Factory's mllm_demo."""

import json

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def stock_loss(folder, data, dtype=torch.float32, device="cpu"):
    """The mean loss over mllm_demo's reply tokens, with none of Tigon's code."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
    processor = AutoProcessor.from_pretrained(folder)
    losses = []
    for row in json.loads((data / "mllm_demo.json").read_text()):
        images = [Image.open(data / name) for name in row["images"]]

        def encode(messages, images=images, **options):
            text = processor.apply_chat_template(messages, **options)
            shown = images[: text.count("<image>")]
            text = text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
            return processor(text=text, images=shown, return_tensors="pt").to(device)

        inputs, messages, replies = encode(row["messages"]), row["messages"], []
        for turn in range(1, len(messages), 2):
            start = encode(messages[:turn], add_generation_prompt=True)["input_ids"].numel()
            replies.extend(range(start, encode(messages[: turn + 1])["input_ids"].numel()))
        with torch.no_grad():
            logits = model(**inputs, logits_to_keep=torch.tensor(replies) - 1).logits[0].float()
        losses.append(
            torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, replies], reduction="none")
        )
    return torch.cat(losses).mean().item()
