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
class Subject:
    """What decides a model's layouts."""

    layers: int
    heads: int
    kv_heads: int
    experts: int = 0
    unsplittable: str | None = None  # Why its projections cannot be split, if so.
    unshardable: str | None = None  # Why every rank needs all of it, if so.
    width: int = 0
    injections: int = 0  # Layers that take deepstack features.
    recurrent_heads: int = 0  # The delta rule's key heads.
    reference: "Subject | None" = None  # A frozen model that runs beside it, in the same layout.


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    node: int = 1  # ranks in each
    pipeline: int = 1
    virtual: int = 1  # stages on each rank of a pipeline
    tensor: int = 1
    context: int = 1
    expert: int = 1
    shard: int = 1
    stage_layers: tuple[int | None, ...] = ()  # None stands for all the stages that are not given.

    @property
    def sharing(self) -> int:
        """The ranks that share each micro-batch's rows."""
        return self.context * self.tensor

    @property
    def data(self) -> int:
        """The micro-batches that start at once."""
        return self.ranks // (self.pipeline * self.sharing)

    @property
    def replicas(self) -> int:
        return self.data * self.context // self.shard

    @property
    def bank_shard(self) -> int:
        """Experts that are not split by expert parallelism follow the rest of their layer."""
        holders = self.ranks // (self.pipeline * self.expert)
        return 1 if self.shard == 1 else math.gcd(holders, -(-self.shard * self.tensor // self.expert))

    @property
    def bank_replicas(self) -> int:
        return self.ranks // (self.pipeline * self.expert * self.bank_shard)

    @property
    def experts_within_node(self) -> int:
        return math.gcd(self.expert, self.node)

    def stages(self, layers: int) -> list[range]:
        """Each one's layers. Stage s runs on the pipeline's rank s % pipeline."""
        given = self.stage_layers or (None,)
        counts = [count for count in given if count is not None]
        if None in given and (open_stages := self.pipeline * self.virtual - len(counts)) > 0:
            least, extra = divmod(layers - sum(counts), open_stages)
            # The ends also have the tower and the head, so the middle takes what is left over.
            skipped = (open_stages - extra) // 2
            at = given.index(None)
            counts[at:at] = [least + (skipped <= i < skipped + extra) for i in range(open_stages)]
        return [range(*ends) for ends in pairwise([0, *accumulate(counts)])]

    def named(self, *names: str) -> str:
        return " x ".join(f"{KEYS[name]} ({getattr(self, name)})" for name in names)

    def __str__(self) -> str:
        sizes = [f"{key}: {getattr(self, name)}" for name, key in KEYS.items() if getattr(self, name) > 1]
        return ", ".join(sizes) or "data_shard_size: 1"


def workable_layouts(asked: Layout, open_sizes: Collection[str], subject: Subject) -> list[Layout]:
    """With any value for the open sizes. If there is none, it refuses, and names the nearest that works."""
    layouts = [asked]
    for name in (name for name in KEYS if name in open_sizes):
        layouts = [
            replace(layout, **{name: size})  # type: ignore[arg-type]
            for layout in layouts
            for size in _sizes_for(name, layout, subject)
        ]
    if workable := [each for each in layouts if not any(_faults(each, subject))]:
        return workable
    nearest = _nearest(asked, subject)
    changes = [
        f"{key}: {getattr(nearest, n)}" for n, key in KEYS.items() if getattr(nearest, n) != getattr(asked, n)
    ]
    if asked.stage_layers != nearest.stage_layers:
        changes.append("pipeline_layers: auto")
    raise TigonError(f"{next(_faults(asked, subject))}. It would work with {', '.join(changes)}.")


def divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _sizes_for(name: str, layout: Layout, subject: Subject) -> Sequence[int]:
    """Those worth trying. Weights are sharded over a node or over all that hold them."""
    stage = max(1, layout.ranks // layout.pipeline)
    holders = max(1, stage // layout.tensor)
    if name == "pipeline":
        return [size for size in divisors(layout.ranks) if size <= subject.layers]
    if name == "virtual":
        most = subject.layers // layout.pipeline if layout.pipeline > 1 else 1
        return [size for size in _VIRTUAL_SIZES if size <= max(1, most)]
    if name == "shard":
        return sorted({1, math.gcd(holders, max(1, layout.node // layout.tensor)), holders})
    ranks, parts = {
        "tensor": (stage, subject.kv_heads),
        "context": (holders, max(1, subject.heads // layout.tensor)),
        "expert": (stage, subject.experts or 1),
    }[name]
    return divisors(math.gcd(ranks, parts))


def _nearest(asked: Layout, subject: Subject) -> Layout:
    def distance(other: Layout) -> tuple[int, float]:
        ratios = [getattr(other, name) / getattr(asked, name) for name in KEYS]
        return sum(ratio != 1 for ratio in ratios), sum(abs(math.log(ratio)) for ratio in ratios)

    def choices(name: str) -> list[int]:
        """Those on either side of what was asked, and 1."""
        size, sizes = getattr(asked, name), divisors(asked.ranks)
        if name == "virtual":
            return sorted({1, size, max(1, min(size, subject.layers // asked.pipeline))})
        return sorted(
            {1, *[each for each in sizes if each <= size][-4:], *[each for each in sizes if each > size][:1]}
        )

    candidates = [
        replace(asked, **dict(zip(KEYS, sizes, strict=True)), stage_layers=layers)
        for sizes in product(*map(choices, KEYS))
        for layers in (asked.stage_layers, ())
    ]
    return min((each for each in candidates if not any(_faults(each, subject))), key=distance)


def _faults(layout: Layout, subject: Subject) -> Iterator[str]:
    """Only the first is sure to make sense."""
    named = layout.named
    there_are = "there is 1 process" if layout.ranks == 1 else f"there are {layout.ranks} processes"
    if layout.ranks % (layout.pipeline * layout.sharing):
        used = (name for name in ("pipeline", "tensor", "context") if getattr(layout, name) > 1)
        yield f"{named(*used)} must divide the number of processes, and {there_are}"
    if layout.expert > 1 and not subject.experts:
        yield f"{named('expert')} needs experts, and the model has none"
    if (stage := layout.ranks // layout.pipeline) % layout.expert:
        each = f", which is {stage} for each stage" if layout.pipeline > 1 else ""
        yield f"{named('expert')} must divide the number of processes, and {there_are}{each}"
    if subject.experts % layout.expert:
        yield f"{named('expert')} must divide the model's {subject.experts} experts"
    if (holders := layout.data * layout.context) % layout.shard:
        yield f"{named('shard')} must divide the {holders} processes that hold the same weights"
    if subject.unshardable and any(getattr(layout, name) > 1 for name in KEYS if name != "context"):
        yield f"Every process needs the whole model, because {subject.unshardable}"
    yield from _splitting_faults(layout, subject, "the model")
    if layout.virtual > 1 and layout.pipeline == 1:
        yield f"{named('virtual')} needs a pipeline"
    if (count := layout.pipeline * layout.virtual) > subject.layers:
        yield f"{named('pipeline', 'virtual')} makes more stages than the model's {subject.layers} layers"
    stages = layout.stages(subject.layers) if layout.stage_layers else None
    if stages is not None and (len(stages) != count or not all(stages) or stages[-1].stop != subject.layers):
        yield f"pipeline_layers must give each of {count} stages at least one of the {subject.layers} layers"
    if subject.reference:
        yield from _splitting_faults(layout, subject.reference, "ref_model")
        yield from _pairing_faults(layout, subject, subject.reference)


def _splitting_faults(layout: Layout, subject: Subject, name: str) -> Iterator[str]:
    named = layout.named
    if layout.tensor > 1 and subject.unsplittable:
        yield f"{named('tensor')} cannot split {name}, because {subject.unsplittable}"
    if subject.kv_heads % layout.tensor:
        yield f"{named('tensor')} must divide {name}'s {subject.kv_heads} key heads"
    if subject.heads % layout.sharing or (
        subject.kv_heads % layout.sharing and layout.sharing % subject.kv_heads
    ):
        yield (
            f"{named('context', 'tensor')} must divide {name}'s {subject.heads} heads, and divide or be "
            f"a multiple of its {subject.kv_heads} key heads"
        )
    if subject.recurrent_heads % layout.sharing:
        yield f"{named('context', 'tensor')} must divide {name}'s {subject.recurrent_heads} linear key heads"


def _pairing_faults(layout: Layout, subject: Subject, reference: Subject) -> Iterator[str]:
    """The two models share each stage's range of layers and its messages, and the experts' addresses."""
    sizes = [
        ("pipeline", "layers", subject.layers, reference.layers),
        ("pipeline", "hidden size", subject.width, reference.width),
        ("pipeline", "deepstack features", subject.injections, reference.injections),
        ("expert", "experts", subject.experts, reference.experts or subject.experts),
    ]
    for name, what, ours, theirs in sizes:
        if getattr(layout, name) > 1 and ours != theirs:
            yield f"{layout.named(name)} needs the same {what} in the model ({ours}) and ref_model ({theirs})"
