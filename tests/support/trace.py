"""A record of the operators that Python dispatches."""

import json
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class OperatorTrace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()  # By name, such as "aten::mm".
        self.blocks = Counter()  # Those that layers' forward calls hold, by name, such as "attention".
        self.copies_to_host = 0
        self.allocated = []  # The shapes of results that share no memory with an argument.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls[operator.name()] += 1
        if operator.name() == "tigon::layer_forward":
            self.blocks.update(name for name, spec in json.loads(args[4]).items() if spec)
        from_gpu = any(tensor.is_cuda for tensor in _tensors(args))
        self.copies_to_host += from_gpu and any(tensor.is_cpu for tensor in _tensors(result))
        known = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        self.allocated += [t.shape for t in _tensors(result) if t.untyped_storage().data_ptr() not in known]
        return result

    def named(self, fragment):
        return [name for name in self.calls if fragment in name]
