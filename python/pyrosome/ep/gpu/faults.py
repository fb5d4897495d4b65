"""Faults that only the device can see. It sets a flag, and a later call reports it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import Error, InputError, OutOfRangeError, RefusedError

# A header is (mark of the call's shape, fault, value, limit). A flag is (faults so far, fault, value, limit).
FIELDS = 4


class Fault(IntEnum):
    NONE = 0
    NO_SUCH_EXPERT = 1
    NO_SUCH_ROW = 2
    CHANGED_EXPERTS = 3
    TOO_MANY_TOKENS = 4
    TOO_FEW_ROWS = 5
    REFUSED = 6
    OTHER_SHAPE = 7


class Flags(NamedTuple):
    """One flag for each rank's headers, and a last one for faults that no other rank hears of.

    `host` mirrors `device` in pinned memory. Flags only count up, so the host never writes to them or waits.
    """

    device: Tensor
    host: Tensor

    @staticmethod
    def zeros(ranks: int, device: torch.device) -> Flags:
        shape = (ranks + 1, FIELDS)
        with torch.inference_mode(False):
            host = torch.zeros(shape, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
            return Flags(torch.zeros(shape, dtype=torch.int64, device=device), host)


class Faults:
    def __init__(self, rank: int, size: int, device: torch.device, reason: Callable[[int], str]) -> None:
        """`reason` gives the text of a refusal, from its value."""
        self.flags = Flags.zeros(size, device)
        self._rank, self._size, self._reason = rank, size, reason
        self._mirror = host_words(self.flags.host)
        self._reported = [0] * (size + 1)

    def report(self, ending: bool = False) -> None:
        """Raises what has reached the host so far.

        An index that names no expert counts as -1, so its call is whole, and does not fail when `ending`.
        """
        if self._mirror[::FIELDS] == self._reported:
            return
        words = self._mirror[:]
        counts = words[::FIELDS]
        found = [
            (row, *words[row * FIELDS + 1 : (row + 1) * FIELDS])
            for row in (self._size, self._rank, *range(self._size))
            if counts[row] != self._reported[row]
        ]
        for row, fault, value, limit in found:
            if not (ending and row < self._size and fault == Fault.NO_SUCH_EXPERT):
                self._reported = counts
                raise self._error(self._rank if row == self._size else row, fault, value, limit)

    def _error(self, rank: int, fault: int, value: int, limit: int) -> Error:
        if fault == Fault.REFUSED:
            return RefusedError(f"rank {rank} refused the call: {self._reason(value)}", rank)
        error = _described(fault, value, limit)
        if error is None:
            return RefusedError(f"rank {rank} made a call of another kind or shape; all ranks must agree", rank)
        return error if rank == self._rank else RefusedError(f"rank {rank} passed a bad argument: {error}", rank)


def _described(fault: int, value: int, limit: int) -> Error | None:
    match fault:
        case Fault.NO_SUCH_EXPERT:
            return out_of_range("expert", value, limit)
        case Fault.NO_SUCH_ROW:
            return out_of_range("row", value, limit)
        case Fault.CHANGED_EXPERTS:
            return InputError("topk_idx differs from the dispatched one; only changing slots to -1 is possible")
        case Fault.TOO_MANY_TOKENS:
            return InputError(f"{value} tokens arrived, but num_worst_tokens is {limit}; raise it")
        case Fault.TOO_FEW_ROWS:
            return InputError(f"x has {limit} rows, but the dispatch gave {value}; pass one for each")
    return None


def out_of_range(what: str, index: int, limit: int) -> OutOfRangeError:
    return OutOfRangeError(f"there is no {what} {index} among {limit}; use 0 to {limit - 1}, or -1 for none")


def host_words(tensor: Tensor) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * tensor.numel()).from_address(tensor.data_ptr())
