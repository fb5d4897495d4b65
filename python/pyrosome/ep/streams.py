"""The stream on which a call runs, and how long its tensors must live."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from .events import Event, EventHandle, EventOverlap, finished, handle_of, wait_for


class Call:
    """Surrounds the work of one call."""

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def end(self, asynchronous: bool, outputs: object = None) -> EventOverlap:
        """The call's event. Unless it is `asynchronous`, the caller's stream waits for the call."""
        return finished(asynchronous)


_INLINE = Call()


class Stream:
    """Runs calls in line with the caller's other work, as devices other than CUDA's do."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def call(self, inputs: object = None, previous: Event = None, early: bool = False) -> Call:
        """Starts after `previous`. With `early` it need wait for nothing else. `inputs` holds the tensors it reads."""
        if previous is not None:
            wait_for(previous)
        return _INLINE

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for an output."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def release_caller(self) -> None:
        """The caller's stream waits for this call's work so far, and not for the rest, which must read no input."""

    def underlying(self) -> object:
        return torch.get_device_module(self.device).current_stream()

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()


class CommStream(Stream):
    """A CUDA stream that runs all calls, and so orders every use of their staging memory and handles.

    Outputs belong to the caller's stream, and are held until it has waited. Tensor.record_stream would be simpler, but
    it delays reuse: to the end of a capture, or by as many layers as the host is ahead.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._call: _CommCall | None = None

    def call(self, inputs: object = None, previous: Event = None, early: bool = False) -> Call:
        early = bool(early) and handle_of(previous) is not None and not self.is_capturing()
        self._call = _CommCall(self._stream, torch.cuda.current_stream(self.device), inputs, previous, early)
        return self._call

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        call = self._call
        # An early call may not take memory that the caller's stream has freed: that stream may still be using it.
        if call is None or not call.running or call.early:
            return super().empty(shape, dtype)
        with torch.cuda.stream(call.caller):
            call.held.append(super().empty(shape, dtype))
        return call.held[-1]

    def release_caller(self) -> None:
        assert self._call is not None
        self._call.caller.wait_stream(self._stream)
        self._call.released = True

    def underlying(self) -> object:
        return self._stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()
        self._stream.synchronize()


class _CommCall(Call):
    def __init__(
        self, stream: torch.cuda.Stream, caller: torch.cuda.Stream, inputs: object, previous: Event, early: bool
    ) -> None:
        self.caller, self.early, self.running, self.released = caller, early, False, False
        self.held = list(_tensors(inputs))
        self._stream, self._previous, self._asynchronous = stream, previous, False
        self._current = torch.cuda.stream(stream)

    def __enter__(self) -> Call:
        if not self.early:
            self._stream.wait_stream(self.caller)
        if (previous := handle_of(self._previous)) is not None:
            with torch.cuda.stream(self._stream):
                previous.current_stream_wait()
        self._current.__enter__()
        self.running = True
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._current.__exit__(kind, error, traceback)
        if error is not None or not (self._asynchronous or self.released):
            self.caller.wait_stream(self._stream)
        self.running, self.held, self._previous = False, [], None

    def end(self, asynchronous: bool, outputs: object = None) -> EventOverlap:
        # This does nothing to those that the caller's stream allocated.
        for tensor in _tensors(outputs):
            tensor.record_stream(self.caller)
        self._asynchronous = asynchronous
        return EventOverlap(_Holding(self._stream, self.caller, self.held) if asynchronous else None)


class _Holding(EventHandle):
    """Keeps the caller's tensors until its stream has waited. If it never does, the allocator is told to."""

    def __init__(self, stream: torch.cuda.Stream, caller: torch.cuda.Stream, held: list[Tensor]) -> None:
        super().__init__()
        self._caller, self._held = caller, held
        weakref.finalize(self, _record, held, stream).atexit = False

    def current_stream_wait(self) -> None:
        super().current_stream_wait()
        if torch.cuda.current_stream() == self._caller:
            self._held.clear()


def _record(tensors: list[Tensor], stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        if tensor.device == stream.device:
            tensor.record_stream(stream)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for part in value:
            yield from _tensors(part)


def stream_for(device: torch.device) -> Stream:
    return CommStream(device) if device.type == "cuda" else Stream(device)
