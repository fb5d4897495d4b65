"""The memory that calls of a fixed shape use again and again."""

from __future__ import annotations

import torch
from torch import Tensor

from ...errors import InputError


class Staging:
    """Lends blocks to one stream, so a block is free once its last use is queued.

    A block that a graph has used is kept for graphs alone: a replay tells nobody, and may run beside an eager call.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._for_calls: list[Tensor] = []
        self._for_graphs: list[Tensor] = []
        self._captured: dict[int, Tensor] = {}

    def take(self, size: int, capturing: bool) -> Tensor:
        block = _take_smallest(self._for_graphs, size) if capturing else None
        if block is None:
            block = _take_smallest(self._for_calls, size)
        if block is None:
            block = self._allocate(size)
        if capturing:
            self._captured[id(block)] = block
        return block

    def give_back(self, *blocks: Tensor) -> None:
        for block in blocks:
            (self._for_graphs if id(block) in self._captured else self._for_calls).append(block)

    def _allocate(self, size: int) -> Tensor:
        # The new block replaces a smaller one, so there are never more than were once in use together.
        del self._for_calls[-1:]
        try:
            with torch.inference_mode(False):
                return torch.empty(size, dtype=torch.uint8, device=self._device)
        except torch.cuda.OutOfMemoryError:
            raise InputError(
                f"a message of {size} bytes does not fit in memory; lower the most tokens a rank"
            ) from None


def _take_smallest(blocks: list[Tensor], size: int) -> Tensor | None:
    blocks.sort(key=len)
    return next((blocks.pop(index) for index, block in enumerate(blocks) if len(block) >= size), None)
