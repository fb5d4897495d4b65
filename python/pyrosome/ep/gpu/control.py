"""What the ranks' hosts tell each other: which call they make, its counts, and refusals. No device takes part."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from ...errors import PeerLostError, PeerTimeoutError, RefusedError

_REFUSED = -1
# Every first message has one size, so that ranks in different calls still understand each other.
_FIRST_COUNTS = 255
_TEXT_BYTES = 512
# A group's buffers share one set of sockets, which closes with the group.
_backends: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()


def mark_of(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) >> 1


class Control:
    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.group, self.rank, self.size, self.timeout = group, group.rank(), group.size(), timeout

    def store(self, name: str) -> PrefixStore:
        """A part of the group's store. dist.new_group is of no use here: ranks outside the group must call it too."""
        if hasattr(self.group, "get_group_store"):
            store = self.group.get_group_store()
        else:
            store = dist.distributed_c10d._get_process_group_store(self.group)
        return PrefixStore(f"pyrosome/{name}", store)

    def agree(self, call: str, counts: Sequence[Sequence[int]] | None = None) -> list[list[int]]:
        """Gives each rank its row of `counts`. Raises on every rank unless all describe the same `call`."""
        counts = counts or [()] * self.size
        mark, width = mark_of(call), len(counts[0])
        firsts = self._first(mark, counts)
        marks = [first[0] for first in firsts]
        if any(theirs != mark for theirs in marks):
            texts = self._texts(call)
            if _REFUSED in marks:
                rank = marks.index(_REFUSED)
                raise RefusedError(f"rank {rank} refused the call: {texts[rank]}", rank)
            rank = next(rank for rank, theirs in enumerate(marks) if theirs != mark)
            raise RefusedError(f"rank {rank} began {texts[rank]}, but this rank {call}; all ranks must agree", rank)
        received = [list(first[1 : 1 + width]) for first in firsts]
        if width > _FIRST_COUNTS:
            rests = self._swap([array("i", row[_FIRST_COUNTS:]).tobytes() for row in counts])
            received = [first + list(array("i", rest)) for first, rest in zip(received, rests, strict=True)]
        return received

    def share_rows(self, rows: Sequence[int], row_bytes: int) -> list[list[int]]:
        """Each layer's rows on each rank, given this rank's."""
        counts = self.agree(f"making {len(rows)} tables with rows of {row_bytes} bytes", [rows] * self.size)
        return [list(layer) for layer in zip(*counts, strict=True)]

    def refuse(self, reason: str) -> None:
        """Takes the place of `agree`."""
        self._first(_REFUSED, [()] * self.size)
        self._texts(reason)

    def publish(self, reason: str) -> int:
        """Gives a number, short enough for a header, by which the other ranks can look the text up."""
        self.store("refusals").set(str(mark_of(reason)), reason.encode(errors="replace").decode())
        return mark_of(reason)

    def look_up(self, number: int) -> str:
        return self.store("refusals").get(str(number)).decode()

    def _first(self, mark: int, counts: Sequence[Sequence[int]]) -> list[array[int]]:
        rows = [array("i", [mark, *row[:_FIRST_COUNTS]]).tobytes() for row in counts]
        return [array("i", row) for row in self._swap([row.ljust(4 + 4 * _FIRST_COUNTS, b"\0") for row in rows])]

    def _texts(self, text: str) -> list[str]:
        padded = text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        return [row.decode(errors="replace").rstrip() for row in self._swap([padded] * self.size)]

    def _swap(self, rows: list[bytes]) -> list[bytes]:
        width, sent = len(rows[0]), bytearray().join(rows)
        received = bytearray(len(sent))
        out, rows_in = (torch.frombuffer(memory, dtype=torch.uint8) for memory in (received, sent))
        try:
            if self.group not in _backends:
                _backends[self.group] = dist.ProcessGroupGloo(self.store("gloo"), self.rank, self.size, self.timeout)
            _backends[self.group].alltoall_base(out, rows_in, [], [], self.timeout).wait()
        except RuntimeError as error:
            if "timed out" in str(error).lower() or "timeout" in str(error).lower():
                raise PeerTimeoutError(
                    f"a rank did not make this call within {self.timeout.total_seconds():g} s; "
                    "all ranks must make the same calls, with the same shapes"
                ) from error
            raise PeerLostError(f"a rank has left or cannot be reached: {error}") from error
        return [bytes(received[start : start + width]) for start in range(0, len(received), width)]
