"""DeepEP's events."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class EventHandle:
    """A point on the current CUDA stream. Where CUDA is not in use it has always been reached."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of an operation. As a context manager, it is waited for on leaving the block."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Any, ...] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._after_wait: Callable[[], Any] | None = None
        self._release_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Orders the current stream after the operation, and returns the results of a deferred one."""
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None
        after_wait, self._after_wait = self._after_wait, None
        return after_wait() if after_wait else None

    wait = current_stream_wait

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self._after_wait is not None:
            raise RuntimeError("this event already has a hook; wait for the event before registering another")
        self._after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait(self._release_on_exit)
        self._release_on_exit = False


Event = EventOverlap | EventHandle | None


def handle_of(event: Event) -> EventHandle | None:
    return event.event if isinstance(event, EventOverlap) else event


def wait_for(event: Event) -> None:
    """Orders the current stream after `event`, leaving any deferred results to their owner."""
    if event is not None and (handle := handle_of(event)) is not None:
        handle.current_stream_wait()


def finished(asynchronous: bool) -> EventOverlap:
    """The event that an operation returns: as in DeepEP, only an asynchronous one marks the stream."""
    return EventOverlap(EventHandle() if asynchronous else None)
