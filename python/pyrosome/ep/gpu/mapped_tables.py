"""Engram tables on one host. Every rank maps every shard, so a fetch is one gather, in which no owner takes part."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..events import EventOverlap
from ..exchange import Kind, align
from . import sharing
from .control import Control
from .kernels.interface import Shards
from .local import Local

_ALIGNMENT = 256


class MappedTables:
    """Each rank's layers lie in one block, after a row that proves the mapping."""

    def __init__(self, local: Local, own: Tensor, blocks: list[Tensor], rank: int, layout: _Layout) -> None:
        self._local, self.device, self._row_bytes = local, local.device, layout.row_bytes
        self.total_rows = [sum(layer) for layer in layout.counts[1:]]
        self._proof, *self.shards = layout.split(own, rank)
        parts = zip(*(layout.split(block, owner) for owner, block in enumerate(blocks)), strict=True)
        self._proofs, *self._layers = (Shards.of(list(layer), self.device) for layer in parts)
        # No gather may outlast the mappings.
        weakref.finalize(self, lambda _: local.stream.synchronize(), blocks).atexit = False

    def write_proof(self, rank: int) -> None:
        """Writes after all have mapped the shard, so that a copy of it would not pass."""
        self._proof.fill_(rank % 255 + 1)
        self.drain()

    def check_proofs(self) -> None:
        ranks = torch.arange(len(self._proofs.parts), device=self.device)
        if not (self._start(self._proofs, ranks)() == ranks[:, None] % 255 + 1).all():
            raise RuntimeError("a gather did not give what the other ranks wrote")

    def fetch(self, indices: Tensor) -> list[Callable[[], Tensor]]:
        return [self._start(shards, rows) for shards, rows in zip(self._layers, indices.unbind(), strict=True)]

    def _start(self, shards: Shards, rows: Tensor) -> Callable[[], Tensor]:
        local = self._local
        with local.stream.call(rows) as call:
            out = local.stream.empty((len(rows), self._row_bytes), torch.uint8)
            local.kernels.gather(shards, rows, out, local.faults.flags)
            self.report()
            return partial(self._wait, call.end(True, out), out)

    def _wait(self, event: EventOverlap, out: Tensor) -> Tensor:
        event.current_stream_wait()
        self.report()
        return out

    def drain(self) -> None:
        self._local.stream.synchronize()

    def report(self) -> None:
        self._local.faults.report()

    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        """A fetch is one-sided, so nobody waits for it."""


class _Layout:
    def __init__(self, counts: list[list[int]], row_bytes: int) -> None:
        self.counts, self.row_bytes = [[1] * len(counts[0]), *counts], row_bytes

    def offsets(self, rank: int) -> list[int]:
        return [0, *accumulate(align(layer[rank] * self.row_bytes, _ALIGNMENT) for layer in self.counts)]

    def split(self, block: Tensor, rank: int) -> list[Tensor]:
        return [
            block[start : start + layer[rank] * self.row_bytes].view(layer[rank], self.row_bytes)
            for start, layer in zip(self.offsets(rank), self.counts, strict=False)
        ]


def tables_in_device_memory(
    control: Control, device: torch.device, rows: Sequence[int], row_bytes: int
) -> MappedTables | None:
    if device.type != "cuda":
        return tables_in_host_memory(control, device, rows, row_bytes) if device.type == "cpu" else None
    return _map(control, device, rows, row_bytes, lambda size, _: sharing.device_memory(size, device))


def tables_in_host_memory(
    control: Control, device: torch.device, rows: Sequence[int], row_bytes: int
) -> MappedTables | None:
    return _map(control, device, rows, row_bytes, sharing.host_memory) if sys.platform == "linux" else None


def _map(
    control: Control,
    device: torch.device,
    rows: Sequence[int],
    row_bytes: int,
    allocate: Callable[[int, ExitStack], sharing.Shared],
) -> MappedTables | None:
    """The tables; or, on every rank and with a warning, None if any step fails on one."""
    layout, local, rank = _Layout(control.share_rows(rows, row_bytes), row_bytes), Local(control, device), control.rank
    own: sharing.Shared
    tables: MappedTables

    def offer(invited: ExitStack) -> list[Any]:
        nonlocal own
        own = allocate(layout.offsets(rank)[-1], invited)
        return [None if peer == rank else own.invite() for peer in range(control.size)]

    def accept(offers: list[Any]) -> None:
        nonlocal tables
        blocks = [own.tensor if owner == rank else opens[rank](device) for owner, opens in enumerate(offers)]
        tables = MappedTables(local, own.tensor, [sharing.seen_from(device, block) for block in blocks], rank, layout)

    try:
        with ExitStack() as invited, torch.inference_mode(False):
            offers = _on_all_ranks(control, partial(offer, invited))
            _on_all_ranks(control, partial(accept, offers))
        _on_all_ranks(control, lambda: tables.write_proof(rank))
        _on_all_ranks(control, lambda: tables.check_proofs())
    except _FailedStep as failure:
        message = f"the ranks cannot map each other's Engram shards ({failure}), so rows are sent instead"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return tables


class _FailedStep(Exception):
    pass


def _on_all_ranks(control: Control, step: Callable[[], object]) -> list[Any]:
    try:
        outcome: tuple[object, str | None] = step(), None
    except (RuntimeError, OSError) as error:
        outcome = None, f"rank {control.rank}: {error}"
    outcomes = [outcome] * control.size
    dist.all_gather_object(outcomes, outcome, control.group)
    for _, failure in outcomes:
        if failure:
            raise _FailedStep(failure)
    return [result for result, _ in outcomes]
