"""Writes the signatures of Liger and of `tigon.liger`, and Liger's results where it computes on a CPU."""

import inspect
import sys
from pathlib import Path

import torch
from liger_kernel import chunked_loss, transformers

from tigon import liger

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.liger.loss_cases import CASES, results


def parameters(thing):
    functions = (thing.__init__, thing.forward) if isinstance(thing, type) else (thing,)
    return [
        (parameter.name, parameter.kind.name, repr(parameter.default))
        for function in functions
        for parameter in inspect.signature(function).parameters.values()
    ]


signatures = {
    name: [
        parameters(getattr(module, name))
        for module in (liger, chunked_loss if hasattr(chunked_loss, name) else transformers)
    ]
    for name in liger.__all__
}
values = {
    name: results(case.built_from(chunked_loss, compiled=False), case.arguments())
    for name, case in CASES.items()
    if case.kind != "CrossEntropy"  # Its kernel is Triton's, and needs a GPU.
}
torch.save({"signatures": signatures, "values": values}, "liger.pt")
