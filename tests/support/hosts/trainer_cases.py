"""Small trainings under transformers' Trainer, which a test and the ranks that it starts can both build."""

from dataclasses import dataclass, field

import torch
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments

from support.chats import chat, image, unevenly_labelled_chats, video
from support.families import build
from support.hosts.layouts import padded

A, B, V = image(4, 6), image(6, 6), video(2, 4, 4)
# Two ranks take these in turn, so each pair is one micro-step.
_DATA = {
    "images": lambda family: unevenly_labelled_chats(family, [1, 3, 9, 27, 2, 11, 5, 4, 7, 6]),
    "mixed": lambda _: _chats((2, A, 5), (9,), (7,), (1, B, 4), (6,), (11,), (2, A, 1, V, 3), (3, B, 6)),
    "few_tokens": lambda _: _chats((3,), (2,), (2,), (3,), (3,), (3,), (2,), (2,)),
}


def _chats(*shapes):
    return [chat(*parts, seed=index) for index, parts in enumerate(shapes)]


@dataclass(frozen=True)
class Case:
    family: str = "qwen3_vl_moe"
    data: str = "images"
    model: dict = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    lora: dict | None = None
    reentrant: bool | None = None  # None is no checkpointing.


_TOWER = ("visual.blocks", "visual.patch_embed", "visual.pos_embed")
CASES = {
    "images": Case(),
    "ranks_differ_in_media": Case(data="mixed"),
    "frozen_tower": Case(data="mixed", frozen=(*_TOWER, "embed_tokens"), reentrant=False),
    "idle_experts": Case("qwen3_moe", "few_tokens", {"num_experts": 32}),
    "hybrid": Case("qwen3_5_moe", "mixed", reentrant=True),
    "tied_head": Case("llama", model={"tied": True}),
    "frozen_head": Case("llama", frozen=("lm_head",), reentrant=False),
    "lora": Case(data="mixed", lora={"target_modules": ["q_proj", "o_proj", "qkv"]}),
    "lora_checkpointed": Case(data="mixed", lora={"target_modules": ["v_proj"]}, reentrant=False),
    "lora_head": Case("llama", lora={"target_modules": ["down_proj", "lm_head"]}),
    "saved_head": Case("llama", lora={"target_modules": ["up_proj"], "modules_to_save": ["lm_head"]}),
}


class OrderedTrainer(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return SequentialSampler(self.train_dataset)


def model_of(case):
    model = build(case.family, **case.model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in case.frozen))
    if case.lora is None:
        return model
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **case.lora))


def trainer_of(case, model, folder, **settings):
    """Plain descent, since Adam would hide a gradient of the wrong size."""
    defaults = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 100}
    defaults["per_device_eval_batch_size"] = 1
    if case.reentrant is not None:
        settings |= {"gradient_checkpointing_kwargs": {"use_reentrant": case.reentrant}}
    arguments = TrainingArguments(
        output_dir=folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_checkpointing=case.reentrant is not None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **defaults | settings,
    )
    chats = _DATA[case.data](case.family)
    return OrderedTrainer(model, arguments, data_collator=padded, train_dataset=chats, eval_dataset=chats)
