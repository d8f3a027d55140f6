"""How a job's ranks divide the work, and which divisions a model allows."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product

from tigon.errors import TigonError

KEYS = {
    "pipeline": "pipeline_parallel_size",
    "virtual": "virtual_pipeline_size",
    "tensor": "tensor_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_parallel_size",
    "shard": "data_shard_size",
}
_VIRTUAL_SIZES = (1, 2, 3, 4, 6, 8, 12)


@dataclass(frozen=True)
class LayoutConstraints:
    """The facts about a model that decide which layouts it allows."""

    layers: int
    heads: int
    kv_heads: int
    experts: int = 0
    unsplittable: str | None = None  # Why tensor parallelism cannot split it, if it cannot.
    unshardable: str | None = None  # Why every rank needs all of its weights, if they do.
    hidden_size: int = 0
    deepstack_layers: int = 0  # The layers that take deepstack features.
    linear_key_heads: int = 0  # The delta rule's key heads.
    reference: "LayoutConstraints | None" = None  # A frozen model that runs beside it, in the same layout.


@dataclass(frozen=True)
class Layout:
    """The size of each kind of parallelism. The ranks that they leave over are data parallel."""

    ranks: int = 1
    node: int = 1  # The ranks in each node.
    pipeline: int = 1
    virtual: int = 1  # The stages on each rank of a pipeline.
    tensor: int = 1
    context: int = 1
    expert: int = 1
    shard: int = 1  # The ranks that FSDP shards each weight over.
    # The number of layers in each stage. None stands for all the stages that are not given.
    stage_layers: tuple[int | None, ...] = ()

    @property
    def sequence_ranks(self) -> int:
        """The number of ranks that split each micro-batch's rows."""
        return self.context * self.tensor

    @property
    def data(self) -> int:
        """The data-parallel size: the number of micro-batches that start at once."""
        return self.ranks // (self.pipeline * self.sequence_ranks)

    @property
    def replicas(self) -> int:
        """The number of ranks that hold the same shard of a dense weight."""
        return self.data * self.context // self.shard

    @property
    def expert_shard(self) -> int:
        """The number of ranks that FSDP shards expert weights over, under expert parallelism."""
        holders = self.ranks // (self.pipeline * self.expert)
        return 1 if self.shard == 1 else math.gcd(holders, -(-self.shard * self.tensor // self.expert))

    @property
    def expert_replicas(self) -> int:
        """The number of ranks that hold the same shard of the expert weights."""
        return self.ranks // (self.pipeline * self.expert * self.expert_shard)

    @property
    def experts_within_node(self) -> int:
        """The number of ranks of an expert-parallel group that share a node."""
        return math.gcd(self.expert, self.node)

    def stages(self, layers: int) -> list[range]:
        """The layers of each pipeline stage. Stage s runs on the pipeline's rank s % pipeline."""
        given = self.stage_layers or (None,)
        counts = [count for count in given if count is not None]
        if None in given and (open_stages := self.pipeline * self.virtual - len(counts)) > 0:
            least, extra = divmod(layers - sum(counts), open_stages)
            # The first and last stage also run the tower and the head, so the middle ones get the extras.
            skipped = (open_stages - extra) // 2
            at = given.index(None)
            counts[at:at] = [least + (skipped <= i < skipped + extra) for i in range(open_stages)]
        return [range(*ends) for ends in pairwise([0, *accumulate(counts)])]

    def named(self, *names: str) -> str:
        """These sizes with their config keys, for a message."""
        return " x ".join(f"{KEYS[name]} ({getattr(self, name)})" for name in names)

    def __str__(self) -> str:
        sizes = [f"{key}: {getattr(self, name)}" for name, key in KEYS.items() if getattr(self, name) > 1]
        return ", ".join(sizes) or "data_shard_size: 1"


def valid_layouts(asked: Layout, open_sizes: Collection[str], model: LayoutConstraints) -> list[Layout]:
    """All layouts that the model allows and that differ from `asked` only in the `open_sizes`.

    If there is none, it raises an error that names the nearest layout that works.
    """
    layouts = [asked]
    for name in (name for name in KEYS if name in open_sizes):
        layouts = [
            replace(layout, **{name: size})  # type: ignore[arg-type]
            for layout in layouts
            for size in _sizes_for(name, layout, model)
        ]
    if workable := [each for each in layouts if not any(_violations(each, model))]:
        return workable
    nearest = _nearest(asked, model)
    changes = [
        f"{key}: {getattr(nearest, n)}" for n, key in KEYS.items() if getattr(nearest, n) != getattr(asked, n)
    ]
    if asked.stage_layers != nearest.stage_layers:
        changes.append("pipeline_layers: auto")
    raise TigonError(f"{next(_violations(asked, model))}. It would work with {', '.join(changes)}.")


def divisors(number: int) -> list[int]:
    """The divisors of a number, in ascending order."""
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _sizes_for(name: str, layout: Layout, model: LayoutConstraints) -> Sequence[int]:
    """The values of one size that are worth trying. FSDP shards over a node or over all replicas."""
    stage = max(1, layout.ranks // layout.pipeline)
    holders = max(1, stage // layout.tensor)
    if name == "pipeline":
        return [size for size in divisors(layout.ranks) if size <= model.layers]
    if name == "virtual":
        most = model.layers // layout.pipeline if layout.pipeline > 1 else 1
        return [size for size in _VIRTUAL_SIZES if size <= max(1, most)]
    if name == "shard":
        return sorted({1, math.gcd(holders, max(1, layout.node // layout.tensor)), holders})
    ranks, parts = {
        "tensor": (stage, model.kv_heads),
        "context": (holders, max(1, model.heads // layout.tensor)),
        "expert": (stage, model.experts or 1),
    }[name]
    return divisors(math.gcd(ranks, parts))


def _nearest(asked: Layout, model: LayoutConstraints) -> Layout:
    def distance(other: Layout) -> tuple[int, float]:
        ratios = [getattr(other, name) / getattr(asked, name) for name in KEYS]
        return sum(ratio != 1 for ratio in ratios), sum(abs(math.log(ratio)) for ratio in ratios)

    def choices(name: str) -> list[int]:
        """The sizes on either side of what was asked, and 1."""
        size, sizes = getattr(asked, name), divisors(asked.ranks)
        if name == "virtual":
            return sorted({1, size, max(1, min(size, model.layers // asked.pipeline))})
        return sorted(
            {1, *[each for each in sizes if each <= size][-4:], *[each for each in sizes if each > size][:1]}
        )

    candidates = [
        replace(asked, **dict(zip(KEYS, sizes, strict=True)), stage_layers=layers)
        for sizes in product(*map(choices, KEYS))
        for layers in (asked.stage_layers, ())
    ]
    return min((each for each in candidates if not any(_violations(each, model))), key=distance)


def _violations(layout: Layout, model: LayoutConstraints) -> Iterator[str]:
    """Yields why the model does not allow the layout. A later reason may just follow from the first."""
    named = layout.named
    there_are = "there is 1 process" if layout.ranks == 1 else f"there are {layout.ranks} processes"
    if layout.ranks % (layout.pipeline * layout.sequence_ranks):
        used = (name for name in ("pipeline", "tensor", "context") if getattr(layout, name) > 1)
        yield f"{named(*used)} must divide the number of processes, and {there_are}"
    if layout.expert > 1 and not model.experts:
        yield f"{named('expert')} needs experts, and the model has none"
    if (stage := layout.ranks // layout.pipeline) % layout.expert:
        each = f", which is {stage} for each stage" if layout.pipeline > 1 else ""
        yield f"{named('expert')} must divide the number of processes, and {there_are}{each}"
    if model.experts % layout.expert:
        yield f"{named('expert')} must divide the model's {model.experts} experts"
    if (holders := layout.data * layout.context) % layout.shard:
        yield f"{named('shard')} must divide the {holders} processes that hold the same weights"
    if model.unshardable and any(getattr(layout, name) > 1 for name in KEYS if name != "context"):
        yield f"Every process needs the whole model, because {model.unshardable}"
    yield from _split_violations(layout, model, "the model")
    if layout.virtual > 1 and layout.pipeline == 1:
        yield f"{named('virtual')} needs a pipeline"
    if (count := layout.pipeline * layout.virtual) > model.layers:
        yield f"{named('pipeline', 'virtual')} makes more stages than the model's {model.layers} layers"
    stages = layout.stages(model.layers) if layout.stage_layers else None
    if stages is not None and (len(stages) != count or not all(stages) or stages[-1].stop != model.layers):
        yield f"pipeline_layers must give each of {count} stages at least one of the {model.layers} layers"
    if model.reference:
        yield from _split_violations(layout, model.reference, "ref_model")
        yield from _reference_violations(layout, model, model.reference)


def _split_violations(layout: Layout, model: LayoutConstraints, name: str) -> Iterator[str]:
    named = layout.named
    if layout.tensor > 1 and model.unsplittable:
        yield f"{named('tensor')} cannot split {name}, because {model.unsplittable}"
    if model.kv_heads % layout.tensor:
        yield f"{named('tensor')} must divide {name}'s {model.kv_heads} key heads"
    if model.heads % layout.sequence_ranks or (
        model.kv_heads % layout.sequence_ranks and layout.sequence_ranks % model.kv_heads
    ):
        yield (
            f"{named('context', 'tensor')} must divide {name}'s {model.heads} heads, and divide or be "
            f"a multiple of its {model.kv_heads} key heads"
        )
    if model.linear_key_heads % layout.sequence_ranks:
        yield f"{named('context', 'tensor')} must divide {name}'s {model.linear_key_heads} linear key heads"


def _reference_violations(
    layout: Layout, model: LayoutConstraints, reference: LayoutConstraints
) -> Iterator[str]:
    """The two models share each stage's range of layers, its messages, and the token dispatch."""
    sizes = [
        ("pipeline", "layers", model.layers, reference.layers),
        ("pipeline", "hidden size", model.hidden_size, reference.hidden_size),
        ("pipeline", "deepstack features", model.deepstack_layers, reference.deepstack_layers),
        ("expert", "experts", model.experts, reference.experts or model.experts),
    ]
    for name, what, ours, theirs in sizes:
        if getattr(layout, name) > 1 and ours != theirs:
            yield f"{layout.named(name)} needs the same {what} in the model ({ours}) and ref_model ({theirs})"
