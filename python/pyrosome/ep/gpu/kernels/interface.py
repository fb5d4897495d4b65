"""What the fused kernels and their reference both do. None reads a value on the host, or trusts an index."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...exchange import Counts, Routing, Rows, Scaling
from ..faults import Flags
from ..records import HeaderCheck, Records


class Packing(NamedTuple):
    """`positions` is [tokens, ranks] records, or -1. With a cap it is an output, and a token's record is its own."""

    routing: Routing
    rank: int
    positions: Tensor
    mark: int = 0
    scaling: Scaling | None = None
    # Receives a copy of the ids.
    kept_ids: Tensor | None = None


class Placing(NamedTuple):
    """Gives records their output rows, in order, within groups: one group in all, or one for each local expert.

    `rows` receives [records, 1] rows if `by_token`, else [records, top_k]; -1 for none, or at `limit` and beyond.
    """

    top_k: int
    experts: int
    limit: int
    rows: Tensor
    by_token: bool = False
    # Each group's first row, and then a repeated expert gets a row each time. Otherwise groups share `limit` evenly.
    starts: Tensor | None = None
    # The outputs of a low-latency dispatch. Its counts are also added to `totals`.
    counts: Tensor | None = None
    totals: Tensor | None = None
    src_info: Tensor | None = None
    layout_range: Tensor | None = None


class Keeping(NamedTuple):
    """Copies the rows of x that `rows` names into `out`. `out_rows` receives their places there, or -1.

    `out` has a row for each entry of `rows`; or, if that is less, is the size of x, and rows keep their places.
    """

    x: Tensor
    rows: Tensor
    out: Tensor
    out_rows: Tensor

    @property
    def by_entry(self) -> bool:
        return len(self.out) == self.rows.numel()


class Shards(NamedTuple):
    """All ranks' parts of one table, as this device sees them. `starts` ends with the number of rows."""

    parts: list[Tensor]
    starts: Tensor
    addresses: Tensor

    @staticmethod
    def of(parts: list[Tensor], device: torch.device) -> Shards:
        starts, addresses = [0, *accumulate(map(len, parts))], [part.data_ptr() for part in parts]
        return Shards(parts, torch.tensor(starts, device=device), torch.tensor(addresses, device=device))


class Kernels(Protocol):
    """Matrices may have any stride between rows, but for ids and their weights."""

    def count(self, ids: Tensor, hosts: Tensor | None, out: Counts, flags: Flags) -> None:
        """The layout of a dispatch. `hosts` numbers each rank's host."""

    def pack(self, rows: Rows, packing: Packing, out: Records) -> None:
        """Writes each token, cast if need be, into one record of each rank that wants it; and the headers."""

    def place(self, labels: Tensor, sources: int, placing: Placing, flags: Flags, check: HeaderCheck | None) -> None:
        """`labels` holds equally many records from each of the `sources`."""

    def spread(self, source: Rows, rows: Tensor, out: Rows) -> None:
        """Copies each source row to those of `out` that `rows` names. Data is bytes, and scales are int32.

        The scales of `out` are [groups, rows of a group, packs], with any strides.
        """

    def pack_weights(
        self, ids: Tensor, dispatched: Tensor, weights: Tensor, mark: int, out: Records, keeping: Keeping | None
    ) -> None:
        """Writes the weights for every rank, with 0 where an id has changed since the dispatch; and the headers."""

    def sum_rows(
        self,
        x: Tensor,
        rows: Tensor,
        out: Tensor,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        check: HeaderCheck | None = None,
    ) -> None:
        """Adds up, in F32 and in order, the rows of x that each row of `rows` names. A weight of 0 skips its row."""

    def gather(self, shards: Shards, rows: Tensor, out: Tensor, flags: Flags) -> None:
        """Reads rows of a table by their global numbers. Any that it lacks gives zeros."""
