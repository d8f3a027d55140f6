"""A forward pass: its inputs, the context in which it runs, and its outputs.

`compute_loss`, `compute_log_probs` and `compute_hidden` run an accelerated model on a packed batch. A call
with transformers' own arguments is turned into a pass by `patch.stock_call`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, cast, dataclass_transform

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tigon import ops
from tigon.models.batch import PackedBatch
from tigon.models.decode_cache import DecodeCache, Prefill
from tigon.models.families import spec_of
from tigon.models.parallel_context import NO_PARALLELISM, ParallelContext
from tigon.models.patch.caches import UnfilledCache
from tigon.models.patch.padding import Padding
from tigon.models.recompute import RecomputePolicy
from tigon.models.tower_cache import TowerCache

Arguments = Mapping[str, Any]  # of a call to a model, by name
PASS = "tigon_pass"  # the keyword that carries a Pass to the next level of the model

# Runs a stack of blocks. It takes tensors with a row for each token, of which the first is the residual,
# the samples' boundaries and the count of real tokens. It returns its per-token results, and its others.
Blocks = Callable[[Sequence[Tensor], ops.Boundaries, Tensor | None], tuple[list[Tensor], list[Tensor]]]


class Runner(Protocol):
    """Runs a stack of blocks in some way other than calling them, such as by replaying a CUDA graph."""

    def wants(self, stack: nn.ModuleList, rows: int) -> bool: ...

    def run(
        self,
        stack: nn.ModuleList,
        blocks: Blocks,
        rows: Sequence[Tensor],
        boundaries: ops.Boundaries,
        valid_rows: Tensor | None = None,
        dispatched_rows: int = 0,
    ) -> tuple[list[Tensor], list[Tensor]]: ...


@dataclass_transform(frozen_default=True)
class Opaque:
    """An immutable record that torch's wrappers hand on untouched.

    FSDP2 and checkpoint wrappers rebuild the dataclasses and tuples among a module's arguments and results,
    and cast the tensors inside them. They leave an instance of a plain class alone.
    """

    _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(inspect.get_annotations(cls))

    def __init__(self, *positional: Any, **named: Any) -> None:
        vars(self).update(zip(self._fields, positional, strict=False), **named)
        if vars(self).keys() - self._fields:
            raise TypeError(f"{type(self).__name__} has the fields {self._fields}, not {tuple(named)}.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable. Use replace({name}=...).")

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return type(self)(**vars(self) | changes)


class PassInputs(Opaque):
    """The data that a forward pass reads."""

    batch: PackedBatch
    # From the previous pipeline stage: the residual, then the deepstack features that are still to be added.
    incoming: Sequence[Tensor] = ()


class PassContext(Opaque):
    """How a forward pass runs. The defaults run the whole model on one rank, with no recomputation."""

    parallel: ParallelContext = NO_PARALLELISM
    layers: slice = slice(None)  # the text layers of this pipeline stage
    recompute: RecomputePolicy = RecomputePolicy()
    runner: Runner | None = None
    label_smoothing: float = 0.0
    needs_router_loads: bool = False  # for the balance loss
    records_routes: bool = False
    drops_unread_rows: bool = True  # The last layer may leave out the rows that the head does not read.
    prefill: Prefill | None = None  # where a pass over prompts stores their KV cache
    decode_cache: DecodeCache | None = None  # With it, each row is the next token of a sequence.
    tower_cache: TowerCache = TowerCache()

    def for_reference(self) -> "PassContext":
        """The context of a reference model's pass, which runs the same rows with no gradient."""
        return PassContext(
            self.parallel, self.layers, drops_unread_rows=self.drops_unread_rows, tower_cache=self.tower_cache
        )


class PassOutputs(Opaque):
    """What a forward pass returns. A pipeline stage before the last has no loss and no log-probabilities."""

    hidden: Tensor | None = None  # [rows, width], from `compute_hidden`
    loss: Tensor | None = None
    correct: Tensor | None = None  # how many labels had the largest logit
    log_probs: Tensor | None = None  # one for each label
    entropy: Tensor | None = None
    outgoing: Sequence[Tensor] = ()  # the next pipeline stage's `incoming`
    router_loads: Sequence[Tensor] = ()  # one for each MoE layer
    routes: Mapping[int, Tensor] = {}  # the experts that each token chose, by the index of the layer


class StockCall(Opaque):
    """What a pass remembers of a call with transformers' arguments."""

    padding: Padding
    cache: DynamicCache | None = None  # the KV cache to fill, from which transformers goes on decoding
    unfilled_cache: UnfilledCache | None = None  # what to return if there is none to fill
    keeps_hidden_states: bool = False
    placed_media: bool = False  # If so, decoding must know how far positions lag behind token counts.
    balance_top_k: int | None = None  # how many experts for each token transformers' balance loss counts


class Pass(Opaque):
    """What each level of a model hands to the next, under the keyword `PASS`."""

    batch: PackedBatch
    context: PassContext
    incoming: Sequence[Tensor] = ()
    # None in Tigon's own passes. The others check the model, which a user may have changed since the last.
    stock: StockCall | None = None
    wants_log_probs: bool = False  # in place of the loss
    temperature: float | None = None  # of the log-probabilities
    rotary_table: Tensor | None = None  # The text stack adds it for its layers.
    # The only rows that the caller reads. A text layer returns just those, and a stack may zero the others.
    read_rows: ops.Selection | None = None

    @property
    def padding(self) -> Padding:
        """The layout of the caller's tensors. In Tigon's own passes it is one row without padding."""
        if self.stock is None:
            return Padding(torch.Size([1, self.batch.boundaries.rows]), None)
        return self.stock.padding

    @property
    def cache(self) -> DynamicCache | None:
        """The KV cache of transformers that this pass fills."""
        return None if self.stock is None else self.stock.cache

    @property
    def fills_cache(self) -> bool:
        return self.cache is not None or self.context.prefill is not None


def compute_loss(model: Any, inputs: PassInputs, context: PassContext, num_items: int) -> PassOutputs:
    """Runs the model for its cross-entropy, which is summed over the labels and divided by `num_items`."""
    current = Pass(inputs.batch, context, inputs.incoming)
    return cast(PassOutputs, model(num_items_in_batch=num_items, **{PASS: current}))


def compute_log_probs(
    model: Any, inputs: PassInputs, context: PassContext, temperature: float | None = None
) -> PassOutputs:
    """Runs the model for the log-probabilities of the labels. With a temperature, the entropy comes too."""
    current = Pass(inputs.batch, context, inputs.incoming, wants_log_probs=True, temperature=temperature)
    return cast(PassOutputs, model(**{PASS: current}))


def compute_hidden(model: Any, inputs: PassInputs, context: PassContext) -> PassOutputs:
    """Runs the model without its head, for the final hidden states."""
    backbone = getattr(model, spec_of(model).backbone)
    stack = backbone(**{PASS: Pass(inputs.batch, context, inputs.incoming)})
    return cast(PassOutputs, stack.pass_outputs().replace(hidden=stack.last_hidden_state))
