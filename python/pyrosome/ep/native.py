"""CPU tensors, over Pyrosome's own links."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import torch
from torch import Tensor

from .. import _native
from .._native import Combine, Dispatch, Handle
from ..errors import Error, InputError
from . import fp8
from .exchange import Checked, Counts, Exchange, Kind, Routing, Rows, Scaling, Slots, as_bits, dense_strides, experts_of
from .pool import CPU, Pool
from .streams import Stream

_placement = lru_cache(maxsize=16)(_native.Placement)
_FAREWELL_WAIT_SECONDS = 1


class NativeExchange(Exchange[Handle]):
    device = CPU
    stream = Stream(CPU)

    def __init__(self, group: _native.Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self._pool = Pool()
        self._departure = _Departure(group)
        self._leave = weakref.finalize(self, self._departure.leave)

    def close(self) -> None:
        self._leave()
        self._pool.release()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, sparse: bool = False) -> Tensor:
        return self._pool.empty(shape, dtype, sparse)

    def count(self, topk_idx: Tensor, experts: int, hosts: list[int]) -> Counts:
        placement = _placement(experts, self.size)
        per_rank = torch.empty(self.size, dtype=torch.int32, device=CPU)
        per_expert = torch.empty(experts, dtype=torch.int32, device=CPU)
        in_rank = torch.empty(topk_idx.shape[0], self.size, dtype=torch.bool, device=CPU)
        per_host = torch.empty(max(hosts) + 1, dtype=torch.int32, device=CPU) if any(hosts) else None
        placement.count(topk_idx, hosts, (per_rank, per_host, per_expert, in_rank))
        return per_rank, per_host, per_expert, in_rank

    def dispatch(
        self, rows: Rows, routing: Routing, min_rows: int = 0, zero_padding: bool = False
    ) -> tuple[Rows, Handle]:
        call = self._start(rows, routing, None)
        route = call.handle()
        return self._receive(call, rows, route, min_rows, zero_padding), route

    def replay(self, rows: Rows, route: Handle, min_rows: int, zero_padding: bool = False) -> Rows:
        call = Dispatch.replay(self.group, as_bits(rows.data), rows.scales, route)
        return self._receive(call, rows, route, min_rows, zero_padding)

    def _start(self, rows: Rows, routing: Routing, max_tokens: int | None) -> Dispatch:
        experts, ids, weights, alignment, _, _ = routing
        placement = _placement(experts, self.size)
        return Dispatch(self.group, as_bits(rows.data), rows.scales, placement, ids, weights, alignment, max_tokens)

    def _receive(self, call: Dispatch, sent: Rows, route: Handle, min_rows: int, zero_padding: bool) -> Rows:
        count, sparse = max(route.rows, min_rows), min_rows > route.rows
        data = self._pool.empty((count, sent.data.shape[1]), sent.data.dtype, sparse)
        scales = None if sent.scales is None else self.empty((count, sent.scales.shape[1]), sent.scales.dtype, sparse)
        call.receive(as_bits(data), scales, zero_padding)
        return Rows(data, scales)

    def local_experts(self, route: Handle, rows: int) -> Tensor:
        out = self._pool.empty((rows, route.top_k), torch.int64)
        route.write_local_experts(out)
        return out

    def weights(self, route: Handle, rows: int, expanded: bool) -> Tensor:
        out = self._pool.empty((rows,) if expanded else (rows, route.top_k), torch.float32)
        (route.write_row_weights if expanded else route.write_weights)(out)
        return out

    def expert_counts(self, route: Handle) -> Tensor:
        return torch.tensor(route.expert_counts, dtype=torch.int32, device=CPU)

    def claimed_counts(self, route: Handle, claimed: Tensor) -> list[int]:
        row = dense_strides(claimed.to(CPU, torch.int64)[None])
        everyone = Routing(self.size, torch.arange(self.size, device=CPU)[None])
        own = experts_of(self.rank, self.size, len(claimed))
        return self.dispatch(Rows(row), everyone)[0].data.sum(0)[own.start : own.stop].tolist()

    def source_counts(self, route: Handle) -> Tensor:
        return torch.tensor(route.tokens_per_source, dtype=torch.int32, device=CPU)

    def metadata(self, route: Handle, rows: int, cap: int) -> Tensor:
        tokens = self.empty((route.received_tokens,), torch.int64)
        slot_rows = self.empty((route.received_tokens, route.top_k), torch.int64)
        route.write_sources(tokens, slot_rows)
        ranks = torch.repeat_interleave(tokens.new_tensor(route.tokens_per_source), output_size=len(tokens))
        out = tokens.new_full((rows, route.top_k + 2), -1, dtype=torch.int32)
        out[: len(tokens)] = torch.column_stack([ranks * cap + tokens, ranks, slot_rows])
        return out

    def combine(
        self,
        x: Tensor,
        route: Handle,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        single_reduction: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        call = Combine(self.group, route, x, None, single_reduction)
        out = self._pool.empty((route.sent_tokens, x.shape[1]), x.dtype)
        call.receive(biases, out)
        if weights is None:
            return out, None
        returned = self.empty((route.sent_tokens, route.top_k), torch.float32)
        route.return_weights(self.group, weights, returned)
        return out, returned

    def _quantize(self, x: Tensor, round_scale: bool, use_ue8m0: bool) -> Rows:
        tokens, hidden = x.shape
        data = self.empty((tokens, hidden), torch.uint8)
        scales = self.empty((tokens, fp8.scale_packs(hidden, use_ue8m0)), torch.int32 if use_ue8m0 else torch.float32)
        _native.quantize(x, round_scale, use_ue8m0, data, scales)
        return Rows(data, scales)

    def send_to_slots(
        self, x: Tensor, routing: Routing, scaling: Scaling | None, out: Slots, deferred: bool
    ) -> Callable[[], Handle]:
        with Checked(self):
            rows = Rows(x) if scaling is None else self._quantize(x, *scaling)
        out.topk_idx.copy_(routing.topk_idx)
        call = self._start(rows, Routing(routing.experts, out.topk_idx), routing.cap)
        if deferred:
            call.detach()
        return partial(self._receive_slots, call, out)

    def _receive_slots(self, call: Dispatch, out: Slots) -> Handle:
        route = call.receive(as_bits(out.data), out.scales, False, None if out.scales is None else out.data.shape[1])
        route.write_slots(out.counts, out.src_info, out.layout_range)
        if out.totals is not None:
            out.totals.add_(out.counts)
        return route

    def send_from_slots(
        self, x: Tensor, route: Handle, ids: Tensor, dispatched: Tensor, weights: Tensor, out: Tensor, deferred: bool
    ) -> Callable[[], None]:
        with Checked(self):
            weights = _still_chosen(ids, dispatched, weights)
        call = Combine(self.group, route, x, weights, False)
        if deferred:
            call.detach()
        return partial(call.receive, (), out)

    def tables(self, rows: Sequence[int], row_bytes: int) -> NativeTables:
        engram = _native.Engram(self.group, rows, row_bytes)
        self._departure.served = None if engram.is_all_mapped() else engram
        return NativeTables(self, engram, len(rows), row_bytes)

    def barrier(self) -> None:
        _meet(self.group, _BARRIER_BYTES)

    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        _native.refuse(self.group, reason)

    def report(self) -> None:
        """Every fault is found within its call."""

    def waited_nanoseconds(self) -> list[int]:
        return self.group.waited_nanoseconds()


class NativeTables:
    device = CPU

    def __init__(self, exchange: NativeExchange, engram: _native.Engram, layers: int, row_bytes: int) -> None:
        self._exchange, self._engram, self._row_bytes = exchange, engram, row_bytes
        self.shards = [_view(engram.shard(layer), row_bytes) for layer in range(layers)]
        self.total_rows = [engram.total_rows(layer) for layer in range(layers)]

    def fetch(self, indices: Tensor) -> list[Callable[[], Tensor]]:
        fetches = [self._engram.fetch(layer, rows) for layer, rows in enumerate(indices.unbind())]
        return [partial(self._wait, fetch, indices.shape[1]) for fetch in fetches]

    def _wait(self, fetch: _native.Fetch, rows: int) -> Tensor:
        out = self._exchange.empty((rows, self._row_bytes), torch.uint8)
        fetch.wait(out)
        return out

    def drain(self) -> None:
        """No device reads these tables."""

    def report(self) -> None:
        """A bad row is found within its fetch."""

    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        """A fetch is one-sided, so nobody waits for it."""


def _still_chosen(ids: Tensor, dispatched: Tensor, weights: Tensor) -> Tensor:
    """The weights, with 0 for each slot that has become -1 since the dispatch."""
    if torch.equal(ids, dispatched):
        return weights
    dropped = ids == -1
    if not (dropped | (ids == dispatched)).all():
        raise InputError("topk_idx differs from the dispatched one; only changing slots to -1 is possible")
    return weights.masked_fill(dropped, 0)


def _view(shard: _native.Shard, row_bytes: int) -> Tensor:
    if not shard.bytes:
        return torch.empty((0, row_bytes), dtype=torch.uint8, device=CPU)
    memory = (ctypes.c_ubyte * shard.bytes).from_address(shard.address)
    # The tensor keeps `memory` alive, and so the mapping.
    vars(memory)["owner"] = shard
    return torch.frombuffer(memory, dtype=torch.uint8).view(-1, row_bytes)


# Row widths that tell the two kinds of meeting apart.
_BARRIER_BYTES, _FAREWELL_BYTES = 1, 3


def _meet(group: _native.Group, row_bytes: int) -> None:
    """A dispatch of nothing: a barrier that heeds masks and refusals."""
    rows = torch.empty((0, row_bytes), dtype=torch.uint8, device=CPU)
    ids = torch.empty((0, 1), dtype=torch.int64, device=CPU)
    Dispatch(group, rows, None, _placement(group.size, group.size), ids, None).receive(rows, None)


class _Departure:
    """Leaves a group. A rank whose table rows others ask for goes on serving them until those leave too."""

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self.served: _native.Engram | None = None

    def leave(self) -> None:
        failing = sys.exc_info()[0] is not None or hasattr(sys, "last_value")
        if failing or self.served is None:
            self._close()
        elif threading.main_thread().is_alive():
            farewell = threading.Thread(target=self._serve_until_all_leave, name="pyrosome-farewell")
            farewell.start()
            farewell.join(_FAREWELL_WAIT_SECONDS)
        else:
            self._serve_until_all_leave()

    def _serve_until_all_leave(self) -> None:
        try:
            with suppress(Error):
                _meet(self._group, _FAREWELL_BYTES)
        finally:
            self._close()

    def _close(self) -> None:
        self._group.close()
        self.served = None
