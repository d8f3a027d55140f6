"""One rank of verl's own actor and reference workers, driven as its PPO trainer drives them.

Takes two JSON files: each case's action and overrides of verl's config, by name, and the rows to train on.
The answers in the rows stand for a rollout. Rank 0 writes NAME.pt, and verl its checkpoint in NAME/.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from PIL import Image
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad
from verl import DataProto
from verl.utils import hf_processor, hf_tokenizer
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

PROMPT, RESPONSE, MINI_BATCH = 64, 16, 4


def sample(row, tokenizer, processor):
    """Lays a sample out as verl's agent loop does: prompt padded on the left, response on the right."""
    question, answer = (turn["content"] for turn in row["messages"])
    images = [Image.open(path) for path in row["images"]] if processor else []
    text = "<|vision_start|><|image_pad|><|vision_end|>" * len(images) + question.replace("<image>", "")
    reader = (lambda text, **options: processor(images or None, text, **options)) if processor else tokenizer
    media = dict(reader([text], return_tensors="pt"))
    prompt, response = media.pop("input_ids")[0], torch.tensor(tokenizer.encode(answer))
    margins = (PROMPT - len(prompt), RESPONSE - len(response))
    assert min(margins) >= 0
    ids = torch.cat([prompt, response])
    positions = torch.arange(len(ids))
    if processor:
        kinds = pad(media.pop("mm_token_type_ids"), (0, len(response)))
        rope_positions, _ = processor.get_rope_index(
            input_ids=ids[None], mm_token_type_ids=kinds, image_grid_thw=media.get("image_grid_thw")
        )
        positions = torch.cat([positions[None], rope_positions[:, 0]])
    mask, ids = pad(torch.ones_like(ids), margins), pad(ids, margins, value=tokenizer.pad_token_id)
    tensors = {"input_ids": ids, "attention_mask": mask, "position_ids": pad(positions, margins)}
    tensors |= {"prompts": ids[:PROMPT], "responses": ids[PROMPT:], "response_mask": mask[PROMPT:]}
    return tensors, {name: media[name] for name in ("pixel_values", "image_grid_thw") if name in media}


def rollout(rows, config):
    tokenizer, processor = hf_tokenizer(config.model.path), hf_processor(config.model.path)
    tensors, media = zip(*(sample(row, tokenizer, processor) for row in rows), strict=True)
    tensors = {name: torch.stack([each[name] for each in tensors]) for name in tensors[0]}
    tensors["advantages"] = torch.arange(1, len(rows) + 1).sin()[:, None] * tensors["response_mask"]
    meta = {"temperature": config.rollout.temperature}
    return DataProto.from_dict(tensors, {"multi_modal_inputs": np.array(media)}, meta_info=meta)


def call(method, engine, batch, **settings):
    """Scatters the rows and gathers the results, as Ray would. A mini-batch always has the same rows."""
    dp_size, dp_rank = engine.get_data_parallel_size(), engine.get_data_parallel_rank()
    data = left_right_2_no_padding(batch[list(range(dp_rank, len(batch), dp_size))].to_tensordict())
    tu.assign_non_tensor(data, **settings)
    found, per_rank = method(data), [None] * dist.get_world_size()
    if found is not None:
        scores = {name: no_padding_2_padding(found[name], data) for name in found.keys() - {"metrics"}}
        found = scores | {"metrics": tu.get(found, "metrics")}
    dist.all_gather_object(per_rank, found)
    per_rank = [result for result in per_rank if result is not None]
    return {"metrics": per_rank[0]["metrics"]} | {
        name: torch.stack([result[name] for result in per_rank], 1).flatten(0, 1).float()
        for name in per_rank[0].keys() - {"metrics"}
    }


def worker(config, role):
    torch.manual_seed(0)  # The seed decides LoRA's factors.
    made = ActorRolloutRefWorker(config, role)
    made.init_model()
    return made


def saved_weights(folder):
    path = f"{folder}/model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    shards = torch.load(path, weights_only=False)
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in shards.items()}


def train(name, job, rows):
    config = job.actor_rollout_ref
    batch, scoring = rollout(rows, config), {"compute_loss": False, "calculate_entropy": True}
    # As in verl's trainer, the reference of a LoRA run is the actor without its adapter.
    reference = None if config.model.lora_rank else worker(config, "ref")
    actor = worker(config, "actor")
    engine = actor.actor.engine

    def score_reference():
        if reference is None:
            return call(actor.compute_log_prob, engine, batch, no_lora_adapter=True, **scoring)
        return call(reference.compute_ref_log_prob, reference.ref.engine, batch, **scoring)

    before = call(actor.compute_log_prob, engine, batch, **scoring)
    batch.batch["old_log_probs"] = before["log_probs"]
    batch.batch["ref_log_prob"] = score_reference()["log_probs"]
    sizes = {"global_batch_size": MINI_BATCH, "mini_batch_size": MINI_BATCH}
    update = call(actor.update_actor, engine, batch, calculate_entropy=True, **sizes)["metrics"]
    after = call(actor.compute_log_prob, engine, batch, **scoring)
    metrics = {
        "log_probs": before["log_probs"],
        "entropy": before["entropy"],
        "loss": torch.tensor(update["loss"]),
        "grad_norm": torch.tensor(update["grad_norm"]),
        "log_probs after": after["log_probs"],
        "reference after": score_reference()["log_probs"],
    }
    actor.save_checkpoint(name)
    models = [engine.module, *([reference.ref.engine.module] if reference else [])]
    return {"metrics": metrics, "saved": saved_weights(name), "kernels": kernels_of(*models)}


def kernels_of(*models):
    """Returns the packages whose forward passes are patched in, which must agree across the models."""

    def home(forward):
        return getattr(forward, "func", forward).__module__.partition(".")[0]

    homes = [{home(module.forward) for module in model.modules()} for model in models]
    assert all(found == homes[0] for found in homes)
    return sorted(homes[0] & {"tigon", "liger_kernel"})


def build(name, job, rows):
    return {"kernels": kernels_of(worker(job.actor_rollout_ref, "actor").actor.engine.module)}


def fail(name, job, rows):
    try:
        worker(job.actor_rollout_ref, "actor")
    except (AssertionError, ValueError) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {"error": ""}


def make_critic(name, job, rows):
    """Builds the critic's engine but not its weights, which verl loads only with flash-attn."""
    critic = omega_conf_to_dataclass(job.critic)
    settings = TrainingWorkerConfig(
        model_type="value_model", model_config=critic.model, engine_config=critic.engine
    )
    return {"engine": type(TrainingWorker(settings).engine).__name__}


def main():
    cases, rows = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
    actions = {action.__name__: action for action in (train, build, fail, make_critic)}
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name, (action, overrides) in cases.items():
        with initialize_config_module("verl.trainer.config", version_base=None):
            job = compose("ppo_trainer", overrides)
        results = actions[action](name, job, rows)
        if dist.get_rank() == 0:
            imported = [module for module in sys.modules if module.startswith("tigon.")]
            torch.save(results | {"imported": imported}, f"{name}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
