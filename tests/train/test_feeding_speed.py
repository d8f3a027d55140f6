"""`tigon train` on JPEG files, against the benchmark that draws the same shapes in memory."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from support.devices import TUNED
from tigon.bench.steps.measure import measure
from tigon.bench.systems import SYSTEMS
from tigon.bench.weights import model_config
from tigon.bench.workloads import WARM_UP_STEPS, WORKLOADS, Case
from tigon.checkpoint.model_files import ModelFiles
from tigon.runtime.timing import release_memory
from tigon.train.loop import TrainingLoop

STEPS = 8
TEMPLATE_TOKENS = 8  # The chat template adds these before the reply.


def write_photo_chats(folder, workload, photo):
    rows, rng = [], np.random.default_rng(0)
    for number in range(4 * workload.micro_batches_per_step):
        (turn,) = workload.micro_batch[number % 4]
        pixels = np.asarray(photo.resize((32 * turn.image[1], 32 * turn.image[0])))
        grainy = (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(folder / f"{number}.jpg", quality=90)
        texts = ("<image>" + " a" * (turn.prompt - TEMPLATE_TOKENS), "b" + " b" * (turn.answer - 3))
        messages = [{"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=True)]
        rows.append({"messages": messages, "images": [str(folder / f"{number}.jpg")]})
    (folder / "rows.json").write_text(json.dumps(rows))


@pytest.mark.parametrize("device", [TUNED], indirect=True)
def test_jpeg_files_keep_the_benchmarks_speed(shared, tigon_train, tmp_path, device, monkeypatch):
    if torch.cuda.get_device_properties(device).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    workload, model = WORKLOADS["vl-dense"], tmp_path / "model"
    shutil.copytree(shared / "models/Qwen3-VL-tokenizer", model, copy_function=shutil.copyfile)
    model_config(workload.architecture).save_pretrained(model)
    write_photo_chats(tmp_path, workload, Image.open(shared / "data/llamafactory/data/mllm_demo_data/1.jpg"))
    in_memory = measure(SYSTEMS["tigon"], Case(workload), device).tokens_per_second
    release_memory(device)
    trainers = []
    monkeypatch.setattr(TrainingLoop, "trainer_state", lambda trainer, _: trainers.append(trainer))
    monkeypatch.setattr(
        ModelFiles, "save", lambda _, out, *__: (out / "trainer_state.json").write_text('{"log_history": []}')
    )

    tigon_train(
        model_name_or_path=model,
        train_from_scratch=True,
        dataset=tmp_path / "rows.json",
        image_max_pixels=1024 * 1280,
        cutoff_len=4096,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        max_steps=STEPS,
        freeze_vision_tower=False,
        freeze_multi_modal_projector=False,
        save_strategy="no",
        pure_bf16=True,
        use_cpu=False,
    )

    # A step is reported once the next is queued, so the last one's time is short.
    first, *_, last = trainers[0].history.timestamps[WARM_UP_STEPS - 1 : -1]
    from_files = (last.tokens - first.tokens) / (last.seconds - first.seconds)
    print(f"{from_files:,.0f} tokens/s from files, {in_memory:,.0f} in memory")
    assert first.tokens == WARM_UP_STEPS * 4 * 5828
    assert from_files >= 0.95 * in_memory
