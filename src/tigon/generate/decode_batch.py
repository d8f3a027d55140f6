"""The sequences that are being decoded, one in each slot, and the decode step that extends them all."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon import ops
from tigon.generate.repetition_penalty import RepetitionPenalty
from tigon.generate.requests import Completion, GenerationParams
from tigon.models.batch import NO_TOKEN, PackedBatch
from tigon.models.decode_cache import DecodeCache
from tigon.models.families import spec_of
from tigon.models.parallel_context import ParallelContext
from tigon.models.passes import PassContext, PassInputs, compute_hidden
from tigon.models.projections import project
from tigon.ops.capture import capturing
from tigon.ops.decoding import StateField, sample
from tigon.ops.execution import executing

_MIN_STEPS_TO_CAPTURE = 4
_CAPTURE_BYTES = 2**30

# Takes the prompt's index, the completion's index in its group, and any of its tokens but the last.
OnToken = Callable[[int, int, int], None]


class CudaResources:
    """The streams and the graph memory pool that all rollouts share, so only the first needs new memory."""

    def __init__(self, device: torch.device) -> None:
        self.copy_stream, self._capture_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # A pool lives only while one of its graphs does. A decode graph cannot be kept for that, because a
        # graph with collectives must not outlive their process group.
        self._anchor = torch.cuda.CUDAGraph()
        with self.capture(self._anchor):
            torch.zeros(1, device=device)

    def capture(self, graph: torch.cuda.CUDAGraph) -> Any:
        """Returns a context that captures its kernels into `graph`."""
        # A capture can neither use the allocator's cache nor free it.
        if torch.cuda.mem_get_info(self.copy_stream.device)[0] < _CAPTURE_BYTES:
            torch.cuda.empty_cache()
        return capturing(self._capture_stream, self._pool, graph)


class ReadySequence(NamedTuple):
    """A sequence whose prompt is prefilled. The input of its first decode step is the prompt's last token."""

    prompt_index: int
    index_in_group: int
    prompt_slot: int
    prefix_start: int  # The first row of the KV cache that holds the prompt.
    prefix_length: int  # The number of prefilled tokens.
    prompt: Tensor  # The whole prompt's token ids, on the host.
    position: int
    seed: Sequence[int]  # two int32
    routes: Tensor | None


class _RunningSequence(NamedTuple):
    sequence: ReadySequence
    first_step: int


class _StateCopy(NamedTuple):
    """The slots' state after a decode step, on its way to the host."""

    step: int
    state: Tensor
    copied: torch.cuda.Event | None


def stack_routes(routes: Mapping[int, Tensor], layers: int) -> Tensor:
    """Returns the experts that each token chose as [tokens, layers, top_k], with -1 for dense layers."""
    dense = torch.full_like(next(iter(routes.values())), -1)
    return torch.stack([routes.get(layer, dense) for layer in range(layers)], 1)


class DecodeBatch:
    """A fixed number of slots, each inactive or decoding one sequence.

    The KV cache holds the prompts first. From row `generated_start` on, it has `max_new_tokens` rows for each
    slot. All shapes are constant and sampling runs on the device, so one CUDA graph replays every step.
    """

    def __init__(
        self,
        model: Any,
        cache: DecodeCache,
        generated_start: int,
        params: GenerationParams,
        parallel: ParallelContext,
        cuda: CudaResources | None,
        cuda_graphs: bool,
        max_prompt_tokens: int,
    ) -> None:
        self._model, self._cache, self._generated_start, self._params = model, cache, generated_start, params
        self._cuda = cuda
        self._cuda_graphs = cuda_graphs and params.max_new_tokens >= _MIN_STEPS_TO_CAPTURE
        self._context = PassContext(
            parallel=parallel, decode_cache=cache, records_routes=params.records_routes
        )
        spec, state = spec_of(model), cache.state
        self._head = spec.head_of(model)
        state[StateField.TOKEN] = NO_TOKEN
        self._tokens = state.new_empty(cache.rows, params.max_new_tokens)
        self._log_probs = torch.empty_like(self._tokens, dtype=torch.float32)
        self._penalty: RepetitionPenalty | None = None
        if params.repetition_penalty != 1:
            self._penalty = RepetitionPenalty(params.repetition_penalty, self._tokens, max_prompt_tokens)
        self._stop_tokens = torch.tensor(params.stop_tokens, dtype=torch.int32).to(state.device)
        # A ring buffer over the steps. It has two more for those that run before a sequence's end is seen.
        self._routes: Tensor | None = None
        if params.records_routes:
            dims = spec.dims(model.config)
            shape = (params.max_new_tokens + 2, cache.rows, dims.layers, dims.top_k)
            self._routes = state.new_empty(shape, dtype=torch.int16)
        self._step_routes: Tensor | None = None
        self._running: dict[int, _RunningSequence] = {}
        self._state_copies: deque[_StateCopy] = deque()
        self._graph: torch.cuda.CUDAGraph | None = None
        self.steps = 0

    @property
    def free_slots(self) -> int:
        return self._cache.rows - len(self._running)

    @property
    def is_idle(self) -> bool:
        return not self._running

    def admit(self, sequences: Sequence[ReadySequence]) -> None:
        """Puts each sequence into a free slot."""
        if not sequences:
            return
        state, fields = self._cache.state, []
        slots = [slot for slot in range(self._cache.rows) if slot not in self._running][: len(sequences)]
        for slot, each in zip(slots, sequences, strict=True):
            self._running[slot] = _RunningSequence(each, self.steps)
            self._cache.start_from(each.prompt_slot, slot)
            if self._penalty:
                self._penalty.start(slot, each.prompt)
            start, token = self._generated_start + slot * self._params.max_new_tokens, int(each.prompt[-1])
            # These are in the order of `StateField`.
            fields.append(
                (each.prefix_start, each.prefix_length, start, 0, 1, token, each.position, *each.seed)
            )
        columns, values = torch.tensor(slots), torch.tensor(fields, dtype=torch.int32).T.contiguous()
        state.index_copy_(1, *(each.to(state.device, non_blocking=True) for each in (columns, values)))

    def step(self) -> None:
        """Enqueues one decode step, and a copy of the slots' state to the host."""
        # The first step initialises libraries, which a capture may not do.
        if self._cuda_graphs and self._cuda and self.steps == 1:
            self._graph = torch.cuda.CUDAGraph()
            with self._cuda.capture(self._graph):
                self._forward_and_sample()
        if self._graph:
            self._graph.replay()
        else:
            self._forward_and_sample()
        if self._routes is not None and self._step_routes is not None:
            self._routes[self.steps % len(self._routes)] = self._step_routes
        state = self._cache.state.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream(self._tokens.device).record_event() if self._cuda else None
        self._state_copies.append(_StateCopy(self.steps, state, copied))
        self.steps += 1

    def pop_finished(self, on_token: OnToken | None = None) -> Iterator[tuple[ReadySequence, Completion]]:
        """Yields the sequences that have ended, and frees their slots. `on_token` gets the others' tokens.

        On a GPU this lags by one step, so that the GPU has a step queued while the host waits.
        """
        if len(self._state_copies) <= bool(self._cuda):
            return
        step, state, copied = self._state_copies.popleft()
        if copied:
            copied.synchronize()
        generated, active = state[StateField.GENERATED].tolist(), state[StateField.ACTIVE].tolist()
        for slot, running in list(self._running.items()):
            if running.first_step <= step and not active[slot]:
                del self._running[slot]
                yield running.sequence, self._read_completion(slot, generated[slot], running)
            elif on_token and running.first_step <= step:
                sequence = running.sequence
                on_token(sequence.prompt_index, sequence.index_in_group, int(state[StateField.TOKEN, slot]))

    def _read_completion(self, slot: int, length: int, running: _RunningSequence) -> Completion:
        routes = None
        # No queued step changes these values, so the copies use a stream that does not wait for one.
        with torch.cuda.stream(self._cuda.copy_stream) if self._cuda else nullcontext():
            tokens, log_probs = (
                each[slot, :length].to("cpu", copy=True) for each in (self._tokens, self._log_probs)
            )
            if self._routes is not None and running.sequence.routes is not None:
                first = running.first_step % len(self._routes)
                parts = (
                    self._routes[first : first + length, slot],
                    self._routes[: max(0, first + length - len(self._routes)), slot],
                )
                routes = running.sequence.routes, torch.cat([part.cpu() for part in parts])
        return Completion(tokens, log_probs, int(tokens[-1]) in self._params.stop_tokens, routes)

    @executing("decoding")
    def _forward_and_sample(self) -> None:
        state = self._cache.state
        unused = ops.Boundaries(state[StateField.ACTIVE], self._cache.rows, 1)
        batch = PackedBatch(
            state[StateField.TOKEN],
            state[StateField.POSITION][None],
            unused,
            (),
            state[StateField.ACTIVE],
            None,
            None,
            None,
        )
        outputs = compute_hidden(self._model, PassInputs(batch), self._context)
        assert outputs.hidden is not None
        logits = project(outputs.hidden, self._head)
        if self._penalty:
            logits = self._penalty.apply(logits)
        sample(logits, state, self._params.sampling, self._stop_tokens, self._tokens, self._log_probs)
        if self._routes is not None:
            self._step_routes = stack_routes(outputs.routes, self._routes.shape[2])
