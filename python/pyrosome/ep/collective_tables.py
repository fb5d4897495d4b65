"""Engram tables on any device. Owners take part in a fetch, so every rank must call it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .all_to_all import AllToAll, check_range
from .exchange import Checked


class CollectiveTables:
    def __init__(self, wire: AllToAll, rows: Sequence[int], row_bytes: int) -> None:
        self._wire = wire
        call = f"making {len(rows)} tables with rows of {row_bytes} bytes"
        counts = [wire.agree(call, [count] * wire.size) for count in rows]
        self.total_rows = [sum(layer) for layer in counts]
        self._starts = [sum(layer[: wire.rank]) for layer in counts]
        self._ends = torch.tensor(counts, device=wire.device).cumsum(1)
        self.shards = [torch.zeros((count, row_bytes), dtype=torch.uint8, device=wire.device) for count in rows]

    def fetch(self, indices: Tensor) -> list[Callable[[], Tensor]]:
        layers = indices.to(self._wire.device).unbind()
        with Checked(self):
            for rows, total in zip(layers, self.total_rows, strict=True):
                check_range(rows, total, "row")
        return [self._fetch_layer(layer, rows) for layer, rows in enumerate(layers)]

    def _fetch_layer(self, layer: int, rows: Tensor) -> Callable[[], Tensor]:
        wire, wanted = self._wire, rows >= 0
        # Sorted, the distinct rows are grouped by owner.
        distinct, places = rows[wanted].unique(return_inverse=True)
        asked = torch.bucketize(distinct, self._ends[layer], right=True).bincount(minlength=wire.size).tolist()
        served = wire.agree(f"a fetch from layer {layer}", asked)
        requests = wire.start(distinct[:, None], asked, served)()[:, 0]
        answers = wire.start(self.shards[layer][requests - self._starts[layer]], served, asked)

        def wait() -> Tensor:
            out = self.shards[layer].new_zeros((len(wanted), self.shards[layer].shape[1]))
            out[wanted] = answers()[places]
            return out

        return wait

    def refuse(self, reason: str) -> None:
        self._wire.refuse(reason)
