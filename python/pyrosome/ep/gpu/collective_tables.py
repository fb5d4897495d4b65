"""Engram tables whose shards other ranks cannot map. Owners take part in a fetch, so every rank must call it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..exchange import Checked, Kind
from .control import Control
from .faults import out_of_range
from .local import Local
from .wire import Wire


class CollectiveTables:
    def __init__(self, control: Control, local: Local, wire: Wire, rows: Sequence[int], row_bytes: int) -> None:
        self._control, self._local, self._wire, self.device = control, local, wire, local.device
        counts = control.share_rows(rows, row_bytes)
        self.total_rows = [sum(layer) for layer in counts]
        self._starts = [sum(layer[: control.rank]) for layer in counts]
        self._ends = torch.tensor(counts, device=self.device).cumsum(1)
        self.shards = [torch.zeros((count, row_bytes), dtype=torch.uint8, device=self.device) for count in rows]

    def fetch(self, indices: Tensor) -> list[Callable[[], Tensor]]:
        self._local.refuse_capture("a fetch from ranks whose memory is not mapped", "keep the ranks on one host")
        with Checked(self):
            for rows, total in zip(indices, self.total_rows, strict=True):
                outside = rows[(rows < -1) | (rows >= total)]
                if len(outside):
                    raise out_of_range("row", int(outside[0]), total)
        return [self._fetch_layer(layer, rows) for layer, rows in enumerate(indices)]

    def _fetch_layer(self, layer: int, rows: Tensor) -> Callable[[], Tensor]:
        control, shard, wanted = self._control, self.shards[layer], rows >= 0
        # Sorted, the distinct rows are grouped by owner.
        distinct, places = rows[wanted].unique(return_inverse=True)
        asked = torch.bucketize(distinct, self._ends[layer], right=True).bincount(minlength=control.size).tolist()
        served = [count for (count,) in control.agree(f"a fetch from layer {layer}", [[count] for count in asked])]
        requests, answers = distinct.new_empty(sum(served)), shard.new_empty((len(distinct), shard.shape[1]))
        self._wire.start(requests, distinct, served, asked)()
        arrive = self._wire.start(answers, shard[requests - self._starts[layer]], asked, served)

        def wait() -> Tensor:
            arrive()
            out = shard.new_zeros((len(wanted), shard.shape[1]))
            out[wanted] = answers[places]
            return out

        return wait

    def drain(self) -> None:
        """The exchange's barrier does that."""

    def report(self) -> None:
        """A bad row is found on the host."""

    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        if not self._local.stream.is_capturing():
            self._control.refuse(reason)
