"""A torch.distributed group's all-to-all, with a first round in which ranks share counts and refusals."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import OutOfRangeError, RefusedError, UnsupportedError
from .exchange import dense_strides

_REFUSED = -1
_TEXT_BYTES = 512


class AllToAll:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()

    def agree(self, call: str, counts: list[int] | None = None) -> list[int]:
        """Gives each rank its count. Raises on every rank unless all describe the same `call`."""
        mark = zlib.crc32(call.encode())
        their_counts, marks = self._headers(counts or [0] * self.size, mark)
        if all(theirs == mark for theirs in marks):
            return their_counts
        texts = self._texts(call)
        if _REFUSED in marks:
            rank = marks.index(_REFUSED)
            raise RefusedError(f"rank {rank} refused the call: {texts[rank]}", rank)
        rank = next(rank for rank, theirs in enumerate(marks) if theirs != mark)
        raise RefusedError(f"rank {rank} began {texts[rank]}, but this rank {call}; all ranks must agree", rank)

    def refuse(self, reason: str) -> None:
        self._headers([0] * self.size, _REFUSED)
        self._texts(reason)

    def start(self, rows: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        """Sends each rank its run of [count, columns] rows. They travel as bytes, which every backend takes."""
        out = rows.new_empty((sum(received), rows.shape[1]))
        sending = dense_strides(rows).view(torch.uint8)
        work = dist.all_to_all_single(out.view(torch.uint8), sending, received, sent, self.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return out

        return wait

    def _headers(self, counts: list[int], mark: int) -> list[list[int]]:
        return self._swap([[count, mark] for count in counts], torch.int64).t().tolist()

    def _texts(self, text: str) -> list[str]:
        padded = list(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES))
        rows = self._swap([padded] * self.size, torch.uint8).tolist()
        return [bytes(row).decode(errors="replace").rstrip() for row in rows]

    def _swap(self, rows: list[list[int]], dtype: torch.dtype) -> Tensor:
        refuse_capture()
        ones = [1] * self.size
        return self.start(torch.tensor(rows, dtype=dtype, device=self.device), ones, ones)()


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "CUDA graph capture is not supported, because the all-to-all needs its sizes on the host; "
            "turn the framework's CUDA graphs off"
        )


def check_range(ids: Tensor, limit: int, what: str) -> None:
    refuse_capture()
    outside = ids[(ids < -1) | (ids >= limit)]
    if outside.numel():
        raise OutOfRangeError(
            f"there is no {what} {int(outside[0])} among {limit}; use 0 to {limit - 1}, or -1 for none"
        )
