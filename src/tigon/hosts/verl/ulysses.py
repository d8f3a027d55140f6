"""Runs verl's Ulysses sequence parallelism, whose forwards Tigon replaces, on Tigon's context parallelism.

Both give each rank the same equal slice of the packed tokens, so verl gathers the results as it always does.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.errors import TigonError
from tigon.models.batch import Media
from tigon.models.families import spec_of
from tigon.models.passes import PASS, Pass, PassContext, StockCall
from tigon.models.patch.padding import Padding
from tigon.models.patch.stock_call import begin_pass
from tigon.models.patch.trainer_inputs import with_blank_image
from tigon.parallel.collectives import all_gather
from tigon.parallel.layout import Layout
from tigon.parallel.mesh import Mesh
from tigon.parallel.sequence import SequenceParallel


def can_split(config: Any, ranks: int) -> bool:
    """Returns whether the model's heads can be divided among this many ranks."""
    dims = spec_of(config).dims(config)
    splits_kv_heads = dims.kv_heads % ranks == 0 or ranks % dims.kv_heads == 0
    return dims.heads % ranks == 0 and dims.linear_key_heads % ranks == 0 and splits_kv_heads


def split_sequences(engine: Any, model: Any, device: torch.device) -> None:
    """Makes the engine give the model only this rank's slice of each micro-batch."""
    ranks, stock = engine.ulysses_sequence_parallel_size, engine.prepare_model_inputs
    if not can_split(model.config, ranks):
        raise TigonError(
            f"ulysses_sequence_parallel_size is {ranks}, but must divide the model's heads and linear key "
            "heads, and divide or be a multiple of its key heads."
        )
    mesh = _mesh(ranks, device)
    ours, theirs = (dist.get_process_group_ranks(g) for g in (mesh.context, engine.ulysses_parallel_group))
    if ours != theirs:
        raise TigonError(
            f"verl splits a sequence over ranks {theirs}, and Tigon would over {ours}. "
            "Set ulysses_sequence_parallel_size=1."
        )

    def prepare_model_inputs(micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = stock(micro_batch)
        local_labels = output_args["input_ids_rmpad_rolled"][None]
        current = _local_pass(model, inputs, local_labels, mesh)
        # The pass has this rank's frames, and FSDP would copy all of them to the GPU.
        return inputs | vars(Media()) | {PASS: current}, output_args

    engine.prepare_model_inputs = prepare_model_inputs


@cache
def _mesh(ranks: int, device: torch.device) -> Mesh:
    """Returns the mesh that the actor and the reference share, since each communicator takes GPU memory."""
    return Mesh(Layout(ranks=dist.get_world_size(), context=ranks), 0, device)


def _local_pass(model: Any, inputs: dict[str, Any], local_labels: Tensor, mesh: Mesh) -> Pass:
    config, device = model.config, local_labels.device
    is_multimodal = spec_of(config).multimodal
    # verl has already cut up a text model's input, and leaves a multimodal one's whole.
    ids, positions = (
        inputs[name].cpu() if is_multimodal else _gathered(inputs[name], mesh.context)
        for name in ("input_ids", "position_ids")
    )
    joined = {
        "input_ids": ids,
        "position_ids": positions,
        "shift_labels": _gathered(local_labels, mesh.context),
    }
    whole = begin_pass(model, spec_of(config), inputs | joined).batch
    if whole.features is not None and whole.features.inverse.lt(0).all():
        whole = replace(whole, patches=None, features=None)  # SequenceParallel adds its own blank image.
    blank = with_blank_image(whole, config).patches if is_multimodal else None
    parallel = SequenceParallel(whole, mesh, config.get_text_config().vocab_size, blank, whole.tokens)
    # Without `use_fused_kernels`, verl wants logits.
    batch = parallel.batch if "temperature" in inputs else replace(parallel.batch, targets=None)
    call = StockCall(Padding(local_labels.shape, None))
    return Pass(batch.to(device), PassContext(parallel=parallel), stock=call)


def _gathered(local: Tensor, group: ProcessGroup | None) -> Tensor:
    assert group
    return all_gather(local.movedim(-1, 0), group).wait().movedim(0, -1).cpu()
