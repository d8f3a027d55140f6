"""The sequences that are running, one in each row, and the step that moves them all on by a token."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon import ops
from tigon.generate.requests import Completion, Decoding
from tigon.models.batch import NO_TOKEN, PackedBatch
from tigon.models.decode_cache import DecodeCache
from tigon.models.parallel_context import ParallelContext
from tigon.models.passes import PassContext, PassInputs, compute_hidden
from tigon.models.projections import project
from tigon.ops.capture import capturing
from tigon.ops.decoding import Field, sample

_FEWEST_STEPS_TO_CAPTURE = 4
_CAPTURE_BYTES = 2**30


class Streams:
    """What outlasts a rollout on a GPU. Its graphs all use one pool, so only the first needs fresh memory."""

    def __init__(self, device: torch.device) -> None:
        self.reading, self._capturing = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # A pool lasts as long as one of its graphs, and one with collectives must not outlast their group.
        self._anchor = torch.cuda.CUDAGraph()
        with self.capture(self._anchor):
            torch.zeros(1, device=device)

    def capture(self, graph: torch.cuda.CUDAGraph) -> Any:
        # A capture can neither use the allocator's cache nor free it.
        if torch.cuda.mem_get_info(self.reading.device)[0] < _CAPTURE_BYTES:
            torch.cuda.empty_cache()
        return capturing(self._capturing, self._pool, graph)


class Start(NamedTuple):
    """A sequence that is ready to run. Its first input is its prompt's last token."""

    prompt: int
    number: int  # in its group
    place: int
    prompt_start: int
    prompt_length: int  # without that token
    token: int
    position: int
    seed: Sequence[int]  # two int32
    routes: Tensor | None


class _Running(NamedTuple):
    start: Start
    first_step: int


class _Report(NamedTuple):
    """The state after a step, on its way to the host."""

    step: int
    state: Tensor
    arrived: torch.cuda.Event | None


def stacked_routes(routes: Mapping[int, Tensor], layers: int) -> Tensor:
    """[rows, layers, top_k], with -1 for a layer that has no experts."""
    none = torch.full_like(next(iter(routes.values())), -1)
    return torch.stack([routes.get(layer, none) for layer in range(layers)], 1)


class Rows:
    """Each row's own keys follow those of all prompts, from `own_start` on."""

    def __init__(
        self,
        model: Any,
        pasts: DecodeCache,
        own_start: int,
        how: Decoding,
        peers: ParallelContext,
        streams: Streams | None,
        replays: bool,
    ) -> None:
        self._model, self._pasts, self._own_start, self._how = model, pasts, own_start, how
        self._peers, self._streams = peers, streams
        self._replays = replays and how.max_new_tokens >= _FEWEST_STEPS_TO_CAPTURE
        state, text = pasts.state, model.config.get_text_config()
        state[Field.TOKEN] = NO_TOKEN
        self._tokens = state.new_empty(pasts.rows, how.max_new_tokens)
        self._log_probs = torch.empty_like(self._tokens, dtype=torch.float32)
        self._stops = torch.tensor(how.stops, dtype=torch.int32).to(state.device)
        # A ring over the steps, with room for those that run before a sequence's end is seen.
        self._routes: Tensor | None = None
        if how.records_routes:
            shape = (how.max_new_tokens + 2, pasts.rows, text.num_hidden_layers, text.num_experts_per_tok)
            self._routes = state.new_empty(shape, dtype=torch.int16)
        self._running: dict[int, _Running] = {}
        self._reports: deque[_Report] = deque()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._chosen: Tensor | None = None
        self.steps = 0

    @property
    def free(self) -> int:
        return self._pasts.rows - len(self._running)

    @property
    def is_idle(self) -> bool:
        return not self._running

    def begin(self, starts: Sequence[Start]) -> None:
        if not starts:
            return
        state, fields = self._pasts.state, []
        rows = [row for row in range(self._pasts.rows) if row not in self._running][: len(starts)]
        for row, start in zip(rows, starts, strict=True):
            self._running[row] = _Running(start, self.steps)
            self._pasts.start_from(start.place, row)
            own = self._own_start + row * self._how.max_new_tokens
            fields.append(
                (start.prompt_start, start.prompt_length, own, 0, 1, start.token, start.position, *start.seed)
            )
        columns, values = torch.tensor(rows), torch.tensor(fields, dtype=torch.int32).T.contiguous()
        state.index_copy_(1, *(each.to(state.device, non_blocking=True) for each in (columns, values)))

    def step(self) -> None:
        # The first step sets up libraries, which a capture may not do.
        if self._replays and self._streams and self.steps == 1:
            self._graph = torch.cuda.CUDAGraph()
            with self._streams.capture(self._graph):
                self._advance()
        if self._graph:
            self._graph.replay()
        else:
            self._advance()
        if self._routes is not None and self._chosen is not None:
            self._routes[self.steps % len(self._routes)] = self._chosen
        state = self._pasts.state.to("cpu", non_blocking=True, copy=True)
        arrived = torch.cuda.current_stream(self._tokens.device).record_event() if self._streams else None
        self._reports.append(_Report(self.steps, state, arrived))
        self.steps += 1

    def finished(self) -> Iterator[tuple[Start, Completion]]:
        """On a GPU, as of the step before the last, so that one is always queued."""
        if len(self._reports) <= bool(self._streams):
            return
        step, state, arrived = self._reports.popleft()
        if arrived:
            arrived.synchronize()
        drawn, live = state[Field.DRAWN].tolist(), state[Field.LIVE].tolist()
        for row, running in list(self._running.items()):
            if running.first_step <= step and not live[row]:
                del self._running[row]
                yield running.start, self._read(row, drawn[row], running)

    def _read(self, row: int, count: int, running: _Running) -> Completion:
        routes = None
        # No queued step changes these, so the copies need not wait for any.
        with torch.cuda.stream(self._streams.reading) if self._streams else nullcontext():
            tokens, log_probs = (
                each[row, :count].to("cpu", copy=True) for each in (self._tokens, self._log_probs)
            )
            if self._routes is not None and running.start.routes is not None:
                first = running.first_step % len(self._routes)
                parts = (
                    self._routes[first : first + count, row],
                    self._routes[: max(0, first + count - len(self._routes)), row],
                )
                routes = running.start.routes, torch.cat([part.cpu() for part in parts])
        return Completion(tokens, log_probs, int(tokens[-1]) in self._how.stops, routes)

    def _advance(self) -> None:
        state, rows = self._pasts.state, self._pasts.rows
        unused = ops.Boundaries(state[Field.LIVE], rows, 1)
        batch = PackedBatch(
            state[Field.TOKEN], state[Field.POSITION][None], unused, (), state[Field.LIVE], None, None, None
        )
        context = PassContext(self._peers, decode_cache=self._pasts, records_routes=self._routes is not None)
        outputs = compute_hidden(self._model, PassInputs(batch), context)
        assert outputs.hidden is not None
        logits = project(outputs.hidden, self._model.lm_head)
        sample(logits, state, self._how.sampling, self._stops, self._tokens, self._log_probs)
        if self._routes is not None:
            self._chosen = stacked_routes(outputs.routes, self._routes.shape[2])
