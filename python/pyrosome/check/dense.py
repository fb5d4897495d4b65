"""A batch of every rank, and what dispatch and combine must make of it, worked out with no communication."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ep import experts_of, per_token_cast_back, per_token_cast_to_fp8

# With more, the sums below would not be exact in BF16.
MOST_TOP_K = 32


@dataclass(frozen=True)
class Sizes:
    rank: int
    ranks: int
    device: torch.device
    tokens: int
    prefill_tokens: int
    hidden: int
    experts: int
    top_k: int


class Mismatch(Exception):
    pass


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def expect_same(found: Tensor, expected: Tensor, what: str) -> None:
    if found.element_size() == 1:
        found, expected = found.view(torch.uint8), expected.view(torch.uint8)
    expect(torch.equal(found, expected), f"{what} differ from the dense result")


def gain(experts: Tensor) -> Tensor:
    """What each expert multiplies its input by; 0 for -1."""
    return (experts % 2 + 1) * (experts >= 0)


class Batch:
    """Every rank draws all ranks' tokens from one seed. They are small integers, so sums are exact in any order."""

    def __init__(self, sizes: Sizes, seed: int, tokens: list[int], holes: bool = True) -> None:
        self.sizes, self.own = sizes, experts_of(sizes.rank, sizes.ranks, sizes.experts)
        draw: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed)}
        ids = torch.rand((sum(tokens), sizes.experts), **draw).topk(sizes.top_k).indices
        if holes:
            ids[torch.rand(ids.shape, **draw) < 0.1] = -1
        x = torch.randint(-2, 3, (len(ids), sizes.hidden), dtype=torch.int8, **draw)
        weights = torch.randint(1, 3, ids.shape, **draw) / 2
        self._x, self._ids = x.to(sizes.device).bfloat16(), ids.to(sizes.device)
        self.x, self.ids, self.weights = (
            whole.split(tokens)[sizes.rank].clone() for whole in (self._x, self._ids, weights.to(sizes.device))
        )

    def become(self, other: Batch) -> None:
        """Takes other values in the same memory, as the inputs of a graph do."""
        for ours, theirs in (self.x, other.x), (self.ids, other.ids), (self.weights, other.weights):
            ours.copy_(theirs)
        self._x, self._ids = other._x, other._ids

    def sent_to(self, first: int, end: int) -> Tensor:
        return self._x[((self._ids >= first) & (self._ids < end)).any(1)]

    def run_slots(self, recv_x: Any) -> Tensor:
        x: Tensor = per_token_cast_back(*recv_x).round() if isinstance(recv_x, tuple) else recv_x
        return x * gain(torch.arange(self.own.start, self.own.stop, device=x.device))[:, None, None]

    def run_tokens(self, recv_x: Tensor, local_ids: Tensor, weights: Tensor) -> Tensor:
        gains = gain(torch.where(local_ids >= 0, local_ids + self.own.start, -1))
        return (recv_x * (gains * weights).sum(1, keepdim=True)).bfloat16()

    def check_slots(self, recv_x: Any, counts: Tensor, **scaling: bool) -> None:
        for local, (expert, count) in enumerate(zip(self.own, counts.tolist(), strict=True)):
            rows = self.sent_to(expert, expert + 1)
            fp8 = isinstance(recv_x, tuple)
            pairs = zip(recv_x, per_token_cast_to_fp8(rows, **scaling), strict=True) if fp8 else [(recv_x, rows)]
            for found, expected in pairs:
                expect_same(found[local, :count], expected, f"the rows of expert {expert}")

    def check_tokens(self, recv_x: Tensor) -> None:
        rows = self.sent_to(self.own.start, self.own.stop)
        expect_same(recv_x[: len(rows)], rows, "the received rows")

    def check_combined(self, y: Tensor) -> None:
        expect_same(y, (self.x * (gain(self.ids) * self.weights).sum(1, keepdim=True)).bfloat16(), "the combined rows")
