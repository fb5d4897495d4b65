"""Dispatch and combine as sequences of kernels and transfers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from .. import fp8
from ..exchange import (
    Checked,
    Counts,
    Exchange,
    Kind,
    Routing,
    Rows,
    Scaling,
    Slots,
    Tables,
    align,
    as_bytes,
    experts_of,
)
from .collective_tables import CollectiveTables
from .control import Control
from .faults import Fault
from .kernels import reference
from .kernels.interface import Keeping, Packing, Placing
from .local import Local
from .mapped_tables import tables_in_device_memory
from .records import ALIGNMENT, IDS, SOURCE, TOKEN, Format, Records
from .route import GpuRoute
from .staging import Staging
from .transfers import Transfer, Transfers


class GpuExchange(Exchange[GpuRoute]):
    fixes_shapes = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, hosts: list[int], timeout: timedelta) -> None:
        self._control = Control(group, timeout)
        self._local = Local(self._control, device)
        self._transfers = Transfers(self._control, self._local)
        self.device, self.rank, self.size, self.stream = device, group.rank(), group.size(), self._local.stream
        self._kernels, self._flags = self._local.kernels, self._local.faults.flags
        self._hosts = torch.tensor(hosts, device=device) if any(hosts) else None
        # Apart from the messages' blocks, which would otherwise all grow to this size.
        self._copies = Staging(device)
        self._dispatches = self._latest_cap = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, sparse: bool = False) -> Tensor:
        return self.stream.empty(shape, dtype)

    def _indices(self, *shape: int) -> Tensor:
        """Memory that only this exchange's stream will touch."""
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def count(self, topk_idx: Tensor, experts: int, hosts: list[int]) -> Counts:
        per_host = self.empty((max(hosts) + 1,), torch.int32) if any(hosts) else None
        per_rank, per_expert = self.empty((self.size,), torch.int32), self.empty((experts,), torch.int32)
        out = per_rank, per_host, per_expert, self.empty((len(topk_idx), self.size), torch.bool)
        self._kernels.count(topk_idx, None if per_host is None else self._hosts, out, self._flags)
        self.report(ending=True)
        return out

    def dispatch(
        self, rows: Rows, routing: Routing, min_rows: int = 0, zero_padding: bool = False
    ) -> tuple[Rows, GpuRoute]:
        top_k, alignment, cap = routing.topk_idx.shape[1], routing.alignment, routing.cap
        weighted = routing.weights is not None
        format = _format(rows, IDS + top_k * (1 + weighted))
        description = (
            f"{_describe(rows)} to {top_k} of {routing.experts} experts, {'with' if weighted else 'without'} weights, "
            + (f"expanded with alignment {alignment}" if alignment else "not expanded")
        )
        if cap:
            mark = self._transfers.agree_on_shape("dispatch", cap, description, format).mark
            route = self._fixed_route(routing, top_k if alignment else 1)
            transfer = self._transfers.fixed(format, cap, mark)
        else:
            mark, route = 0, self._exact_route(routing, f"a dispatch of {description}")
            transfer = self._transfer(format, route, mark)
        self._kernels.pack(rows, Packing(routing, self.rank, route.positions, mark), transfer.outgoing)
        transfer.run()

        labels = route.labels = transfer.incoming.labels().clone(memory_format=torch.contiguous_format)
        route.capacity = max(route.rows, min_rows)
        placing = Placing(top_k, route.local_experts, route.capacity, route.output_rows, by_token=not alignment)
        if alignment:
            placing = placing._replace(starts=route.groups()[0])
        self._kernels.place(labels, self.size if cap else 1, placing, self._flags, transfer.check)
        return self._deliver(transfer, rows, route, route.capacity, zero_padding), route

    def _fixed_route(self, routing: Routing, rows_per_record: int) -> GpuRoute:
        (tokens, top_k), cap = routing.topk_idx.shape, routing.cap
        self._latest_cap = cap
        return GpuRoute(
            top_k,
            len(experts_of(self.rank, self.size, routing.experts)),
            cap,
            positions=self._indices(tokens, self.size),
            output_rows=self._indices(self.size * (cap + 1), rows_per_record),
            alignment=routing.alignment,
        )

    def _exact_route(self, routing: Routing, call: str) -> GpuRoute:
        """Reads this rank's counts, which is the one time that the host waits for the device, and exchanges them."""
        ids, experts, size, alignment = routing.topk_idx, routing.experts, self.size, routing.alignment
        self._transfers.refuse_capture()
        claimed = routing.claimed_counts
        counts = self._indices(size + experts + (0 if claimed is None else len(claimed)))
        in_rank = torch.empty((len(ids), size), dtype=torch.bool, device=self.device)
        self._kernels.count(ids, None, (counts[:size], None, counts[size : size + experts], in_rank), self._flags)
        positions = (in_rank.t().flatten().cumsum(0).view(size, len(ids)).t() * in_rank - 1).int().contiguous()
        if claimed is not None:
            counts[size + experts :].copy_(claimed)
        numbers = counts.tolist()
        with Checked(self):
            # Its entry reports a bad index, whose flag has arrived with the counts.
            sent, per_expert = numbers[:size], numbers[size if claimed is None else size + experts :]

        shares = [experts_of(rank, size, len(per_expert)) for rank in range(size)]
        rows = [
            [sent[rank], *per_expert[own.start : own.stop], 0][: 1 + len(shares[0])] for rank, own in enumerate(shares)
        ]
        received, *by_expert = map(
            list, zip(*self._control.agree(f"{call}, counting {len(per_expert)}", rows), strict=True)
        )
        expert_counts = [sum(sources) for sources in by_expert[: len(shares[self.rank])]]
        self._dispatches, self._latest_cap = self._dispatches + 1, 0
        return GpuRoute(
            ids.shape[1],
            len(experts_of(self.rank, size, experts)),
            cap=0,
            positions=positions,
            output_rows=self._indices(sum(received), ids.shape[1] if alignment else 1),
            alignment=alignment,
            serial=self._dispatches,
            sent=sent,
            received=received,
            expert_counts=expert_counts,
            received_tokens=sum(received),
            rows=sum(align(count, alignment) for count in expert_counts) if alignment else sum(received),
        )

    def _transfer(self, format: Format, route: GpuRoute, mark: int, back: bool = False) -> Transfer:
        if route.sent is None or route.received is None:
            return self._transfers.fixed(format, route.cap, mark)
        return self._transfers.exact(format, *((route.received, route.sent) if back else (route.sent, route.received)))

    def _follow(
        self, kind: Kind, description: str, route: GpuRoute, format: Format, fill: Callable[[Records], None]
    ) -> Transfer:
        """Sends other records along a route, or back along it. Neither reads the device."""
        shape = None
        if route.cap:
            shape = self._transfers.agree_on_shape(kind, route.cap, description, format)
        else:
            self._transfers.refuse_capture()
            self._control.agree(f"a {kind} of {description} for dispatch {route.serial}")
        transfer = self._transfer(format, route, shape.mark if shape else 0, back=kind == "combine")
        fill(transfer.outgoing)
        if shape:
            transfer.outgoing.headers().copy_(shape.header)
        transfer.run()
        return transfer

    def replay(self, rows: Rows, route: GpuRoute, min_rows: int, zero_padding: bool = False) -> Rows:
        def fill(out: Records) -> None:
            self._kernels.spread(as_bytes(rows), route.positions, _rows_of(out, grouped=True))

        transfer = self._follow("replay", _describe(rows), route, _format(rows, 0), fill)
        reference.check_headers(transfer.check)
        return self._deliver(transfer, rows, route, max(route.capacity, min_rows), zero_padding)

    def _deliver(self, transfer: Transfer, like: Rows, route: GpuRoute, count: int, zero_padding: bool) -> Rows:
        out = Rows(*(None if part is None else self.empty((count, part.shape[1]), part.dtype) for part in like))  # type: ignore[arg-type]
        data, scales = as_bytes(out)
        target = Rows(data, None if scales is None else scales[None])
        self._kernels.spread(_rows_of(transfer.incoming), route.output_rows, target)
        transfer.release()
        if zero_padding and route.alignment:
            gaps = route.gaps().view(-1, 1)
            zeros = (
                None if part is None else part.new_zeros(part.shape[1]).expand(len(gaps), -1) for part in (data, scales)
            )
            self._kernels.spread(Rows(*zeros), gaps, target)  # type: ignore[arg-type]
        self.report(ending=True)
        return out

    def _spread_labels(
        self, labels: Tensor, rows: Tensor, count: int, filler: int = 0, room: Tensor | None = None
    ) -> Tensor:
        shape = count, labels.shape[1]
        out = (self.empty(shape, torch.int32) if room is None else room.view(torch.int32).view(shape)).fill_(filler)
        self._kernels.spread(Rows(labels.view(torch.uint8)), rows, Rows(out.view(torch.uint8)))
        return out

    def local_experts(self, route: GpuRoute, rows: int) -> Tensor:
        with self._scratch(4 * rows * route.top_k) as room:
            labels = self._spread_labels(route.label_columns(IDS, route.top_k), route.output_rows, rows, room=room)
            return torch.sub(labels, 1, out=self.empty(labels.shape, torch.int64))

    def weights(self, route: GpuRoute, rows: int, expanded: bool) -> Tensor:
        bits = route.label_columns(IDS + route.top_k, route.top_k)
        if not expanded:
            return self._spread_labels(bits, route.output_rows, rows).view(torch.float32)
        each = self._spread_labels(bits.flatten().unsqueeze(1), route.output_rows.view(-1, 1), rows)
        return each.view(torch.float32).view(rows)

    def expert_counts(self, route: GpuRoute) -> Tensor:
        return route.counts().int()

    def claimed_counts(self, route: GpuRoute, claimed: Tensor) -> list[int]:
        return route.expert_counts or []

    def source_counts(self, route: GpuRoute) -> Tensor:
        return route.source_counts().int()

    def metadata(self, route: GpuRoute, rows: int, cap: int) -> Tensor:
        token_rows, slot_rows = route.output_rows, route.output_rows
        if route.alignment:
            used = (slot_rows >= 0).any(1, keepdim=True)
            token_rows = (used.cumsum(0) * used - 1).int()
        else:
            slot_rows = slot_rows.new_full((len(slot_rows), route.top_k), -1)
        source, token = route.label_columns(SOURCE, 1), route.label_columns(TOKEN, 1)
        return self._spread_labels(torch.cat([source * cap + token, source, slot_rows], 1), token_rows, rows, -1)

    def combine(
        self,
        x: Tensor,
        route: GpuRoute,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        single_reduction: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        kernels, rows, top_k = self._kernels, route.output_rows, route.top_k
        partial = torch.float32 if single_reduction and route.alignment else x.dtype
        format = Format(x.shape[1] * partial.itemsize, 0 if weights is None else top_k)

        def fill(out: Records) -> None:
            kernels.sum_rows(x, rows, out.data(partial))
            if weights is not None and route.alignment:
                each = torch.empty((rows.numel(), 1), dtype=torch.float32, device=self.device)
                kernels.sum_rows(weights.unsqueeze(1), rows.view(-1, 1), each)
                out.scales(torch.float32).copy_(each.view_as(rows))
            elif weights is not None:
                kernels.sum_rows(weights, rows, out.scales(torch.float32))
            if route.cap and len(x) < route.capacity:
                needed = rows.max().long() + 1
                reference.flag(self._flags, (needed > len(x)) * int(Fault.TOO_FEW_ROWS), needed, len(x))

        description = f"{_describe(Rows(x))}, sent as {partial} with {format.packs} weights"
        transfer = self._follow("combine", description, route, format, fill)
        out, returned = self.empty((route.sent_tokens, x.shape[1]), x.dtype), None
        kernels.sum_rows(transfer.incoming.data(partial), route.positions, out, None, biases, transfer.check)
        if weights is not None:
            returned = self.empty((route.sent_tokens, top_k), torch.float32)
            kernels.sum_rows(transfer.incoming.scales(torch.float32), route.positions, returned)
        transfer.release()
        self.report(ending=True)
        return out, returned

    def send_to_slots(
        self, x: Tensor, routing: Routing, scaling: Scaling | None, out: Slots, deferred: bool
    ) -> Callable[[], GpuRoute]:
        (experts, slots, hidden), top_k = out.data.shape, routing.topk_idx.shape[1]
        packs = 0 if scaling is None else fp8.scale_packs(hidden, scaling.use_ue8m0)
        format = Format(hidden * out.data.element_size(), packs, IDS + top_k)
        description = f"rows of {hidden} {out.data.dtype} and {packs} scales to {top_k} of {routing.experts} experts"
        mark = self._transfers.agree_on_shape("low-latency dispatch", routing.cap, description, format).mark
        route, transfer = self._fixed_route(routing, top_k), self._transfers.fixed(format, routing.cap, mark)
        packing = Packing(routing, self.rank, route.positions, mark, scaling, out.topk_idx)
        self._kernels.pack(Rows(x), packing, transfer.outgoing)
        transfer.start()

        def receive() -> GpuRoute:
            outputs = out.counts, out.totals, out.src_info, out.layout_range
            placing = Placing(top_k, experts, experts * slots, route.output_rows, False, None, *outputs)
            data = as_bytes(Rows(out.data.flatten(0, 1))).data
            scales = None if out.scales is None else out.scales.view(torch.int32).mT
            transfer.wait()
            self._kernels.place(transfer.incoming.labels(), self.size, placing, self._flags, transfer.check)
            self._kernels.spread(_rows_of(transfer.incoming), route.output_rows, Rows(data, scales))
            transfer.release()
            self.report(ending=True)
            return route

        return receive

    def send_from_slots(
        self, x: Tensor, route: GpuRoute, ids: Tensor, dispatched: Tensor, weights: Tensor, out: Tensor, deferred: bool
    ) -> Callable[[], None]:
        """The weights go to the experts first. So one row comes back for a token from each rank, not one per expert."""
        x = x.flatten(0, 1)
        formats = Format(4 * route.top_k), Format(x.shape[1] * x.element_size())
        description = f"{_describe(Rows(x))} with {route.top_k} weights"
        mark = self._transfers.agree_on_shape("low-latency combine", route.cap, description, *formats).mark
        gates, sums = (self._transfers.fixed(format, route.cap, mark) for format in formats)
        rows = route.output_rows
        # The weights come only once every rank has made this call. A copy of the rows waits for them, not the caller.
        with self._keeping(x, rows) if deferred else nullcontext() as keeping:
            self._kernels.pack_weights(ids, dispatched, weights, mark, gates.outgoing, keeping)
            if keeping:
                self.stream.release_caller()
                x, rows = keeping.out, keeping.out_rows
            gates.run()
            arrived = gates.incoming.data(torch.float32)
            self._kernels.sum_rows(x, rows, sums.outgoing.data(x.dtype), arrived, check=gates.check)
        gates.release()
        sums.start()

        def receive() -> None:
            sums.wait()
            self._kernels.sum_rows(sums.incoming.data(out.dtype), route.positions, out)
            sums.release()
            self.report(ending=True)

        return receive

    @contextmanager
    def _keeping(self, x: Tensor, rows: Tensor) -> Iterator[Keeping]:
        start, count = align(rows.nbytes, ALIGNMENT), min(len(x), rows.numel())
        end = start + count * x.shape[1] * x.element_size()
        with self._scratch(end) as room:
            out_rows = room[: rows.nbytes].view(torch.int32).view_as(rows)
            yield Keeping(x, rows, room[start:].view(x.dtype).view(count, x.shape[1]), out_rows)

    @contextmanager
    def _scratch(self, size: int) -> Iterator[Tensor]:
        """So many bytes of this exchange's own, for work on its stream."""
        block = self._copies.take(size, self.stream.is_capturing())
        yield block[:size]
        self._copies.give_back(block)

    def tables(self, rows: Sequence[int], row_bytes: int) -> Tables:
        mapped = (
            None if self._hosts is not None else tables_in_device_memory(self._control, self.device, rows, row_bytes)
        )
        return mapped or CollectiveTables(self._control, self._local, self._transfers.wire, rows, row_bytes)

    def barrier(self) -> None:
        self._local.refuse_capture("a barrier", "call it outside the graph")
        self.stream.synchronize()
        with Checked(self):
            # Its entry reports every fault so far, and the other ranks hear of it in this same call.
            pass
        self._control.agree("a barrier")

    def report(self, ending: bool = False) -> None:
        self._local.faults.report(ending)

    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        self._transfers.refuse(reason, kind or "", cap if isinstance(cap, int) else self._latest_cap)

    def waited_nanoseconds(self) -> None:
        """A collective does not tell whom it waited for."""


def _format(rows: Rows, labels: int) -> Format:
    return Format(
        rows.data.shape[1] * rows.data.element_size(), 0 if rows.scales is None else rows.scales.shape[1], labels
    )


def _rows_of(records: Records, grouped: bool = False) -> Rows:
    if not records.format.packs:
        return Rows(records.data())
    return Rows(records.data(), records.scales()[None] if grouped else records.scales())


def _describe(rows: Rows) -> str:
    scales = "" if rows.scales is None else f" and {rows.scales.shape[1]} scales"
    return f"rows of {rows.data.shape[1]} {rows.data.dtype}{scales}"
