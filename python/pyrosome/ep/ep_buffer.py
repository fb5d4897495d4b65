"""DeepEP's second interface: `ElasticBuffer`, later named `EPBuffer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError
from . import checks, fp8
from .base import SIZE_UNIT, BufferBase
from .delivery import Delivery, as_tokens, cap_of, combine
from .engram import Storage, pinned_tables, storage_sizes
from .ep_handle import EPHandle
from .events import Event, EventHandle, wait_for
from .exchange import Checked, Exchange, Kind, Routing, Rows, align, experts_of
from .pool import CPU
from .streams import Call


class EPBuffer(BufferBase):
    """Dispatch and combine in the plain or the expanded layout, and one Engram table. Always deterministic."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        # In DeepEP, too, a late rank trips whichever is shorter.
        super().__init__(group, min(num_cpu_timeout_secs, num_gpu_timeout_secs), explicitly_destroy)
        self.num_bytes = SIZE_UNIT if num_bytes is None else num_bytes
        self.num_max_tokens_per_rank, self.num_allocated_qps = num_max_tokens_per_rank, num_allocated_qps
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self._storage: Storage | None = None

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return SIZE_UNIT

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *tuning: float, **named_tuning: float) -> int:
        """None are set aside for communication."""
        return 0

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 0

    def dispatch(
        self,
        x: checks.Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Gives (recv_x, recv_topk_idx, recv_topk_weights, handle, event).

        With `defer_epilogue` it gives only the event, whose wait() gives the rest. A `handle` replays its routing
        and layout. With do_cpu_sync=False, outputs have the size that any routing would fit.
        """
        exchange = self._exchange_for(x)
        device = exchange.device
        cap = self.num_max_tokens_per_rank if num_max_tokens_per_rank is None else num_max_tokens_per_rank
        synced = do_cpu_sync is None or bool(do_cpu_sync)
        kind: Kind = "replay" if handle is not None and topk_weights is None else "dispatch"
        inputs = x, topk_idx, topk_weights, cumulative_local_expert_recv_stats, getattr(handle, "topk_idx", None)
        with exchange.stream.call(inputs, previous_event, allocate_on_comm_stream) as call:
            wait_for(previous_event_before_epilogue)
            with Checked(exchange, kind, cap_of(handle) if handle is not None else 0 if synced else cap):
                if handle is None:
                    rows = checks.rows(x, None, device)
                    ids = checks.topk_idx(topk_idx, rows.data.shape[0], device)
                    experts = checks.experts(num_experts)
                    alignment = checks.count("expert_alignment", 1 if expert_alignment is None else expert_alignment, 1)
                    cap = checks.count("num_max_tokens_per_rank", cap, 1)
                    checks.within_cap(ids.shape[0], "num_max_tokens_per_rank", cap)
                else:
                    _check_replay(handle, exchange, topk_idx, num_experts, num_max_tokens_per_rank, expert_alignment)
                    if do_expand and not handle.do_expand:
                        raise InputError("this handle is not expanded; leave out do_expand, or dispatch anew")
                    rows = checks.rows(x, handle.route.sent_tokens, device)
                    ids, experts, do_expand = handle.topk_idx, handle.num_experts, handle.do_expand
                    alignment, cap = handle.expert_alignment, handle.num_max_tokens_per_rank
                fixed_cap = handle.cap if handle is not None else 0 if synced else cap
                weights = checks.topk_weights(topk_weights, ids)
                routing = Routing(experts, ids, weights, alignment if do_expand else None, fixed_cap)
                local = len(experts_of(self.rank_idx, self.num_ranks, experts))
                counted = checks.statistics(
                    "cumulative_local_expert_recv_stats", cumulative_local_expert_recv_stats, local, device
                )
                min_rows = _worst_rows(exchange, routing, local) if handle is None else handle.rows

            if handle is not None and routing.weights is None:
                received, route = exchange.replay(rows, handle.route, min_rows, bool(do_zero_padding)), handle.route
            else:
                # The layout depends on the ids alone, so with new weights a dispatch arrives just as the handle's did.
                received, route = exchange.dispatch(rows, routing, min_rows, bool(do_zero_padding))
            count = received.data.shape[0]
            if handle is None:
                kept = Routing(experts, ids.clone(), None, routing.alignment, fixed_cap) if do_handle_copy else routing
                tokens = max(route.received_tokens, self.num_ranks * fixed_cap)
                handle = EPHandle(exchange, route, kept, count, tokens, alignment, cap, num_sms)
            if counted is not None:
                counted += exchange.expert_counts(route)
            if use_tma_aligned_col_major_sf and received.scales is not None:
                received = Rows(received.data, fp8.column_major(received.scales))
            index_type = ids.dtype if topk_idx is None else topk_idx.dtype
            recv_ids = None if do_expand else checks.as_type(exchange.local_experts(route, count), index_type)
            recv_weights = None if routing.weights is None else exchange.weights(route, count, do_expand)
            results = as_tokens(received), recv_ids, recv_weights, handle
            return _returned(call, results, async_with_compute_stream, defer_epilogue, handle.topk_idx)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: checks.Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Gives (combined_x, combined_topk_weights, event). The sum is unweighted in both layouts."""
        exchange = self._exchange_for(x)
        with exchange.stream.call((x, topk_weights, bias), previous_event, allocate_on_comm_stream) as call:
            wait_for(previous_event_before_epilogue)
            results = combine(exchange, x, handle, topk_weights, bias, not self.allow_multiple_reduction)
            return _returned(call, results, async_with_compute_stream, defer_epilogue)

    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int, hidden: int, num_max_tokens_per_rank: int, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[int, int]:
        return storage_sizes(num_max_tokens_per_rank, num_entries, hidden * dtype.itemsize)

    def engram_write(self, storage: Tensor, sf: Tensor | None = None) -> None:
        """Copies this rank's [rows, hidden] shard to host memory. FP8 needs the scales of all ranks' rows."""
        exchange = self._exchange_for(storage) if self._only_torch else self._exchange_on(CPU)
        with Checked(exchange):
            rows, hidden = checks.target("storage", storage, (None, None), (), None).shape
            packs = 0 if sf is None else checks.target("sf", sf, (None, None), checks.SCALES, None).shape[1]
        replacement = Storage(exchange, [rows], hidden, storage.dtype, packs, pinned_tables(self))
        replacement.write([storage], None if sf is None else [sf])
        self._storage = replacement

    def engram_fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], Rows]:
        """Starts fetching [tokens, entries] rows. The hook gives ([tokens, entries × hidden], scales or None)."""
        self._check_alive()
        if self._storage is None:
            raise InputError("there is no table yet; call engram_write on every rank first")
        return self._storage.fetch(indices, use_tma_aligned_col_major_sf, layered=False)[0]

    def destroy(self) -> None:
        super().destroy()
        self._storage = None


def _check_replay(
    handle: object, exchange: Exchange[Any], topk_idx: object, experts: object, cap: object, alignment: object
) -> None:
    if not isinstance(Delivery.of(handle, exchange), EPHandle):
        raise InputError("handle comes from a Buffer; pass one that an EPBuffer returned")
    if topk_idx is not None:
        raise InputError("a handle replays its routing; leave out topk_idx")
    for name, given in ("num_experts", experts), ("num_max_tokens_per_rank", cap), ("expert_alignment", alignment):
        if given is not None and given != getattr(handle, name):
            raise InputError(f"{name} is {given}, but the handle's is {getattr(handle, name)}; leave it out")


def _worst_rows(exchange: Exchange[Any], routing: Routing, local_experts: int) -> int:
    rows = tokens = exchange.size * routing.cap
    if tokens and routing.alignment:
        top_k = routing.topk_idx.shape[1]
        # An output that cannot grow must allow for a token that names one expert in every slot.
        pairs = tokens * (top_k if exchange.fixes_shapes and local_experts else min(top_k, local_experts))
        rows = align(pairs + (routing.alignment - 1) * local_experts, routing.alignment)
    return checks.count("the number of rows that num_max_tokens_per_rank allows", rows)


def _returned(call: Call, results: tuple[Any, ...], asynchronous: bool, deferred: bool, kept: object = None) -> Any:
    event = call.end(asynchronous or deferred, (results, kept))
    if not deferred:
        return *results, event
    event.register_hook_after_wait(lambda: results)
    return event
