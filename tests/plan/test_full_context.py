"""LoRA on four layers of Qwen3-VL-8B at its full context, where activations pass 2**32 elements."""

from dataclasses import replace

import pytest
import torch

from support.devices import TUNED
from tigon.bench.architectures import with_text_layers
from tigon.bench.planning import planned
from tigon.bench.samples import SampleSource
from tigon.bench.weights import random_model
from tigon.bench.workloads import LORA_ON_ALL, Case, Turn, Workload, count_tokens, regrouped
from tigon.engine.step import TrainingStep
from tigon.models.architectures import QWEN3_VL_8B
from tigon.models.batch import pack_samples
from tigon.plan.cluster import GIB, PINNED_SHARE, local_cluster
from tigon.runtime.offload import free_host_bytes
from tigon.runtime.timing import peak_memory_gib, release_memory, reset_peak_memory

TOKENS = 262_144
ONE_SAMPLE = Workload(
    "full-context",
    with_text_layers(QWEN3_VL_8B, 4),
    micro_batch=((Turn((32, 32), prompt=1022, answer=TOKENS - 2048),),),
    micro_batches_per_step=1,
    freeze_vision_tower=True,
    lora=LORA_ON_ALL,
)
MANY_SAMPLES = replace(ONE_SAMPLE, micro_batch=((Turn(None, prompt=24, answer=1000),),) * 256)

pytestmark = pytest.mark.parametrize("device", [TUNED], indirect=True)


def prepared(workload, device):
    """Returns the predicted peak in GiB, the step, and its samples, which are one micro-batch."""
    release_memory(device)
    cluster, case = local_cluster(device, 1, 1), Case(workload)
    if cluster.memory_budget < 70 * GIB:
        pytest.skip("needs 70 GiB of free GPU memory")
    # A run offloads only to the host memory that is free, and earlier tests may have pinned much of it.
    cluster = replace(cluster, host_bytes=PINNED_SHARE * free_host_bytes())
    shape = case.step_shapes()[0]
    assert count_tokens(shape) == TOKENS
    resolved = planned(case, cluster, micro_batch_size=len(workload.micro_batch))
    model = random_model(workload.architecture, device)
    samples = SampleSource(model.config).draw_step(shape)
    # As in a run, the step decides from its largest micro-batch whether to offload.
    step = TrainingStep(model, resolved.settings, device, pack_samples(samples[0], model.config))
    return resolved.choice.peak_bytes / GIB, step, samples


def test_one_sample_trains_in_the_predicted_memory(device):
    predicted, step, (samples,) = prepared(ONE_SAMPLE, device)
    batch = pack_samples(samples, step.model.config)
    plan = str(step.plan(batch))
    reset_peak_memory(device)
    result = step.run([batch])
    loss, norm, measured = result.loss.item(), result.grad_norm.item(), peak_memory_gib(device)

    print(f"{predicted:.1f} GiB predicted, {measured:.1f} measured; {plan}; loss {loss:.3f}, norm {norm:.3f}")
    assert str(step.plan(batch)) == plan  # Running out of memory would have changed it.
    assert 11 < loss < 14 and 0 < norm < torch.inf  # With random weights, it is near log(vocabulary).
    assert measured == pytest.approx(predicted, rel=0.05)


def test_as_many_rows_give_the_gradients_of_small_micro_batches(device):
    _, step, samples = prepared(MANY_SAMPLES, device)
    for name, parameter in step.trained.items():
        if "lora_B" in name:  # While B is zero, A has no gradient.
            parameter.data.normal_(std=0.02)

    def run(size):
        loss, _ = step.accumulate(
            [pack_samples(each, step.model.config) for each in regrouped(samples, size)]
        )
        gradients = {name: each.float() for name, each in step.gradients().items()}
        step.optimizer.discard_gradients()
        return loss.item(), {name: each.clone() for name, each in gradients.items()}

    (loss, gradients), (expected_loss, expected) = run(256), run(32)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name, each in expected.items():
        # The labels are random, so a single sample that was lost would change a gradient by 1/16.
        assert (gradients[name] - each).norm() < each.norm() / 32, name
