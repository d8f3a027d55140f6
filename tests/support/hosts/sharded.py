"""Trains accelerated models under FSDP2, on two local CPU processes."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tigon
from support.accelerated import enable_checkpointing
from support.chats import mixed_chats
from support.families import build
from support.hosts.layouts import padded
from support.reference import gradients_of

RANKS = 2
LEARNING_RATE = 0.01


@dataclass(frozen=True)
class ShardedCase:
    family: str
    tied: bool = True
    checkpointing: bool = False
    shard_first: bool = False

    def build(self):
        return build(self.family, tied=self.tied)

    def micro_batches(self, rank):
        """Two micro-batches. The ranks hold the same kinds of media, and different numbers of labels."""
        first, second, third = mixed_chats(self.family, seed=rank)
        return [[first, second], [third.keeping_labels(3 + 7 * rank)]]

    def all_chats(self):
        return [chat for rank in range(RANKS) for chats in self.micro_batches(rank) for chat in chats]


def _shard(model, mesh):
    for module in list(model.modules()):
        if type(module).__name__.endswith(("DecoderLayer", "VisionBlock")):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _accumulate(model, case):
    labelled = sum(chat.labelled for chat in case.all_chats())
    total = torch.zeros(())
    for chats in case.micro_batches(dist.get_rank()):
        loss = model(**padded(chats), num_items_in_batch=labelled, use_cache=False).loss
        (loss * RANKS).backward()  # FSDP averages over the ranks, and the loss is a sum over them.
        total += loss.detach()
    dist.all_reduce(total)
    return total, {name: gradient.full_tensor() for name, gradient in gradients_of(model).items()}


def _train(case, mesh):
    model = case.build()
    if case.shard_first:
        _shard(model, mesh)
    tigon.accelerate(model)
    if case.checkpointing:
        enable_checkpointing(model, reentrant=False)
    if not case.shard_first:
        _shard(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    first = _accumulate(model, case)
    optimizer.step()
    optimizer.zero_grad()
    second = _accumulate(model, case)
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    weights = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
    report = {"first": first, "second": second, "weights": weights, "tied": tied}
    return report | {"operators": _our_operators(model, case)}


def _our_operators(model, case):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**padded(case.micro_batches(dist.get_rank())[0]), use_cache=False)
    return sorted({event.name for event in profile.events() if event.name.startswith("tigon::")})


def _work(rank, cases, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    results = {name: _train(case, mesh) for name, case in cases.items()}
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


def train_sharded(cases, folder):
    """For each case: loss and gradients before and after one SGD step, and the weights after it."""
    torch.multiprocessing.spawn(_work, (cases, folder), nprocs=RANKS)
    return torch.load(folder / "results.pt")
