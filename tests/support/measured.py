"""Plans a benchmark's case as it ran when bench/results recorded it."""

from dataclasses import replace

from tigon.bench.planning import planned

# These bf16 runs have memory to spare for the projections' inputs, but were measured without saving them.
WITHOUT_SAVED_INPUTS = {"vl-dense", "llama-1b", "hybrid-27b"}


def choice_as_measured(case, cluster):
    size = len(case.workload.micro_batch)
    choice = planned(case, cluster, micro_batch_size=size).choice
    if case.fp8 or case.workload.name not in WITHOUT_SAVED_INPUTS:
        return choice
    return planned(
        case, replace(cluster, memory_budget=int(choice.peak_bytes) - 1), micro_batch_size=size
    ).choice
