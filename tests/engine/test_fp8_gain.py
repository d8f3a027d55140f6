"""Which parts of a model stay in bf16 because FP8 would slow them down."""

import pytest
import torch

from support.accelerated import pack
from support.chats import chat
from support.devices import ONE_GPU_PATH
from support.fp8 import IDS, wide
from tigon import TigonError, accelerate
from tigon.config.step_settings import StepSettings
from tigon.engine import memory
from tigon.engine.step import TrainingStep
from tigon.models import fp8_gain
from tigon.models.families import spec_of
from tigon.models.fp8 import marked_modules
from tigon.models.locations import Role
from tigon.objectives.dpo import Dpo

EXPERTS = [(128, 1536, 2048), (128, 2048, 768)]
MLP = [(6144, 2048), (6144, 2048), (2048, 6144)]


@pytest.mark.parametrize(
    ("shapes", "trains", "has_copies", "slower_rows", "faster_rows"),
    [  # An H100 took longer in FP8 at the first size, and less time at the second.
        (EXPERTS, True, False, 512, 1024),
        (EXPERTS, False, False, 1024, 2048),
        (MLP, False, False, 2048, 4096),
    ],
)
def test_the_rule_agrees_with_the_timings(shapes, trains, has_copies, slower_rows, faster_rows):
    weights = [torch.empty(shape, device="meta", requires_grad=trains) for shape in shapes]

    def saved(rows):
        return sum(fp8_gain.seconds_saved(weight, rows, has_copies) for weight in weights)

    assert saved(slower_rows) < 0 < saved(faster_rows)


def test_the_planners_break_even_is_where_a_run_keeps_fp8(monkeypatch):
    monkeypatch.setattr(fp8_gain, "seconds_saved", lambda weight, rows, has_copy: rows - 100.0)
    accelerate(model := wide("qwen3_moe"), precision="fp8")
    spec, config = spec_of(model), model.config
    tokens = fp8_gain.break_even_tokens(model, spec, [Role.EXPERTS], has_copies=True)
    assert tokens == 100 * config.num_experts / config.num_experts_per_tok
    assert not fp8_gain.unmark_slower(model, spec, tokens, has_copies=True, experts=True)
    assert fp8_gain.unmark_slower(model, spec, tokens - 1, has_copies=True, experts=True) == {Role.EXPERTS: 1}


@pytest.fixture
def only_experts_gain(monkeypatch):
    monkeypatch.setattr(fp8_gain, "seconds_saved", lambda weight, *_: 1.0 if weight.dim() == 3 else -1.0)


@pytest.mark.usefixtures("only_experts_gain")
def test_accelerate_applies_the_rule_only_at_a_given_size():
    model = wide("qwen3_moe")
    report = accelerate(model, precision="fp8", micro_batch_tokens=4096)
    assert marked_modules(model) == [model.model.layers[0].mlp.experts]
    assert (
        "attention projections of 2 layers stay in bf16, which is faster for micro-batches of 4,096"
        in str(report)
    )
    model(IDS, labels=IDS).loss.backward()
    assert "stay in bf16" not in str(accelerate(model, precision="fp8")) and len(marked_modules(model)) == 9
    with pytest.raises(TigonError, match="needs an FP8 precision"):
        accelerate(model, micro_batch_tokens=4096)


@ONE_GPU_PATH
@pytest.mark.usefixtures("only_experts_gain")
def test_a_run_applies_the_rule_to_its_reference_too(device, monkeypatch):
    monkeypatch.setattr(memory, "gemm_kernels", lambda *_: "sm90")
    batch = pack([chat(40), chat(50)], (model := wide("qwen3_moe")).config)
    step = TrainingStep(model, StepSettings(objective=Dpo(), fp8=True), device, batch)
    assert len(marked_modules(model)) == 1 and "stay in bf16" in str(step.report)
    loss, _ = step.accumulate([batch])
    assert loss.item() == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-6)
    assert len(step.memory.fp8_cache.fp8.copies) == 2


@ONE_GPU_PATH
def test_a_tiny_run_on_a_gpu_leaves_its_layers_in_bf16(device):
    batch = pack([chat(40)], (model := wide("qwen3_moe")).config)
    step = TrainingStep(model, StepSettings(fp8=True), device, batch)
    assert bool(marked_modules(model)) == (device.type == "cpu")  # Emulation is slower at any size.
    assert step.run([batch]).loss.isfinite()
