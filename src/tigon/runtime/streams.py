"""A second CUDA stream, at a small part of the host time that torch.cuda.stream takes to switch."""

import torch


class SideStream:
    """Work inside `with` goes to it. On the CPU it does nothing."""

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

    def catch_up(self) -> None:
        """What it is given from now on follows all that the current stream has been given."""
        if self._stream is not None:
            self._stream.wait_stream(self._current())

    def mark(self) -> torch.cuda.Event | None:
        return None if self._stream is None else self._stream.record_event()

    def join(self, mark: torch.cuda.Event | None) -> None:
        """The current stream waits for the mark."""
        if mark is not None:
            mark.wait(self._current())

    def _current(self) -> torch.cuda.Stream:
        assert self._stream is not None
        return torch.cuda.current_stream(self._stream.device_index)
