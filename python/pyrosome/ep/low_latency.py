"""The low-latency half of `Buffer`: fixed slots per expert, a weighted combine and receive hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import InputError
from . import checks, fp8
from .base import SIZE_UNIT
from .delivery import path_of
from .events import EventOverlap
from .exchange import Checked, Exchange, Route, Routing, Scaling, Slots, experts_of
from .hooks import Hook
from .masks import Masks
from .streams import Call

T = TypeVar("T")


class SlotsHandle(tuple[Tensor, Tensor, int, int, int]):
    """(src_info, layout_range, num_max_dispatch_tokens_per_rank, hidden, num_experts)"""

    path: object
    topk_idx: Tensor
    route: Route | None = None

    def shape(self) -> tuple[int, ...]:
        return *self[0].shape, self[3]


class LowLatency(Masks):
    _combine_buffer: Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return SIZE_UNIT

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """The two modes share no memory, so there is nothing to clean."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, SlotsHandle, EventOverlap, Any]:
        """Gives (recv_x, recv_count, handle, event, hook).

        recv_x is [local experts, ranks × cap, hidden], or with FP8 a pair of that and its scales. Only each expert's
        first recv_count rows are valid, and with `return_recv_hook` only after hook().
        """
        exchange = self._exchange_for(x)
        device, totals = exchange.device, cumulative_local_expert_recv_stats
        with exchange.stream.call((x, topk_idx, totals)) as call:
            with Checked(exchange, "low-latency dispatch", num_max_dispatch_tokens_per_rank or None):
                x = checks.matrix("x", x, None, checks.SUMMED if use_fp8 else (), device)
                tokens, hidden = x.shape
                ids = checks.topk_idx(topk_idx, tokens, device)
                cap = checks.count("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank, 1)
                checks.within_cap(tokens, "num_max_dispatch_tokens_per_rank", cap)
                experts = checks.experts(num_experts)
                local = len(experts_of(self.rank_idx, self.num_ranks, experts))
                totals = checks.statistics("cumulative_local_expert_recv_stats", totals, local, device)
                waits = self._wait_statistics("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats, device)
                if use_fp8 and use_ue8m0 and not round_scale:
                    raise InputError("use_ue8m0 stores only a scale's exponent; pass round_scale=True with it")
                scaling = Scaling(bool(round_scale), bool(use_ue8m0)) if use_fp8 else None
                out = _empty_slots(exchange, x, ids, scaling, local, cap, totals)
            receive = exchange.send_to_slots(x, Routing(experts, ids, cap=cap), scaling, out, return_recv_hook)
            handle = SlotsHandle((out.src_info, out.layout_range, cap, hidden, experts))
            handle.path, handle.topk_idx = path_of(exchange), out.topk_idx

            def finish() -> None:
                handle.route = _timed(exchange, receive, waits)

            recv_x = out.data if out.scales is None else (out.data, out.scales.mT)
            return recv_x, out.counts, handle, *_end(exchange, call, finish, async_finish, return_recv_hook)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: SlotsHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Any]:
        """Gives (combined_x, event, hook): each token's rows, weighted and summed. LogFMT is never used."""
        exchange = self._exchange_for(topk_idx)
        device = exchange.device
        sent = self._combine_buffer if zero_copy else x
        cap, dispatched = (handle[2], handle.topk_idx) if isinstance(handle, SlotsHandle) else (None, None)
        with exchange.stream.call((sent, topk_idx, topk_weights, dispatched, out)) as call:
            with Checked(exchange, "low-latency combine", cap):
                route = _checked_handle(handle, exchange).route
                if route is None:
                    raise InputError("the dispatch of this handle has not been received; call its hook first")
                if zero_copy and sent is None:
                    raise InputError(
                        "zero_copy sends the tensor from get_next_low_latency_combine_buffer; fill that first"
                    )
                x = checks.tensor("x", sent, handle.shape(), checks.SUMMED, device)
                ids = checks.tensor("topk_idx", topk_idx, handle.topk_idx.shape, checks.INDEX, device)
                ids = checks.as_type(ids, torch.int64)
                weights = checks.tensor("topk_weights", topk_weights, ids.shape, checks.FLOAT, device)
                waits = self._wait_statistics("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats, device)
                shape = (route.sent_tokens, x.shape[2])
                if out is None:
                    out = target = exchange.empty(shape, x.dtype)
                else:
                    target = checks.target("out", out, shape, (x.dtype,), device)
                packed = target if target.is_contiguous() else exchange.empty(shape, x.dtype)
            receive = exchange.send_from_slots(x, route, ids, handle.topk_idx, weights, packed, return_recv_hook)

            def finish() -> None:
                _timed(exchange, receive, waits)
                if packed is not target:
                    target.copy_(packed)

            return out, *_end(exchange, call, finish, async_finish, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: SlotsHandle) -> Tensor:
        """The BF16 tensor that the next combine with `zero_copy` sends. Any other x is sent just as directly."""
        exchange = self._exchange_for(None)
        shape, kept = _checked_handle(handle, exchange).shape(), self._combine_buffer
        if kept is None or kept.shape != shape or kept.device != exchange.device:
            kept = self._combine_buffer = exchange.empty(shape, torch.bfloat16, sparse=True)
        return kept

    def _wait_statistics(self, name: str, value: object, device: torch.device) -> Tensor | None:
        return None if value is None else checks.target(name, value, (self.num_ranks,), (torch.int64,), device)

    def destroy(self) -> None:
        self._combine_buffer = None
        super().destroy()


def _empty_slots(
    exchange: Exchange[Any],
    x: Tensor,
    ids: Tensor,
    scaling: Scaling | None,
    experts: int,
    cap: int,
    totals: Tensor | None,
) -> Slots:
    slots, hidden, scales = cap * exchange.size, x.shape[1], None
    checks.count("local experts × ranks × num_max_dispatch_tokens_per_rank", experts * slots)
    if scaling is not None:
        packs, dtype = fp8.scale_packs(hidden, scaling.use_ue8m0), torch.int32 if scaling.use_ue8m0 else torch.float32
        scales = exchange.empty((experts, packs, slots), dtype, sparse=True)
    return Slots(
        exchange.empty((experts, slots, hidden), x.dtype if scaling is None else torch.float8_e4m3fn, sparse=True),
        scales,
        exchange.empty((experts,), torch.int32),
        exchange.empty((experts, slots), torch.int32),
        exchange.empty((experts, exchange.size), torch.int64),
        exchange.empty(ids.shape, torch.int64),
        totals,
    )


def _checked_handle(handle: object, exchange: Exchange[Any]) -> SlotsHandle:
    if not isinstance(handle, SlotsHandle) or handle.path != path_of(exchange):
        raise InputError("handle must be the very tuple that low_latency_dispatch returned on this device")
    return handle


def _timed(exchange: Exchange[Any], receive: Callable[[], T], waits: Tensor | None) -> T:
    if waits is None or (before := exchange.waited_nanoseconds()) is None:
        return receive()
    result = receive()
    waits += waits.new_tensor(exchange.waited_nanoseconds()) - waits.new_tensor(before)
    return result


def _end(
    exchange: Exchange[Any], call: Call, finish: Callable[[], None], asynchronous: bool, deferred: bool
) -> tuple[EventOverlap, Hook[None] | None]:
    if not deferred:
        finish()
        return call.end(asynchronous), None

    def hook() -> None:
        with exchange.stream.call():
            finish()

    # The caller's stream waits until the inputs are free, but for no other rank.
    return call.end(False), Hook(hook)
