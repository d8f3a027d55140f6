"""Completes prompts by continuous batching.

Each prompt is prefilled once into a prompt slot of the KV cache, which all its completions share. Each
completion then takes a slot of the decode batch, and when one ends, the next takes its slot at once.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from tigon.errors import TigonError
from tigon.generate.decode_batch import CudaResources, DecodeBatch, OnToken, ReadySequence, stack_routes
from tigon.generate.requests import Completion, GenerationParams, Prompt
from tigon.models.batch import IGNORED_LABEL, PackedBatch, Sample, pack_samples
from tigon.models.decode_cache import DecodeCache, Prefill, SequenceLimits
from tigon.models.families import spec_of
from tigon.models.parallel_context import NO_PARALLELISM, ParallelContext
from tigon.models.passes import PassContext, PassInputs, compute_hidden
from tigon.models.prefixes import pack_with_frame_keys
from tigon.models.tower_cache import TowerCache
from tigon.ops.library import kernel_path
from tigon.plan.cluster import available_memory
from tigon.plan.decoding import PREFILL_TOKENS, DecodePlan, DecodeRequest, plan_decoding
from tigon.plan.shapes import model_shape
from tigon.runtime import heartbeat

# Takes the prompt's index, the completion's index in its group, and the completion.
OnFinished = Callable[[int, int, Completion], None]


class DecodeGroup:
    """The ranks that exchange tokens while they decode, and so must run every forward pass together.

    This base class is a rank that decodes alone.
    """

    expert_ranks = 1
    can_capture = True  # Whether a CUDA graph can hold the group's collectives.

    def all_max(self, *numbers: int) -> Sequence[int]:
        """Returns the maximum of each number over the ranks."""
        return numbers

    def parallel_context(self, max_tokens: int) -> ParallelContext:
        """Returns the context for a pass in which no rank has more than `max_tokens` tokens."""
        return NO_PARALLELISM


class DecodeStats(NamedTuple):
    """What one call of `Decoder.generate` used."""

    slots: int = 0
    steps: int = 0
    prefills: int = 0


class _ScheduledPrompt(NamedTuple):
    prompt_index: int
    prompt_slot: int
    cache_start: int


class Decoder:
    """Generates tokens with an accelerated model.

    The model's weights must be gathered while this runs, apart from those of experts that `group` reaches.
    `borrow_memory` opens a context in which more device memory is free. It is entered only if the decode
    batch would otherwise have fewer slots than it can use.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        group: DecodeGroup | None = None,
        borrow_memory: Callable[[], AbstractContextManager[object]] = nullcontext,
        cuda_graphs: bool = True,
        tower_cache: TowerCache | None = None,
    ) -> None:
        self._tower_cache = tower_cache or TowerCache()
        self._model, self._device, self._dtype, self._borrow_memory = model, device, dtype, borrow_memory
        self._dims = spec_of(model).dims(model.config)
        self._group = group or DecodeGroup()
        self._cuda = CudaResources(device) if device.type == "cuda" else None
        self._cuda_graphs = cuda_graphs and self._group.can_capture
        self._shape = model_shape(model, is_fp32=dtype == torch.float32, kernel_path=kernel_path(device))
        self.stats = DecodeStats()  # These are from the latest call.

    def generate(
        self,
        prompts: Sequence[Prompt],
        params: GenerationParams,
        on_finished: OnFinished | None = None,
        on_token: OnToken | None = None,
    ) -> list[list[Completion]]:
        """Returns each prompt's group of completions.

        `on_token` is called as each token but a completion's last is decoded, and `on_finished` at the last.
        """
        lengths = [len(prompt.sample.input_ids) for prompt in prompts]
        if min(lengths, default=2) < 2:
            raise TigonError("A prompt needs at least two tokens.")
        if not self._dims.experts:
            params = replace(params, records_routes=False)
        count, tokens, longest = self._group.all_max(len(prompts), sum(lengths), max(lengths, default=0))
        if not count:
            return []
        request = DecodeRequest(
            prompts=count,
            generations=params.generations,
            prompt_tokens=tokens,
            max_prompt_tokens=longest,
            max_new_tokens=params.max_new_tokens,
            max_rows=params.max_slots,
            prefill_tokens=PREFILL_TOKENS,
            expert_ranks=self._group.expert_ranks,
        )
        lacks_memory = self._plan(request, params).rows < min(params.max_slots, count * params.generations)
        groups: list[dict[int, Completion]] = [{} for _ in prompts]
        with self._borrow_memory() if lacks_memory else nullcontext(), torch.no_grad():
            for sequence, completion in self._run(prompts, params, request, on_token):
                groups[sequence.prompt_index][sequence.index_in_group] = completion
                if on_finished:
                    on_finished(sequence.prompt_index, sequence.index_in_group, completion)
        return [[group[index] for index in range(params.generations)] for group in groups]

    def _plan(self, request: DecodeRequest, params: GenerationParams) -> DecodePlan:
        """Sizes the batch and the KV cache for the rank with the least free memory, so all ranks agree."""
        budget = available_memory(self._device)
        if params.repetition_penalty != 1:  # It holds the logits in fp32 too.
            budget -= 4 * self._dims.vocab_size * min(request.max_rows, request.prompts * request.generations)
        (negated_budget,) = self._group.all_max(-max(0, budget))
        return plan_decoding(self._shape, request, -negated_budget)

    def _run(
        self,
        prompts: Sequence[Prompt],
        params: GenerationParams,
        request: DecodeRequest,
        on_token: OnToken | None,
    ) -> Iterator[tuple[ReadySequence, Completion]]:
        """The scheduling loop: it prefills while slots would go unused, and otherwise runs a decode step."""
        slots, prompt_slots, _ = self._plan(request, params)
        queue = _PromptQueue(prompts, prompt_slots, request)
        cache_rows = queue.cache_rows + slots * params.max_new_tokens
        longest = request.max_prompt_tokens
        limits = SequenceLimits(longest + params.max_new_tokens, longest, params.generations)
        cache = DecodeCache(self._model, slots, prompt_slots, cache_rows, limits, self._dtype, self._device)
        parallel = self._group.parallel_context(slots)
        batch = DecodeBatch(
            self._model, cache, queue.cache_rows, params, parallel, self._cuda, self._cuda_graphs, longest
        )
        ready: deque[ReadySequence] = deque()
        prefills = 0
        try:
            while True:
                scheduled = queue.schedule() if len(ready) < batch.free_slots else []
                local_tokens = sum(len(prompts[each.prompt_index].sample.input_ids) for each in scheduled)
                has_work = bool(scheduled or ready or not batch.is_idle)
                prefill_tokens, any_has_work = self._group.all_max(local_tokens, has_work)
                if not any_has_work:
                    break
                heartbeat.beat()
                if prefill_tokens:
                    prefill_parallel = self._group.parallel_context(prefill_tokens)
                    ready += self._prefill(prompts, scheduled, params, cache, prefill_parallel)
                    prefills += 1
                    continue
                batch.admit([ready.popleft() for _ in range(min(batch.free_slots, len(ready)))])
                batch.step()
                for sequence, completion in batch.pop_finished(on_token):
                    queue.release(sequence.prompt_slot)
                    yield sequence, completion
        finally:
            if self._cuda:  # A step is still queued, and its graph is about to be freed.
                torch.cuda.current_stream(self._device).synchronize()
        self.stats = DecodeStats(slots, batch.steps, prefills)

    def _prefill(
        self,
        prompts: Sequence[Prompt],
        scheduled: Sequence[_ScheduledPrompt],
        params: GenerationParams,
        cache: DecodeCache,
        parallel: ParallelContext,
    ) -> list[ReadySequence]:
        """Fills the KV cache of the scheduled prompts in one packed pass, and returns all their sequences."""
        samples = [prompts[each.prompt_index].sample for each in scheduled]
        # A rank with no prompt runs a dummy one, because its experts must still process the others' tokens.
        prefixes = [_prefix(sample) for sample in samples or [Sample(*torch.zeros(2, 2, dtype=torch.int64))]]
        pack = pack_with_frame_keys if self._tower_cache.is_keeping else pack_samples
        batch = pack(prefixes, self._model.config, pins=bool(self._cuda))
        inputs, lengths, prefill = PassInputs(self._upload(batch)), list(batch.sample_lengths), None
        if scheduled:
            pairs = zip(scheduled, lengths, strict=True)
            rows = torch.cat([torch.arange(each.cache_start, each.cache_start + n) for each, n in pairs])
            indices = rows, torch.tensor([each.prompt_slot for each in scheduled])
            prefill = Prefill(cache, *(each.to(self._device, non_blocking=True) for each in indices))
        context = PassContext(
            parallel=parallel,
            prefill=prefill,
            records_routes=params.records_routes,
            tower_cache=self._tower_cache,
        )
        routes: Sequence[Any] = [None] * len(lengths)
        if by_layer := compute_hidden(self._model, inputs, context).routes:
            routes = stack_routes(by_layer, self._dims.layers).short().cpu().split(lengths)

        sequences = []
        next_positions = (int(each.max()) + 1 for each in batch.positions.split(lengths, 1))
        for (index, slot, start), sample, length, position, prefix_routes in zip(
            scheduled, samples, lengths, next_positions, routes, strict=False
        ):
            for number in range(params.generations):
                seed = np.random.SeedSequence((*prompts[index].seed, number)).generate_state(2).view(np.int32)
                sequences.append(
                    ReadySequence(
                        index,
                        number,
                        slot,
                        start,
                        length,
                        sample.input_ids,
                        position,
                        seed.tolist(),
                        prefix_routes,
                    )
                )
        return sequences

    def _upload(self, batch: PackedBatch) -> PackedBatch:
        """Copies a batch to the device, while the previous prefill is still running."""
        if self._cuda is None:
            return batch
        stream, copy_stream = torch.cuda.current_stream(self._device), self._cuda.copy_stream
        with torch.cuda.stream(copy_stream):
            batch = batch.to(self._device)
        stream.wait_stream(copy_stream)
        batch.record_stream(stream)
        return batch


class _PromptQueue:
    """The prompts that wait for a prompt slot. A slot is freed when its prompt's last completion ends."""

    def __init__(self, prompts: Sequence[Prompt], prompt_slots: int, request: DecodeRequest) -> None:
        self._lengths = [len(prompt.sample.input_ids) for prompt in prompts]
        # A slot that is reused must be able to hold any prompt.
        is_reused = prompt_slots != request.prompts
        sizes = [request.max_prompt_tokens] * prompt_slots if is_reused else self._lengths
        *self._cache_starts, self.cache_rows = accumulate(sizes, initial=0)
        self._waiting, self._free_slots = deque(range(len(prompts))), deque(range(prompt_slots))
        self._generations = request.generations
        self._unfinished: dict[int, int] = {}

    def schedule(self) -> list[_ScheduledPrompt]:
        """Assigns slots to as many waiting prompts as one prefill can take."""
        scheduled: list[_ScheduledPrompt] = []
        tokens = 0
        while self._waiting and self._free_slots:
            tokens += self._lengths[self._waiting[0]]
            if scheduled and tokens > PREFILL_TOKENS:
                break
            slot = self._free_slots.popleft()
            self._unfinished[slot] = self._generations
            scheduled.append(_ScheduledPrompt(self._waiting.popleft(), slot, self._cache_starts[slot]))
        return scheduled

    def release(self, slot: int) -> None:
        """Notes that one completion of the slot's prompt has ended."""
        self._unfinished[slot] -= 1
        if not self._unfinished[slot]:
            self._free_slots.append(slot)


def _prefix(sample: Sample) -> Sample:
    """Returns a prompt without its last token, which each completion runs as its first decode step."""
    ids = sample.input_ids[:-1]
    return replace(sample, input_ids=ids, labels=torch.full_like(ids, IGNORED_LABEL), weights=None)
