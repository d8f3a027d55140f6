"""Random inputs for each operator, with the call to Tigon and the call to its plain form."""

import math
from functools import partial
from itertools import zip_longest

import torch

from tigon import ops

from . import plain
from .compare import Case
from .delta_cases import delta_case

EPS = 1e-3  # Large enough that leaving it out shows in fp32.
LORA_SCALE = 0.75


def normal(device, dtype, *shape, scale=1.0, mean=0.0):
    # Drawn on the CPU unless that is slow, so that a failure on a GPU can be studied without one.
    source = "cpu" if math.prod(shape) <= 2**22 else device
    return torch.empty(shape, device=source).normal_(mean, scale).to(device, dtype)


def _norm_parameters(device, dtype, width, bias):
    parameters = {"weight": normal(device, dtype, width, scale=0.3, mean=1.0)}
    return parameters | ({"bias": normal(device, dtype, width)} if bias else {})


def _factors(device, dtype, name, depth, width, rank, groups=1):
    if not rank:
        return {}
    return {
        f"a{name}": normal(device, dtype, groups * rank, depth, scale=depth**-0.5),
        f"b{name}": normal(device, dtype, width, groups * rank, scale=rank**-0.5),
    }


def _adapter(parameters, name):
    if f"a{name}" not in parameters:
        return None
    return ops.Adapter(parameters[f"a{name}"], parameters[f"b{name}"], LORA_SCALE)


def _projection(device, dtype, depth, widths, biases, ranks=()):
    parameters = {}
    for i, (width, rank) in enumerate(zip_longest(widths, ranks)):
        parameters[f"weight{i}"] = normal(device, dtype, width, depth, scale=depth**-0.5)
        if i in biases:
            parameters[f"bias{i}"] = normal(device, dtype, width)
        parameters |= _factors(device, dtype, i, depth, width, rank)
    return parameters


def _segments(parameters):
    count = sum(name.startswith("weight") for name in parameters)
    return [
        ops.Segment(parameters[f"weight{i}"], parameters.get(f"bias{i}"), _adapter(parameters, i))
        for i in range(count)
    ]


def _norm(weight, centered, bias):
    return ops.Norm(weight, EPS, "layer" if centered else "rms", bias)


def norm_from_one_case(device, dtype, rows, width):
    def ours(x, delta, weight):
        y, total = ops.add_norm(x, delta, ops.Norm(weight, EPS, "rms_from_one"))
        return {"y": y, "sum": total}

    def reference(x, delta, weight):
        return {"y": plain.rms_norm_from_one(x + delta, weight, EPS), "sum": x + delta}

    inputs = {name: normal(device, dtype, rows, width, mean=0.5) for name in ("x", "delta")}
    return Case(ours, reference, inputs | {"weight": normal(device, dtype, width, scale=0.3)}, ("weight",))


def norm_case(device, dtype, rows, width, *, centered=False, bias=False, adds=False):
    def ours(x, weight, bias=None, delta=None):
        if adds and centered:
            y, total = ops.add_norm(x, delta, _norm(weight, centered, bias))
        elif adds:
            y, total = ops.add_rms_norm(x, delta, weight, EPS)
        else:
            return {"y": ops.layer_norm(x, weight, bias, EPS) if centered else ops.rms_norm(x, weight, EPS)}
        return {"y": y, "sum": total}

    def reference(x, weight, bias=None, delta=None):
        if not adds:
            return {"y": plain.norm(x, weight, EPS, centered, bias)}
        total = x + delta
        return {"y": plain.norm(total, weight, EPS, centered, bias).to(delta.dtype), "sum": total}

    inputs = {"x": normal(device, dtype, rows, width, mean=0.5)}
    if adds:
        inputs["delta"] = normal(device, dtype, rows, width)
    parameters = _norm_parameters(device, dtype, width, bias)
    return Case(ours, reference, inputs | parameters, tuple(parameters))


def norm_linear_case(device, dtype, rows, depth, widths, *, centered=False, biases=(), ranks=()):
    def ours(x, weight, bias=None, **projection):
        y, stream = ops.norm_linear(x, _norm(weight, centered, bias), _segments(projection))
        return {"y": y, "stream": stream}

    def reference(x, weight, bias=None, **projection):
        y = plain.linear(plain.norm(x, weight, EPS, centered, bias), _segments(projection))
        return {"y": y, "stream": x.clone()}

    parameters = _norm_parameters(device, dtype, depth, centered)
    parameters |= _projection(device, dtype, depth, widths, biases, ranks)
    inputs = {"x": normal(device, dtype, rows, depth, mean=0.5)}
    return Case(ours, reference, inputs | parameters, tuple(parameters))


def _activation_input(device, dtype, rows, width, kind):
    return normal(device, dtype, rows, 2 * width if kind.endswith("glu") else width, scale=2.0)


def activation_case(device, dtype, rows, width, kind):
    return Case(
        lambda x: {"y": ops.activation(x, kind)},
        lambda x: {"y": plain.activation(x, kind)},
        {"x": _activation_input(device, dtype, rows, width, kind)},
    )


def scaled_activation_case(device, dtype, rows, width):
    return Case(
        lambda x, gates: {"y": ops.activation(x, "swiglu", gates.float())},
        lambda x, gates: {"y": plain.activation(x, "swiglu") * gates},
        {
            "x": _activation_input(device, dtype, rows, width, "swiglu"),
            "gates": normal(device, dtype, rows, 1),
        },
    )


def linear_case(device, dtype, rows, depth, widths, *, before="none", biases=(), adds=False, ranks=()):
    def call(linear, x, residual=None, **projection):
        return {"y": linear(x, _segments(projection), before=before, residual=residual)}

    inputs = {"x": _activation_input(device, dtype, rows, depth, before)}
    if adds:
        inputs["residual"] = normal(device, dtype, rows, sum(widths))
    parameters = _projection(device, dtype, depth, widths, biases, ranks)
    return Case(
        partial(call, ops.linear), partial(call, plain.linear), inputs | parameters, tuple(parameters)
    )


def mlp_case(device, dtype, rows, width, inner, kind, *, vision=False, rank=0, keep=ops.Keep.PRE_ACTIVATION):
    """A vision block has LayerNorm and biases."""

    def ours(x, weight, down, bias=None, down_bias=None, **up):
        how = _norm(weight, vision, bias)
        return {
            "y": ops.mlp(
                x, how, _segments(up), kind, ops.Segment(down, down_bias, _adapter(up, "_down")), keep
            )
        }

    def reference(x, weight, down, bias=None, down_bias=None, **up):
        wide = plain.linear(plain.norm(x, weight, EPS, vision, bias), _segments(up))
        last = ops.Segment(down, down_bias, _adapter(up, "_down"))
        return {"y": plain.linear(wide, [last], before=kind, residual=x)}

    widths = (inner, inner) if kind.endswith("glu") else (inner,)
    parameters = _norm_parameters(device, dtype, width, vision)
    parameters |= _projection(
        device, dtype, width, widths, range(len(widths)) if vision else (), [rank] * len(widths)
    )
    parameters |= _factors(device, dtype, "_down", inner, width, rank)
    parameters["down"] = normal(device, dtype, width, inner, scale=inner**-0.5)
    if vision:
        parameters["down_bias"] = normal(device, dtype, width)
    return Case(ours, reference, {"x": normal(device, dtype, rows, width)} | parameters, tuple(parameters))


def rope_settings(device, kind, tokens, size):
    """The positions, the frequencies and each frequency's axis."""
    half = size // 2
    if kind == "vision":
        frequencies = (1e4 ** -(torch.arange(0, half, 2) / half)).repeat(2)
        positions, axis = torch.randint(200, (2, tokens)), torch.arange(half) // (half // 2)
    else:
        frequencies = 5e6 ** -(torch.arange(half) / half)
        positions, axis = torch.randint(30_000, (3, tokens)), torch.arange(half) % 3
        axis[half * 15 // 16 :] = 0
    return positions.int().to(device), frequencies.to(device), axis.int().to(device)


def attention_case(
    device, dtype, lengths, heads, kv_heads, size, *, causal=True, rope=None, norms=False, scale=None
):
    tokens = sum(lengths)
    boundaries = ops.Boundaries.from_lengths(lengths).to(device)
    settings = rope and rope_settings(device, rope, tokens, size)

    def ours(q, k, v, q_norm=None, k_norm=None):
        rotation = rope and ops.Rotation(ops.rotary_table(*settings), q_norm, k_norm, EPS)
        qkv = torch.cat([q, k, v], 1).flatten(1)
        out = ops.attention(
            qkv, boundaries, heads=heads, kv_heads=kv_heads, causal=causal, rotation=rotation, scale=scale
        )
        return {"out": out}

    def reference(q, k, v, q_norm=None, k_norm=None):
        if rope:
            angle = plain.angles(*settings)
            q, k = plain.rotate(q, angle, q_norm, EPS), plain.rotate(k, angle, k_norm, EPS)
        return {"out": plain.attention(q, k, v.to(q.dtype), lengths, causal, scale or size**-0.5)}

    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    inputs = {name: normal(device, dtype, tokens, count, size) for name, count in counts.items()}
    names = ("q_norm", "k_norm") if norms else ()
    parameters = {name: normal(device, dtype, size, scale=0.3, mean=1.0) for name in names}
    return Case(ours, reference, inputs | parameters, names)


def gated_attention_case(device, dtype, lengths, heads, kv_heads, size, rotated):
    tokens, boundaries = sum(lengths), ops.Boundaries.from_lengths(lengths).to(device)
    settings = rope_settings(device, "text", tokens, rotated)

    def ours(q, gate, k, v, q_norm, k_norm):
        rotation = ops.Rotation(ops.rotary_table(*settings), q_norm, k_norm, EPS)
        qkv = torch.cat([torch.cat([q, gate], 2).flatten(1), k.flatten(1), v.flatten(1)], 1)
        options = {"heads": heads, "kv_heads": kv_heads, "rotation": rotation, "scale": size**-0.5}
        return {"out": ops.gated_attention(qkv, boundaries, **options)}

    def reference(q, gate, k, v, q_norm, k_norm):
        angle = plain.angles(*settings)
        q, k = (plain.rms_norm_from_one(x, weight, EPS) for x, weight in ((q, q_norm), (k, k_norm)))
        q, k = (torch.cat([plain.rotate(x[..., :rotated], angle), x[..., rotated:]], 2) for x in (q, k))
        return {"out": plain.attention(q, k, v, lengths, True, size**-0.5) * gate.flatten(1).sigmoid()}

    counts = {"q": heads, "gate": heads, "k": kv_heads, "v": kv_heads}
    inputs = {name: normal(device, dtype, tokens, count, size) for name, count in counts.items()}
    parameters = {name: normal(device, dtype, size, scale=0.3) for name in ("q_norm", "k_norm")}
    return Case(ours, reference, inputs | parameters, tuple(parameters))


def gather_case(device, dtype, rows, height, width, *, taps=None, adds=False):
    index = torch.randint(-1, height, (rows, taps) if taps else (rows,), dtype=torch.int32).to(device)
    weights = torch.rand(index.shape).to(device) if taps else None

    def call(gather_rows, table, base=None):
        return {"y": gather_rows(table, index, weights=weights, base=base)}

    inputs = {"table": normal(device, dtype, height, width)}
    if adds:
        inputs["base"] = normal(device, dtype, rows, width)
    return Case(partial(call, ops.gather_rows), partial(call, plain.gather_rows), inputs, ("table",))


def select_case(device, dtype, rows, height, width, *, adds=False):
    count = min(rows, height) * 3 // 4 + min(rows, height, 1)
    targets, sources = torch.randperm(rows)[:count], torch.randperm(height)[:count]
    index = torch.full((rows,), -1).index_put((targets,), sources).int().to(device)
    inverse = torch.full((height,), -1).index_put((sources,), targets).int().to(device)
    inputs = {"source": normal(device, dtype, height, width)}
    if adds:
        inputs["base"] = normal(device, dtype, rows, width)
    return Case(
        lambda source, base=None: {"y": ops.select_rows(source, ops.Selection(index, inverse), base)},
        lambda source, base=None: {"y": plain.gather_rows(source, index, base=base)},
        inputs,
    )


def route_case(device, dtype, tokens, experts, top_k, *, normalize=True, live=None, needs_load=True):
    count = None if live is None else torch.tensor(live, dtype=torch.int32, device=device)
    names = ops.Routing._fields[: 3 if needs_load else 2]

    def ours(logits):
        routing = ops.route(logits, top_k, normalize=normalize, live=count, needs_load=needs_load)
        return dict(zip(names, routing, strict=False))

    def reference(logits):
        routing = plain.route(logits, top_k, normalize, tokens if live is None else live)
        return dict(zip(names, routing, strict=False))

    return Case(ours, reference, {"logits": normal(device, dtype, tokens, experts, scale=2.0)})


def random_choices(tokens, experts, top_k, skew=0.0):
    """With a skew, the first experts get most of the tokens."""
    scores = torch.randn(tokens, experts) - skew * torch.arange(experts) / experts
    return scores.topk(top_k).indices.int()


def choices_of_sizes(sizes):
    """One choice for each token, shuffled, such that expert e gets sizes[e] tokens."""
    chosen = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return chosen[torch.randperm(len(chosen)), None].int()


def experts_case(device, dtype, chosen, experts, width, inner, *, adds=False, first_expert=0, ranks=(0, 0)):
    chosen = chosen.to(device)

    def call(function, x, weights, gate_up, down, residual=None, **factors):
        options = {"first_expert": first_expert, "adapters": (_adapter(factors, 0), _adapter(factors, 1))}
        return {"y": function(x, chosen, weights, gate_up, down, residual=residual, **options)}

    inputs = {
        "x": normal(device, dtype, len(chosen), width),
        "weights": torch.rand(chosen.shape).to(device) + 0.1,
    }
    parameters = {
        "gate_up": normal(device, dtype, experts, 2 * inner, width, scale=width**-0.5),
        "down": normal(device, dtype, experts, width, inner, scale=inner**-0.5),
        **_factors(device, dtype, 0, width, 2 * inner, ranks[0], experts),
        **_factors(device, dtype, 1, inner, width, ranks[1], experts),
    }
    inputs |= parameters
    if adds:
        inputs["residual"] = normal(device, dtype, len(chosen), width)
    return Case(partial(call, ops.experts), partial(call, plain.experts), inputs, tuple(parameters))


def random_labels(tokens, vocabulary, ignored=0.0):
    """Tokens at both ends of the vocabulary are among them."""
    labels = torch.randint(vocabulary, (tokens,))
    labels[:1], labels[-1:] = 0, vocabulary - 1
    labels[1:-1][torch.rand(max(tokens - 2, 0)) < ignored] = -100
    return labels


def head_inputs(device, dtype, tokens, width, vocabulary):
    return {
        "hidden": normal(device, dtype, tokens, width),
        "weight": normal(device, dtype, vocabulary, width, scale=2 * width**-0.5),
    }


def loss_case(device, dtype, labels, width, vocabulary, *, chunk_rows=None, rank=0, **options):
    targets, labels = ops.select_targets(labels, vocabulary).to(device), labels.to(device)

    def ours(hidden, weight, **factors):
        own = {"adapter": _adapter(factors, 0), "chunk_rows": chunk_rows}
        return {"loss": ops.linear_cross_entropy(hidden, weight, targets, **own, **options).loss}

    def reference(hidden, weight, **factors):
        return {"loss": plain.cross_entropy(hidden, weight, labels, adapter=_adapter(factors, 0), **options)}

    inputs = head_inputs(device, dtype, len(labels), width, vocabulary)
    return Case(ours, reference, inputs | _factors(device, dtype, 0, width, vocabulary, rank), ("weight",))


def log_probs_case(device, dtype, labels, width, vocabulary, *, temperature=1.0, chunk_rows=None):
    targets, labels = ops.select_targets(labels, vocabulary).to(device), labels.to(device)

    def ours(hidden, weight):
        results = ops.linear_log_probs(
            hidden, weight, targets, temperature=temperature, chunk_rows=chunk_rows
        )
        return results._asdict()

    def reference(hidden, weight):
        results = plain.log_probs(hidden, weight, labels, temperature)
        return dict(zip(("log_probs", "entropy"), results, strict=True))

    return Case(ours, reference, head_inputs(device, dtype, len(labels), width, vocabulary), ("weight",))


# One small case of each operator with all its options on, for what every operator must do.
SMALL = {
    "rms_norm": partial(norm_case, rows=37, width=72),
    "add_layer_norm": partial(norm_case, rows=37, width=72, centered=True, bias=True, adds=True),
    "norm_linear": partial(norm_linear_case, rows=37, depth=72, widths=(64, 24), centered=True, biases=[1]),
    "activation": partial(activation_case, rows=37, width=72, kind="swiglu"),
    "linear": partial(
        linear_case, rows=37, depth=72, widths=(64, 24), before="swiglu", biases=[0], adds=True
    ),
    "mlp": partial(mlp_case, rows=37, width=72, inner=40, kind="swiglu", vision=True),
    "attention": partial(
        attention_case, lengths=[20, 1, 16], heads=4, kv_heads=2, size=64, rope="text", norms=True
    ),
    "delta": partial(delta_case, lengths=[20, 1, 16]),
    "wide_delta": partial(delta_case, lengths=[66, 3], heads=(1, 2), sizes=(128, 128)),
    "gated_attention": partial(
        gated_attention_case, lengths=[20, 1, 16], heads=4, kv_heads=2, size=64, rotated=16
    ),
    "norm_from_one": partial(norm_from_one_case, rows=37, width=72),
    "scaled_activation": partial(scaled_activation_case, rows=37, width=72),
    "gather": partial(gather_case, rows=37, height=50, width=72, taps=4, adds=True),
    "select": partial(select_case, rows=37, height=50, width=72, adds=True),
    "route": partial(route_case, tokens=37, experts=8, top_k=2, live=30),
    "experts": lambda *where: experts_case(*where, choices_of_sizes([5, 0, 17, 0]), 4, 72, 40, adds=True),
    "fused_experts": lambda *where: experts_case(*where, choices_of_sizes([5, 0, 17, 0]), 4, 72, 64),
    "expert_lora": lambda *where: experts_case(*where, choices_of_sizes([5, 0, 17]), 3, 72, 64, ranks=(8, 4)),
    "linear_lora": partial(linear_case, rows=37, depth=72, widths=(64, 24, 8), ranks=(8, 0, 3)),
    "loss_lora": lambda *where: loss_case(*where, random_labels(37, 203, 0.2), 72, 203, chunk_rows=8, rank=4),
    "loss": lambda *where: loss_case(*where, random_labels(37, 203, 0.2), 72, 203),
    "chunked_loss": lambda *where: loss_case(*where, random_labels(37, 203, 0.2), 72, 203, chunk_rows=8),
    "log_probs": lambda *where: log_probs_case(*where, random_labels(37, 203, 0.2), 72, 203, chunk_rows=8),
}
