"""Usage: INPUTS stock|switch|hand TRAINING...   Runs TRL's trainers and writes results.json.

Under torchrun, they run with DeepSpeed ZeRO-3.
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
import trl
from datasets import Dataset, Image, List
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed

INPUTS, MODE, UNDER_ZERO3 = Path(sys.argv[1]), sys.argv[2], "RANK" in os.environ
_COMMON = {
    "output_dir": "output",
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "learning_rate": 0.02,
    # Adam would turn the rounding errors of gradients that should be zero into whole steps.
    "optim": "sgd",
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_liger_kernel": MODE == "switch",
}
_ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
_GRPO = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "temperature": 0.8}
# The keys in capitals are this script's.
_TRAININGS = {
    "sft": ("SFT", _ACCUMULATED | {"gradient_checkpointing": True, "EVALUATES": True}),
    "sft_padding_free": ("SFT", {"TEXT": True, "padding_free": True, "max_length": None}),
    "sft_packing": ("SFT", {"TEXT": True, "packing": True, "max_length": 48} | _ACCUMULATED),
    "sft_dft": ("SFT", {"loss_type": "dft"}),
    "sft_aux_loss": ("SFT", {"router_aux_loss_coef": 1.0}),
    "sft_lora": ("SFT", {"LORA": True, "gradient_checkpointing": True}),
    "sft_logits": ("SFT", {"label_smoothing_factor": 0.1, "EVALUATES": True}),
    "sft_selective": (
        "SFT",
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}},
    ),
    "dpo_autocast": ("DPO", {"bf16": True}),
    "dpo": ("DPO", _ACCUMULATED | {"gradient_checkpointing": True, "EVALUATES": True}),
    "dpo_text": ("DPO", {"TEXT": True}),
    "dpo_aux_loss": ("DPO", {"router_aux_loss_coef": 1.0}),
    "dpo_lora": ("DPO", {"LORA": True, "loss_type": ["apo_zero"]}),
    "dpo_precomputed": ("DPO", {"TEXT": True, "precompute_ref_log_probs": True}),
    "kto": ("KTO", {"TEXT": True}),
    "grpo": ("GRPO", _GRPO | {"num_iterations": 2, "gradient_checkpointing": True}),
    "grpo_text": ("GRPO", _GRPO | {"TEXT": True, "num_iterations": 2}),
    "grpo_fp32_head": ("GRPO", _GRPO | {"cast_lm_head_to_fp32": True, "router_aux_loss_coef": 1.0}),
    "grpo_lora": ("GRPO", _GRPO | _ACCUMULATED | {"TEXT": True, "LORA": True, "loss_type": "grpo"}),
}


def _dataset(kind, is_text):
    chats, rows = json.loads((INPUTS / "rows.json").read_text()), []
    for place, chat in enumerate(chats):
        prompt = [{"role": "user", "content": "Describe it" + " red" * place}]
        reply, other = chat["messages"][1:], chats[place - 1]["messages"][1:]
        replies = {"SFT": {"completion": reply}, "DPO": {"chosen": reply, "rejected": other}, "GRPO": {}}
        replies["KTO"] = {"completion": reply, "label": place % 2 == 0}
        # TRL's GRPO fails on some batches that mix images with plain text.
        images = chat["images"] or (chats[0]["images"] if kind == "GRPO" else [])
        rows.append({"prompt": prompt, **replies[kind]} | ({} if is_text else {"images": images}))
    dataset = Dataset.from_list(rows)
    return dataset if is_text else dataset.cast_column("images", List(Image()))


def _reward(completion_ids, **_):
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def _count_passes(model, role, passes):
    """Tigon hands its layers a keyword of its own. It leaves decoding, a token at a time, to transformers."""

    def count(layer, positional, named):
        if "tigon_pass" in named:
            passes[f"{role} on Tigon" if named["tigon_pass"].cache is None else "prompt on Tigon"] += 1
        elif positional[0].shape[1] > 1:
            passes[f"{role} on stock"] += 1

    getattr(model, "module", model).model.language_model.layers[0].register_forward_pre_hook(
        count, with_kwargs=True
    )


def _load(role, passes):
    model = AutoModelForImageTextToText.from_pretrained(INPUTS / "model", dtype=torch.float32)
    if UNDER_ZERO3:
        # TRL loads its reference by this name, and under ZeRO-3 transformers always transposes the experts.
        model.config.name_or_path = "transposed"
        model.config.save_pretrained("transposed")
        weights = {
            key: t.mT.contiguous() if ".experts." in key else t for key, t in model.state_dict().items()
        }
        save_file(weights, "transposed/model.safetensors")
    _count_passes(model, role, passes)
    return _by_hand(model)


def _by_hand(model):
    if MODE == "hand":
        import tigon

        print(tigon.accelerate(model))
    return model


def _zero3_settings():
    import deepspeed
    from accelerate import DistributedType, PartialState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    # It would spend minutes compiling an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # accelerate offers DeepSpeed only where it finds an accelerator, though it runs over gloo.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    # Or a model this small would be gathered once and kept.
    zero = dict.fromkeys(("stage3_param_persistence_threshold", "stage3_max_reuse_distance"), 0)
    zero |= dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), 20_000) | {"stage": 3}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"use_cpu": False, "deepspeed": dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}}


def _train(kind, options):
    options = options | (_zero3_settings() if UNDER_ZERO3 else {})
    set_seed(0)
    passes, side = Counter(), "left" if kind == "GRPO" else "right"
    processor = AutoProcessor.from_pretrained(INPUTS / "model", padding_side=side)
    dataset, more = _dataset(kind, options.get("TEXT")), {}
    if options.get("LORA"):
        targets = ["q_proj", "v_proj", "qkv"]
        more["peft_config"] = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    if kind == "GRPO":
        more["reward_funcs"] = _reward
    if options.get("precompute_ref_log_probs"):
        more["ref_model"] = _load("reference", passes)
    model = _load("policy", passes)
    if options.get("router_aux_loss_coef"):
        # TRL knows a model with experts by this field, which Qwen3-VL's config lacks.
        model.config.text_config.output_router_logits = False
    settings = _COMMON | {key: value for key, value in options.items() if key.islower()}
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=dataset,
        eval_dataset=dataset if options.get("EVALUATES") else None,
        processing_class=processor.tokenizer if options.get("TEXT") else processor,
        **more,
    )
    if "ref_model" not in more and getattr(trainer, "ref_model", None) is not None:
        _count_passes(_by_hand(trainer.ref_model), "reference", passes)
    logs = [trainer.evaluate()] if options.get("EVALUATES") else []
    trainer.train()
    if options.get("EVALUATES"):
        trainer.evaluate()
    return {"logs": logs + trainer.state.log_history, "passes": passes}


Path("results.json").write_text(json.dumps({name: _train(*_TRAININGS[name]) for name in sys.argv[3:]}))
