"""The arithmetic of a GPU's profile, on traces and timings that are written out in the tests."""

from dataclasses import replace

import pytest
import torch

from support.families import FAMILIES, build
from tigon.errors import TigonError
from tigon.metrics.flops import Counts, FlopCounter
from tigon.models.trace_ranges import Part
from tigon.profile.advice import RunFacts, effective_experts, findings
from tigon.profile.breakdown import Observations, TimedStep
from tigon.profile.recorder import TracedStep
from tigon.profile.results import Batches, Memory, PartTime, StepProfile
from tigon.profile.roofline import Rates, Roofline
from tigon.profile.trace import Activity, Phase, TraceSummary, summarise_trace

MAIN, AUTOGRAD, UNKNOWN = 1, 2, 99
NODE = "autograd::engine::evaluate_function: X"
RATES = Rates(1e12, 1e12, "given")
GIB = 2**30


def host(name, start, end, thread=MAIN, kind="cpu_op", **args):
    return {"cat": kind, "name": name, "ts": start, "dur": end - start, "tid": thread, "args": args}


def mark(name, start, end, thread=MAIN):
    return host(name, start, end, thread, "user_annotation")


def flow_events(forward, backward):
    common = {"cat": "fwdbwd", "name": "fwdbwd", "id": forward}
    return [
        common | {"ph": "s", "ts": forward, "tid": MAIN},
        common | {"ph": "f", "ts": backward, "tid": AUTOGRAD},
    ]


def kernel(launched, start, end, thread=MAIN, name="kernel", **args):
    return [
        host("cudaLaunchKernel", launched, launched + 0.5, thread, "cuda_runtime", correlation=launched),
        host(
            name, start, end, 7, "gpu_memcpy" if "Memcpy" in name else "kernel", correlation=launched, **args
        ),
    ]


def memory(moment, address, size, thread=MAIN, device=1):
    args = {"Addr": address, "Bytes": size, "Device Type": device}
    return {"cat": "cpu_instant_event", "name": "[memory]", "ts": moment, "tid": thread, "args": args}


def test_kernels_belong_to_what_launched_them_however_late_they_run():
    events = [
        mark("step", 0, 100),
        mark("part: attention", 1, 10),
        host("_Attend", 2, 9),
        *kernel(3, 200, 210),
        memory(4, 1, 100),
        memory(5, 1, 9999, device=0),
        mark("part: experts", 11, 20),
        host("tigon::experts_forward", 12, 19, **{"External id": 5}),
        *kernel(13, 208, 230, UNKNOWN, **{"External id": 5}),
        *kernel(21, 220, 235, name="ncclDevKernel_AllGather"),
        *kernel(22, 190, 203, name="Memcpy HtoD (Pinned -> Device)"),
        host(NODE, 30, 60, AUTOGRAD),
        mark("part: experts", 32, 40, AUTOGRAD),
        *kernel(33, 240, 247, AUTOGRAD),
        memory(34, 2, 20, AUTOGRAD),
        memory(35, 3, 1, AUTOGRAD),
        memory(36, 3, -1, AUTOGRAD),
        host("_AttendBackward", 31, 58, AUTOGRAD),
        *flow_events(2, 31),
        *kernel(59, 250, 290, AUTOGRAD),
        memory(50, 4, 7, AUTOGRAD),
        memory(51, 2, -20, AUTOGRAD),
        memory(52, 1234, -5000, AUTOGRAD),
        host("tigon::adamw_step", 70, 80),
        *kernel(71, 290, 293),
    ]
    found = summarise_trace(events, on_gpu=True)
    assert {activity: round(seconds * 1e6) for activity, seconds in found.seconds.items()} == {
        (Part.ATTENTION, Phase.FORWARD): 10,
        (Part.ATTENTION, Phase.BACKWARD): 40,
        (Part.EXPERTS, Phase.FORWARD): 20,
        (Part.EXPERTS, Phase.RECOMPUTED): 7,
        (Part.COMMUNICATION, Phase.FORWARD): 5,
        (Part.TRANSFERS, Phase.FORWARD): 10,
        (Part.OPTIMIZER, Phase.FORWARD): 3,
    }
    assert found.at_peak == {"attention": 100, "experts": 20, "gradients": 7}
    assert found.recomputed_bytes == 20


def test_a_trace_without_kernels_is_refused():
    with pytest.raises(TigonError, match="saw no kernel"):
        summarise_trace([mark("step", 0, 9), host("aten::mm", 1, 2)], on_gpu=True)


@pytest.mark.parametrize(("work", "communication", "idle"), [(10, 3, 3), (5, 1, 0)])
def test_a_gpu_idles_for_what_its_kernels_leave_of_the_untraced_step(work, communication, idle):
    def count(tokens):
        return [Counts(tokens, [tokens])]

    seconds = {Activity(Part.MLP, Phase.FORWARD): 8.0, Activity(Part.COMMUNICATION, Phase.FORWARD): 3.0}
    traced = TracedStep(TraceSummary(seconds, 1000.0, [], {}, 0), {}, 0, 0)
    roofline = Roofline(RATES, FlopCounter(build("llama")), 0, False)
    # The traced step was twice as large as the timed one.
    parts = Observations(
        torch.device("cuda"), roofline, [TimedStep(2, work, count(50))], [(traced, count(100))]
    ).parts()
    found = [parts[part].seconds for part in (Part.DATA, Part.MLP, Part.COMMUNICATION, Part.IDLE)]
    assert found == pytest.approx([2, 4, communication, idle])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_flops_add_up(family):
    model, batch = build(family), Counts(5, [7, 30], [16] * ("vl" in family))
    count, text = FlopCounter(model), model.config.get_text_config()
    parts = count.by_part(batch)
    assert sum(parts.values()) == pytest.approx(count(batch)) and parts[Part.ATTENTION] > 0
    assert (Part.DELTA_RULE in parts, Part.EXPERTS in parts) == ("3_5" in family, "moe" in family)
    if "moe" not in family:
        rows = 37 * (text.num_hidden_layers - 1) + 5  # The last layer's MLP sees only the labelled rows.
        assert parts[Part.MLP] == rows * 6 * 3 * text.hidden_size * text.intermediate_size


def test_chance_is_not_skew():
    counts = torch.randint(64, (200, 512), generator=torch.Generator().manual_seed(0))
    assert min(effective_experts(row.bincount(minlength=64).tolist()) for row in counts) > 56


def advice(facts=None, *, free=40, tokens=16_384, padding=0.0, **seconds):
    parts = dict.fromkeys(Part, PartTime()) | {Part.MLP: PartTime(1.0, 0.7, 0.25, seconds.pop("repeated", 0))}
    parts |= {Part(name): PartTime(value) for name, value in seconds.items()}
    memory = Memory({"weights": 30 * GIB}, (30 + free) * GIB, GIB)
    profile = StepProfile({}, [], tokens, parts, RATES, memory, Batches(4, tokens, padding), {}, [])
    found = findings(profile, replace(RunFacts(True, batch_size=2, accumulation=4, workers=0), **facts or {}))
    return [(finding.cause, round(finding.estimated_speedup, 2)) for finding in found]


def test_findings_follow_from_the_profile():
    forced = {"checkpointing_fix": "Stop.", "bytes_to_keep": 16 * GIB}
    assert advice() == []
    assert advice(forced, repeated=0.2) == [("needless checkpointing", 1.25)]
    assert advice(forced, repeated=0.2, free=10) == [("excess checkpointing", 1.11)]
    assert advice(forced | {"is_tigon_train": False}, repeated=0.2, free=10) == [("large batch", 1.25)]
    assert advice(repeated=0.2) == [("large batch", 1.25)]
    assert advice(idle=1, tokens=256) == [("tiny batch", 1.6)]
    assert advice(idle=0.1, tokens=256) == []
    assert advice(idle=0.1, tokens=64) == [("tiny batch", 1.07)]
    assert advice(idle=1, tokens=256, free=1) == []
    assert advice({"disables_graphs": True}, idle=1) == [("no graphs", 2)]
    assert advice({"loader_seconds": 1.5}) == [("starved loader", 1.5)]
    assert advice({"loader_seconds": 0.1}, data=0.3) == []
    assert advice({"is_fused": False}, padding=0.5, other=0.25) == [
        ("padding", 1.67),
        ("stock kernels", 1.25),
    ]
    assert advice({"is_fp32": True}, communication=1) == [("fp32", 1.6), ("communication", 1.33)]
    assert advice({"forces_offload": True}, transfers=1) == [("forced offload", 2)]
