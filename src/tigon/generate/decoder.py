"""Completes prompts. Each is encoded once for its whole group, and a row that ends is filled at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from tigon.errors import TigonError
from tigon.generate.decode_batch import Rows, Start, Streams, stacked_routes
from tigon.generate.requests import Completion, Decoding, Prompt
from tigon.models.batch import IGNORED_LABEL, Sample, pack_samples
from tigon.models.decode_cache import DecodeCache, Prefill
from tigon.models.parallel_context import NO_PARALLELISM, ParallelContext
from tigon.models.passes import PassContext, PassInputs, compute_hidden
from tigon.ops.library import kernel_path
from tigon.plan.cluster import room_on
from tigon.plan.decoding import PREFILL_TOKENS, DecodeRequest, plan_decoding
from tigon.plan.shapes import model_shape, text_of
from tigon.runtime import heartbeat

Finished = Callable[[int, int, Completion], None]  # with its prompt's index, and its own in the group


class DecodeGroup:
    """The ranks that trade tokens while they decode, and so must take every pass together. Here, none."""

    expert_ranks = 1
    can_replay = True

    def most(self, *numbers: int) -> Sequence[int]:
        return numbers

    def peers(self, rows: int) -> ParallelContext:
        """For a pass in which no rank has more."""
        return NO_PARALLELISM


class Usage(NamedTuple):
    rows: int = 0
    steps: int = 0
    prefills: int = 0


class Decoder:
    """`model` is accelerated, and its weights must be whole whenever this runs, but for the experts'.

    Inside `lend`, more memory is free. It is entered only if the rows would be fewer without.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        company: DecodeGroup | None = None,
        lend: Callable[[], AbstractContextManager[object]] = nullcontext,
        replays: bool = True,
    ) -> None:
        self._model, self._device, self._dtype, self._lend = model, device, dtype, lend
        self._company = company or DecodeGroup()
        self._streams = Streams(device) if device.type == "cuda" else None
        self._replays = replays and self._company.can_replay
        on_hopper = kernel_path(device) == "hopper"
        self._shape = model_shape(model, is_fp32=dtype == torch.float32, on_hopper=on_hopper)
        self.usage = Usage()  # of the latest call

    def generate(
        self, prompts: Sequence[Prompt], how: Decoding, finished: Finished | None = None
    ) -> list[list[Completion]]:
        """Each prompt's group. `finished` hears of each completion as soon as it ends."""
        lengths = [len(prompt.sample.input_ids) for prompt in prompts]
        if min(lengths, default=2) < 2:
            raise TigonError("A prompt needs at least two tokens.")
        if not getattr(self._model.config.get_text_config(), "num_experts", 0):
            how = replace(how, records_routes=False)
        count, tokens, longest = self._company.most(len(prompts), sum(lengths), max(lengths, default=0))
        if not count:
            return []
        ranks = self._company.expert_ranks
        demand = DecodeRequest(
            count, how.generations, tokens, longest, how.max_new_tokens, how.most_rows, PREFILL_TOKENS, ranks
        )
        is_short = self._size(demand)[0] < min(how.most_rows, count * how.generations)
        groups: list[dict[int, Completion]] = [{} for _ in prompts]
        with self._lend() if is_short else nullcontext(), torch.no_grad():
            for start, completion in self._completions(prompts, how, demand):
                groups[start.prompt][start.number] = completion
                if finished:
                    finished(start.prompt, start.number, completion)
        return [[group[number] for number in range(how.generations)] for group in groups]

    def _size(self, demand: DecodeRequest) -> Sequence[int]:
        """Rows and places, the same on all ranks."""
        (lack,) = self._company.most(-max(0, room_on(self._device)))
        plan = plan_decoding(self._shape, demand, -lack)
        return plan.rows, plan.prompt_slots

    def _completions(
        self, prompts: Sequence[Prompt], how: Decoding, demand: DecodeRequest
    ) -> Iterator[tuple[Start, Completion]]:
        count, places = self._size(demand)
        queue = _Queue(prompts, how.generations, places, demand)
        tokens, longest = (
            queue.cache_rows + count * how.max_new_tokens,
            demand.max_prompt_tokens + how.max_new_tokens,
        )
        pasts = DecodeCache(self._model, count, places, tokens, longest, self._dtype, self._device)
        peers = self._company.peers(count)
        rows = Rows(self._model, pasts, queue.cache_rows, how, peers, self._streams, self._replays)
        ready: deque[Start] = deque()
        prefills = 0
        while True:
            taken = queue.take() if len(ready) < rows.free else []
            own = sum(len(prompts[each.prompt].sample.input_ids) for each in taken)
            most, is_busy = self._company.most(own, bool(taken or ready or not rows.is_idle))
            if not is_busy:
                break
            heartbeat.beat()
            if most:
                ready += self._prefill(prompts, taken, how, pasts, self._company.peers(most))
                prefills += 1
                continue
            rows.begin([ready.popleft() for _ in range(min(rows.free, len(ready)))])
            rows.step()
            for start, completion in rows.finished():
                queue.release(start.place)
                yield start, completion
        if self._streams:  # A step is still queued, and its graph is about to go.
            torch.cuda.current_stream(self._device).synchronize()
        self.usage = Usage(count, rows.steps, prefills)

    def _prefill(
        self,
        prompts: Sequence[Prompt],
        taken: Sequence["_Placed"],
        how: Decoding,
        pasts: DecodeCache,
        peers: ParallelContext,
    ) -> list[Start]:
        """A rank with no prompt still serves the others' tokens."""
        samples = [prompts[each.prompt].sample for each in taken]
        openings = [_opening(sample) for sample in samples or [Sample(*torch.zeros(2, 2, dtype=torch.int64))]]
        batch = pack_samples(openings, self._model.config)
        inputs, lengths, prefill = PassInputs(batch.to(self._device)), list(batch.sample_lengths), None
        if taken:
            spans = [torch.arange(each.start, each.start + n) for each, n in zip(taken, lengths, strict=True)]
            indices = torch.cat(spans), torch.tensor([each.place for each in taken])
            prefill = Prefill(pasts, *(each.to(self._device, non_blocking=True) for each in indices))
        context = PassContext(peers, prefill=prefill, records_routes=how.records_routes)
        by_layer = compute_hidden(self._model, inputs, context).routes
        routes: Sequence[Any] = [None] * len(lengths)
        if by_layer:
            routes = stacked_routes(by_layer, len(text_of(self._model).layers)).short().cpu().split(lengths)

        starts = []
        ends = (int(each.max()) + 1 for each in batch.positions.split(lengths, 1))
        for (index, place, first), sample, length, position, chosen in zip(
            taken, samples, lengths, ends, routes, strict=False
        ):
            for number in range(how.generations):
                seed = np.random.SeedSequence((*prompts[index].seed, number)).generate_state(2).view(np.int32)
                token = int(sample.input_ids[-1])
                starts.append(
                    Start(index, number, place, first, length, token, position, seed.tolist(), chosen)
                )
        return starts


class _Placed(NamedTuple):
    prompt: int
    place: int
    start: int  # in the cache


class _Queue:
    """The prompts that wait for a place. One is free again once its whole group has ended."""

    def __init__(
        self, prompts: Sequence[Prompt], generations: int, places: int, demand: DecodeRequest
    ) -> None:
        self._lengths = [len(prompt.sample.input_ids) for prompt in prompts]
        sizes = self._lengths if places == demand.prompts else [demand.max_prompt_tokens] * places
        *self._starts, self.cache_rows = accumulate(sizes, initial=0)
        self._waiting, self._free = deque(range(len(prompts))), deque(range(places))
        self._generations = generations
        self._left: dict[int, int] = {}

    def take(self) -> list[_Placed]:
        """As many as one pass can encode."""
        taken: list[_Placed] = []
        tokens = 0
        while self._waiting and self._free:
            tokens += self._lengths[self._waiting[0]]
            if taken and tokens > PREFILL_TOKENS:
                break
            place = self._free.popleft()
            self._left[place] = self._generations
            taken.append(_Placed(self._waiting.popleft(), place, self._starts[place]))
        return taken

    def release(self, place: int) -> None:
        self._left[place] -= 1
        if not self._left[place]:
            self._free.append(place)


def _opening(sample: Sample) -> Sample:
    """All but its last token, with which every completion begins by itself."""
    ids = sample.input_ids[:-1]
    return replace(sample, input_ids=ids, labels=torch.full_like(ids, IGNORED_LABEL), weights=None)
