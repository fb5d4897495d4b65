"""Moves one call's records, at exact sizes or in a fixed shape, and stands in for a call that was refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .control import Control, mark_of
from .faults import FIELDS, Fault
from .local import Local
from .records import Format, HeaderCheck, Records
from .staging import Staging
from .wire import Wire

_EXACT_CALL = "a call whose sizes follow its routing"
_FIX_THE_SHAPE = "use the low-latency calls, num_worst_tokens or do_cpu_sync=False"


class Shape(NamedTuple):
    """A fixed shape on which the ranks have agreed. `header` is that of a call without a fault."""

    mark: int
    header: Tensor


class Transfer:
    """Fill `outgoing`, start, and read `incoming` between `wait` and `release`."""

    def __init__(
        self,
        outgoing: Records,
        incoming: Records,
        check: HeaderCheck | None,
        start: Callable[[], Callable[[], object]],
        release: Callable[[], None],
    ) -> None:
        self.outgoing, self.incoming, self.check = outgoing, incoming, check
        self._start, self.release = start, release

    def start(self) -> None:
        self.wait = self._start()

    def run(self) -> None:
        self._start()()


class Transfers:
    def __init__(self, control: Control, local: Local) -> None:
        self._control, self._local, self._size = control, local, control.size
        self.wire, self._staging = Wire(control, local.stream), Staging(local.device)
        self._shapes: dict[str, Shape] = {}
        # The transfers that each kind of call last made, by its cap.
        self._latest: dict[tuple[str, int], Sequence[Format]] = {}

    def refuse_capture(self) -> None:
        self._local.refuse_capture(_EXACT_CALL, _FIX_THE_SHAPE)

    def agree_on_shape(self, kind: str, cap: int, description: str, *formats: Format) -> Shape:
        """Only a shape's first call meets the other hosts. After it, any rank may replay a graph instead."""
        call = f"a {kind} of {description}, with at most {cap} tokens a rank"
        if call not in self._shapes:
            self._local.refuse_capture("the first call of a shape", "make the same call once before capturing")
            self._control.agree(call)
            self._shapes[call] = Shape(mark_of(call), self._header(mark_of(call), Fault.NONE, 0))
        self._latest[kind, cap] = formats
        return self._shapes[call]

    def fixed(self, format: Format, cap: int, mark: int) -> Transfer:
        count, capturing = self._size * (cap + 1), self._local.stream.is_capturing()
        blocks = [self._staging.take(count * format.size, capturing) for _ in range(2)]
        out, back = (Records(block[: count * format.size].view(count, format.size), format, cap) for block in blocks)
        check = HeaderCheck(back.headers(), mark, self._local.faults.flags)
        return Transfer(
            out, back, check, lambda: self.wire.start(back.memory, out.memory), lambda: self._staging.give_back(*blocks)
        )

    def exact(self, format: Format, sent: list[int], received: list[int]) -> Transfer:
        out, back = (
            Records(torch.empty((sum(counts), format.size), dtype=torch.uint8, device=self._local.device), format, None)
            for counts in (sent, received)
        )
        return Transfer(out, back, None, lambda: self.wire.start(back.memory, out.memory, received, sent), lambda: None)

    def refuse(self, reason: str, kind: str, cap: int) -> None:
        """Ranks that repeat a fixed shape do not listen to this host. They get empty messages that name the reason."""
        if self._local.stream.is_capturing():
            return
        if (kind, cap) not in self._latest:
            self._control.refuse(reason)
            return
        header = self._header(0, Fault.REFUSED, self._control.publish(reason))
        for format in self._latest[kind, cap]:
            transfer = self.fixed(format, cap, 0)
            transfer.outgoing.memory.zero_()
            transfer.outgoing.headers().copy_(header)
            transfer.run()
            transfer.release()

    def _header(self, mark: int, fault: Fault, value: int) -> Tensor:
        header = torch.zeros(FIELDS, dtype=torch.int64, device=self._local.device)
        for field, number in enumerate([mark, int(fault), value]):
            header[field].fill_(number)
        return header
