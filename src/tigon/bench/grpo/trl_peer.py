"""Times TRL's GRPO step on a workload's weights and shapes. Without vLLM, its rollouts use `generate`."""

import tempfile
from contextlib import suppress
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback

from tigon.bench.grpo.workloads import GrpoWorkload, reward_of
from tigon.bench.results import DOES_NOT_FIT, Metrics
from tigon.bench.workloads import SEED
from tigon.config.step_settings import Lora
from tigon.errors import TigonError
from tigon.models.architectures import MEDIA_TOKENS
from tigon.models.families import spec_of
from tigon.runtime.timing import Timestamp, peak_memory_gib

_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}"
)
# This many completions are estimated to fit in a micro-batch beside the 30B, with TRL's full logits.
_MICRO_BATCH = 5


def measure_trl(workload: GrpoWorkload, device: torch.device, steps: int = 1) -> Metrics:
    """Returns the metrics of TRL's last step, and whether its shapes were the workload's.

    The warm-up is a whole step, because cuDNN attention makes a plan for each length that it meets.
    """
    if workload.ranks > 1:
        raise TigonError("TRL is not timed as one rank of a larger job")
    import datasets
    import trl
    from peft import LoraConfig

    model: Any = workload.model(device)
    spec_of(model).tower_of(model).requires_grad_(False)
    step_ends: list[Timestamp] = []
    generating: list[Timestamp] = []
    tokens: list[int] = []

    def timed_generate(*arguments: Any, **options: Any) -> Any:
        # A sampled media token would end TRL's step, and a stop would shorten it.
        settings = options["generation_config"]
        settings.suppress_tokens = [0, *(getattr(model.config, name) for name in MEDIA_TOKENS)]
        generating.append(Timestamp(device))
        ids = type(model).generate(model, *arguments, **options)
        generating.append(Timestamp(device))
        is_real = options["attention_mask"]  # On an H100, TRL pads prompts to a multiple of 128.
        tokens[:] = int(is_real.sum(1).max()), ids.shape[1] - is_real.shape[1]
        return ids

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(Timestamp(device))

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return list(map(reward_of, completion_ids))

    lora, completions = workload.lora, workload.prompts * workload.generations
    largest = _MICRO_BATCH * (1 if lora else 2)
    size = max(count for count in range(1, largest + 1) if completions % count == 0)
    # TRL would load its reference from a folder.
    random_reference = mock.patch(
        "trl.trainer.grpo_trainer.create_model_from_path",
        side_effect=lambda *_, **__: workload.model(device),
    )
    with tempfile.TemporaryDirectory() as folder, random_reference:
        arguments = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=completions // size,
            num_generations=workload.generations,
            max_completion_length=workload.new_tokens,
            max_steps=1 + steps,
            learning_rate=1e-6,
            gradient_checkpointing=True,
            bf16=False,  # The weights are bf16 already, and autocast would only add fp32 copies.
            use_cpu=device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            beta=workload.kl_weight,
        )
        trainer = trl.GRPOTrainer(
            model,
            reward,
            arguments,
            datasets.Dataset.from_list(_rows(workload, model.config)),
            processing_class=_processor(model.config),
            callbacks=[Clock()],
            peft_config=lora
            and LoraConfig(r=lora.rank, lora_alpha=int(lora.alpha), target_modules=_targets(lora, model)),
        )
        model.generate = timed_generate
        with suppress(torch.OutOfMemoryError):
            trainer.train()
    return {
        "step_seconds": step_ends[-2].seconds_until(step_ends[-1])
        if len(step_ends) > steps
        else DOES_NOT_FIT,
        "rollout_seconds": generating[-2].seconds_until(generating[-1])
        if len(generating) == 2 * (1 + steps)
        else DOES_NOT_FIT,
        "peak_memory_gib": peak_memory_gib(device),
        "micro_batch_size": size,
        "prompt_and_new_tokens": tokens,
        "is_comparable": tokens == [workload.prompt.tokens, workload.new_tokens],
    }


def _targets(lora: Lora, model: Any) -> list[str]:
    """Returns the names of the adapted projections, with `all` spelled out for PEFT."""
    if lora.targets != ("all",):
        return list(lora.targets)
    spec = spec_of(model)
    mixers = [projection for mixer in spec.mixers for projection in (*mixer.inputs, mixer.output)]
    return [projection.name for projection in (*mixers, spec.mlp.gate, spec.mlp.up, spec.mlp.down)]


def _rows(workload: GrpoWorkload, config: Any) -> list[dict[str, object]]:
    rng, turn = np.random.default_rng(SEED), workload.prompt
    assert turn.image
    side = config.vision_config.patch_size * config.vision_config.spatial_merge_size

    def row() -> dict[str, object]:
        words = " ".join(f"w{token}" for token in rng.integers(1, config.vision_start_token_id, turn.prompt))
        pixels = rng.integers(256, size=(*(side * each for each in turn.image or ()), 3), dtype=np.uint8)
        return {"prompt": [{"role": "user", "content": words}], "image": Image.fromarray(pixels)}

    return [row() for _ in range(workload.prompts)]


def _processor(config: Any) -> Any:
    """Returns a processor whose tokenizer has one word for each token id."""
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    names = {getattr(config, name): marker for name, marker in MEDIA_TOKENS.items()} | {0: "<end>"}
    words = {names.get(token, f"w{token}"): token for token in range(config.text_config.vocab_size)}
    backend = Tokenizer(models.WordLevel(words, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(names.values()))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<end>", eos_token="<end>", padding_side="left"
    )
    images = Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, do_resize=False)
    return Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), chat_template=_TEMPLATE)
