"""Small models whose sizes suit FP8, and their steps."""

import torch

from support.accelerated import pack
from support.adapted import stir
from support.families import build, separate_routing
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.reference.compare import errors

CPU = torch.device("cpu")
IDS = torch.arange(96).view(2, 48)


def wide(family):
    sizes = {"shared_expert_intermediate_size": 64} if family == "qwen3_5_moe" else {}
    return separate_routing(build(family, wide=True, **sizes))


def new_step(family, device, **settings):
    torch.manual_seed(0)
    step = TrainingStep(wide(family), StepSettings(**{"fp8": True, "cuda_graphs": False} | settings), device)
    stir(step.model)
    return step


def results(step, micro_batches):
    loss, _ = step.accumulate([pack(chats, step.model.config) for chats in micro_batches])
    gradients = torch.cat([gradient.flatten() for gradient in step.gradients().values()])
    step.optimizer.discard_gradients()
    return loss.item(), gradients.double()


def gradient_error(first, second):
    return errors(first[1][None], second[1][None])[0]
