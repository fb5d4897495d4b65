"""What one dispatch on the GPU path sent and delivered."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .kernels.reference import histogram
from .records import IDS, SOURCE


@dataclass(eq=False)
class GpuRoute:
    top_k: int
    local_experts: int
    # The most tokens a rank, in a fixed shape. Otherwise 0, and the host knows the sizes below.
    cap: int
    # [sent tokens, ranks]: the record in which each token left, or -1.
    positions: Tensor
    # [received records, 1 or top_k]: the output rows of each, or -1.
    output_rows: Tensor
    labels: Tensor | None = None
    alignment: int | None = None

    # Counts dispatches, so that ranks notice when their handles come from different ones.
    serial: int = 0
    sent: list[int] | None = None
    received: list[int] | None = None
    expert_counts: list[int] | None = None
    received_tokens: int = 0
    rows: int = 0
    # The rows of the output, filled or not.
    capacity: int = 0

    @property
    def sent_tokens(self) -> int:
        return len(self.positions)

    def label_columns(self, start: int, count: int) -> Tensor:
        assert self.labels is not None
        return self.labels[:, start : start + count]

    def counts(self) -> Tensor:
        return histogram(self.label_columns(IDS, self.top_k) - 1, self.local_experts)

    def source_counts(self) -> Tensor:
        unused = ~self.label_columns(IDS, self.top_k).bool().any(1, keepdim=True)
        return histogram(self.label_columns(SOURCE, 1).masked_fill(unused, -1), self.positions.shape[1])

    def groups(self) -> tuple[Tensor, Tensor]:
        """Where each expert's rows start in the expanded layout, and how many there are."""
        assert self.alignment
        counts = self.counts()
        padded = counts + -counts % self.alignment
        return padded.cumsum(0) - padded, counts

    def gaps(self) -> Tensor:
        """[local experts, alignment - 1] rows that pad the expanded layout, or -1."""
        assert self.alignment
        starts, counts = (column[:, None] for column in self.groups())
        step = torch.arange(self.alignment - 1, device=counts.device)
        return (starts + counts + step).masked_fill(step >= -counts % self.alignment, -1).int()
