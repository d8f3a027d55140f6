"""The choices about communication that depend on a run's kernels."""

from contextlib import AbstractContextManager, nullcontext

import torch

from tigon.config.step_settings import StepSettings
from tigon.ops.fp8.recipes import gemm_kernels
from tigon.ops.library import kernel_path, kernels
from tigon.ops.sm_margin import leaving_sms_for
from tigon.parallel.layout import Layout
from tigon.parallel.mesh import Mesh
from tigon.plan.cluster import nccl_blocks


def gathers_tokens(layout: Layout, top_k: int, settings: StepSettings, device: torch.device) -> bool:
    """Whether expert parallelism all-gathers its tokens. csrc/plan/rules.h gives the reasons."""
    if layout.expert == 1:
        return False
    recipe = settings.fp8_recipe
    casts_all_slots = settings.fp8 and (recipe == "mxfp8" or gemm_kernels(recipe, device) == "emulated")
    skips_empty_slots = kernel_path(device) != "library" and not casts_all_slots
    return bool(kernels.gathers_tokens(layout.expert, layout.node, top_k, skips_empty_slots))


def beside_collectives(mesh: Mesh, *, reduces_gradients: bool) -> AbstractContextManager[None]:
    """Leaves SMs for NCCL during a pass, if its kernels often overlap GEMMs that need all of their SMs.

    Replicas communicate only in a pass that `reduces_gradients`.
    """
    if mesh.device.type != "cuda" or not mesh.is_distributed:
        return nullcontext()
    layout = mesh.layout
    sizes = layout.pipeline, layout.sequence_ranks, layout.expert, layout.shard, layout.expert_shard
    always = kernels.leaves_sms(*sizes, kernel_path(mesh.device) == "hopper")
    return leaving_sms_for(nccl_blocks() if always or (reduces_gradients and layout.replicas > 1) else 0)
