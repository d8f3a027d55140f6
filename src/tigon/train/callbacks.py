"""Calls a user's `transformers.TrainerCallback`s, and makes all ranks act on what any of them asks."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from tigon.errors import SharedError, TigonError
from tigon.runtime.host_group import HostGroup

# These come in the middle of a step, which here is queued on the device as a whole.
_NEVER_CALLED = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


def checked_callbacks(given: Sequence[object]) -> list[TrainerCallback]:
    """Returns the callbacks as instances, and refuses one that needs an event which never comes."""
    callbacks = []
    for each in given:
        callback = each() if isinstance(each, type) else each
        if not isinstance(callback, TrainerCallback):
            raise TigonError(f"callbacks: {callback!r} is not a transformers.TrainerCallback.")
        if missed := [event for event in _NEVER_CALLED if _handles(callback, event)]:
            raise TigonError(
                f"callbacks: {type(callback).__name__} has {missed[0]}, but Tigon runs a step as a whole. "
                "Use on_step_begin or on_step_end."
            )
        callbacks.append(callback)
    return callbacks


class Callbacks:
    """The callbacks of one run. Each event gets `arguments`, the run's state, a control and `keywords`."""

    def __init__(
        self,
        callbacks: Sequence[TrainerCallback],
        arguments: object,
        host_group: HostGroup,
        keywords: Mapping[str, object],
    ) -> None:
        self._callbacks, self._arguments, self._keywords = callbacks, arguments, keywords
        self._host_group = host_group
        # A script may give a callback to one rank only, and the others must still wait for its requests.
        own = {event for event in _EVENTS for callback in callbacks if _handles(callback, event)}
        self.events: set[str] = set().union(*host_group.gather(own))

    def notify(self, event: str, state: Mapping[str, Any], **keywords: object) -> TrainerControl:
        """Calls the event on this rank's callbacks, and returns the requests of all ranks."""
        group, control = self._host_group, TrainerControl()
        trainer_state = TrainerState(
            **state, is_world_process_zero=group.is_rank0, is_local_process_zero=group.rank % group.node == 0
        )
        for callback in self._callbacks:
            handle = getattr(callback, event)
            control = handle(self._arguments, trainer_state, control, **self._keywords, **keywords) or control
        requests = group.gather(vars(control))
        agreed = TrainerControl(
            **{name: any(each[name] for each in requests) for name in vars(TrainerControl())}
        )
        if agreed.should_epoch_stop:
            raise SharedError("A callback set should_epoch_stop, but Tigon never skips a part of an epoch.")
        return agreed


def _handles(callback: TrainerCallback, event: str) -> bool:
    method = getattr(callback, event)
    return getattr(method, "__func__", method) is not getattr(TrainerCallback, event)
