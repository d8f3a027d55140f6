"""A second CUDA stream, which takes far less host time to switch to than `torch.cuda.stream` does."""

import torch


class SideStream:
    """A stream that receives the work launched inside `with`. On the CPU it does nothing."""

    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self._stream = torch.cuda.Stream(device, priority) if device.type == "cuda" else None
        self._before: torch.cuda.Stream | None = None

    def __enter__(self) -> None:
        if self._stream is not None:
            self._before = self._current()
            torch.cuda.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            torch.cuda.set_stream(self._before)

    def wait_for_current(self) -> None:
        """Makes this stream wait for all that the current stream has been given."""
        if self._stream is not None:
            self._stream.wait_stream(self._current())

    def record_event(self) -> torch.cuda.Event | None:
        """Records an event after all that this stream has been given."""
        return None if self._stream is None else self._stream.record_event()

    def make_current_wait(self, event: torch.cuda.Event | None) -> None:
        """Makes the current stream wait for an event from `record_event`."""
        if event is not None:
            event.wait(self._current())

    def _current(self) -> torch.cuda.Stream:
        assert self._stream is not None
        return torch.cuda.current_stream(self._stream.device_index)
