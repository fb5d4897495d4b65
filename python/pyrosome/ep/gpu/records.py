"""What travels between ranks."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..exchange import align
from .faults import FIELDS, Flags

# A record's labels are its source rank, its source token, top-k ids, and top-k weights if there are any. An id is the
# receiver's local one plus 1, so that a record of zeros goes to no expert.
SOURCE, TOKEN, IDS = 0, 1, 2
ALIGNMENT = 16


class Format(NamedTuple):
    """A record: `data_bytes` of one row, then `packs` scales and `labels` labels of 4 bytes each."""

    data_bytes: int
    packs: int = 0
    labels: int = 0

    @property
    def scales_start(self) -> int:
        # A header takes the place of a row, and must leave the labels alone.
        return align(max(self.data_bytes, 8 * FIELDS), ALIGNMENT)

    @property
    def size(self) -> int:
        return self.scales_start + align(4 * (self.packs + self.labels), ALIGNMENT)


class Records:
    """Views of [records, bytes] memory. With a `cap`, each rank has that many records and then one for its header."""

    def __init__(self, memory: Tensor, format: Format, cap: int | None) -> None:
        self.memory, self.format, self.cap = memory, format, cap

    def data(self, dtype: torch.dtype = torch.uint8) -> Tensor:
        return self.memory.view(dtype)[:, : self.format.data_bytes // dtype.itemsize]

    def scales(self, dtype: torch.dtype = torch.int32) -> Tensor:
        start = self.format.scales_start // dtype.itemsize
        return self.memory.view(dtype)[:, start : start + 4 * self.format.packs // dtype.itemsize]

    def labels(self) -> Tensor:
        start = self.format.scales_start // 4 + self.format.packs
        return self.memory.view(torch.int32)[:, start : start + self.format.labels]

    def headers(self) -> Tensor:
        assert self.cap is not None
        return self.memory.view(torch.int64)[self.cap :: self.cap + 1, :FIELDS]


class HeaderCheck(NamedTuple):
    """Flags each rank whose header has a fault, or another mark."""

    headers: Tensor
    mark: int
    flags: Flags
