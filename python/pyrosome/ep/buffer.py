"""DeepEP's first interface, `Buffer`. Its low-latency half is in `low_latency`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from ..errors import InputError
from . import checks
from .base import SIZE_UNIT, BufferBase, Communicator
from .delivery import Delivery, as_tokens, cap_of, combine
from .events import Event, EventOverlap, finished
from .exchange import Checked, Exchange, Routing, align
from .low_latency import LowLatency

_TIMEOUT_SECONDS = 600


@dataclass
class Config:
    """Tunes DeepEP's kernels. Pyrosome chooses its own chunk sizes, and ignores it."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return SIZE_UNIT

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class Buffer(LowLatency):
    """High-throughput and low-latency dispatch and combine, in any order. Every rank makes each call."""

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Communicator | None = None,
        *,
        use_fabric: bool = False,
        timeout_secs: float = _TIMEOUT_SECONDS,
    ) -> None:
        ranks = comm if group is None else group
        if ranks is None:
            raise InputError("a buffer needs a group, such as dist.group.WORLD, or an MPI communicator as comm")
        super().__init__(ranks, timeout_secs, explicitly_destroy, bool(enable_shrink))
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode

    @classmethod
    def rejoin(cls, invitation: bytes) -> Buffer:
        """Takes a lost rank's place, while the others call `admit`. Needs no process group."""
        if not isinstance(invitation, bytes):
            raise InputError(f"invitation must be the bytes that invite returned, not {type(invitation).__name__}")
        buffer = cls.__new__(cls)
        BufferBase.__init__(buffer, _native.Group.rejoin(invitation), _TIMEOUT_SECONDS, False, masking=True)
        buffer.num_nvl_bytes, buffer.num_rdma_bytes, buffer.low_latency_mode = 0, 0, True
        return buffer

    @property
    def rank(self) -> int:
        return self.rank_idx

    @property
    def group_size(self) -> int:
        return self.num_ranks

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return finished(True)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Gives tokens per rank, per host (None on one host) and per expert, and is_token_in_rank. Local."""
        exchange = self._exchange_for(topk_idx)
        with exchange.stream.call(topk_idx, previous_event, allocate_on_comm_stream) as call:
            ids = checks.topk_idx(topk_idx, None, exchange.device)
            counts = exchange.count(ids, checks.experts(num_experts), self._hosts)
            return *counts, call.end(async_finish, counts)

    def dispatch(
        self,
        x: checks.Tokens,
        handle: Delivery | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        num_max_tokens_per_rank: int = 0,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Gives (recv_x, recv_topk_idx, recv_topk_weights, num_recv_tokens_per_expert_list, handle, event).

        Rows come by source rank, then source token. With `handle`, the four in the middle are None.
        With `num_worst_tokens`, a GPU sends each rank room for that many tokens, or for `num_max_tokens_per_rank`.
        """
        exchange = self._exchange_for(x)
        inputs = x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        with exchange.stream.call(inputs, previous_event, allocate_on_comm_stream) as call:
            if handle is not None:
                recv_x = _replay(exchange, x, handle, topk_idx, topk_weights)
                return recv_x, None, None, None, None, call.end(async_finish, recv_x)

            with Checked(exchange, "dispatch", num_worst_tokens and (num_max_tokens_per_rank or num_worst_tokens)):
                rows = checks.rows(x, None, exchange.device)
                tokens = rows.data.shape[0]
                alignment = checks.count("expert_alignment", expert_alignment, 1)
                worst = checks.count("num_worst_tokens", num_worst_tokens)
                cap = worst and _cap(exchange, tokens, worst, num_max_tokens_per_rank)
                per_expert = checks.tensor("num_tokens_per_expert", num_tokens_per_expert, (None,), checks.INDEX, None)
                experts = checks.experts(per_expert.shape[0])
                if topk_idx is not None:
                    ids = checks.topk_idx(topk_idx, tokens, exchange.device)
                    routing = Routing(experts, ids, checks.topk_weights(topk_weights, ids), None, cap)
                elif topk_weights is None:
                    routing = Routing(
                        exchange.size, _ranks(exchange, is_token_in_rank, tokens), None, None, cap, per_expert
                    )
                else:
                    raise InputError("topk_weights needs topk_idx; pass both or neither")
            received, route = exchange.dispatch(rows, routing, worst)
            count = received.data.shape[0]
            recv_ids = recv_weights = None
            if topk_idx is None:
                counts = exchange.claimed_counts(route, per_expert)
            else:
                counts = route.expert_counts
                recv_ids = checks.as_type(exchange.local_experts(route, count), topk_idx.dtype)
            if topk_weights is not None:
                recv_weights = exchange.weights(route, count, False)
            if worst:
                if count > worst:
                    raise InputError(f"{count} tokens arrived, but num_worst_tokens is {worst}; raise it")
                counts = []
            if alignment > 1:
                counts = [align(arrived, alignment) for arrived in counts]
            outputs = as_tokens(received), recv_ids, recv_weights
            return *outputs, counts, Delivery(exchange, route, count, cap), call.end(async_finish, outputs)

    def combine(
        self,
        x: Tensor,
        handle: Delivery,
        topk_weights: Tensor | None = None,
        bias: checks.Bias = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows at its source, unweighted. Weights are themselves summed back."""
        exchange = self._exchange_for(x)
        with exchange.stream.call((x, topk_weights, bias), previous_event, allocate_on_comm_stream) as call:
            outputs = combine(exchange, x, handle, topk_weights, bias)
            return *outputs, call.end(async_finish, outputs)


def _replay(
    exchange: Exchange[Any], x: object, handle: object, topk_idx: object, topk_weights: object
) -> checks.Tokens:
    with Checked(exchange, "replay", cap_of(handle)):
        if topk_idx is not None or topk_weights is not None:
            raise InputError("a handle replays its routing; leave out topk_idx and topk_weights")
        delivery = Delivery.of(handle, exchange)
        rows = checks.rows(x, delivery.route.sent_tokens, exchange.device)
    return as_tokens(exchange.replay(rows, delivery.route, delivery.rows))


def _cap(exchange: Exchange[Any], tokens: int, worst: int, given: object) -> int:
    """The most tokens that a rank may send. Unless told, we must allow for all of the worst case coming from one."""
    cap = checks.count("num_max_tokens_per_rank", given)
    if cap:
        checks.within_cap(tokens, "num_max_tokens_per_rank", cap)
    elif exchange.fixes_shapes and tokens > worst:
        raise InputError(f"{tokens} tokens may all go to one rank, but num_worst_tokens is {worst}; raise it")
    return cap or worst


def _ranks(exchange: Exchange[Any], is_token_in_rank: object, tokens: int) -> Tensor:
    """Without topk_idx, each rank stands in as one expert."""
    size = exchange.size
    in_rank = checks.tensor("is_token_in_rank", is_token_in_rank, (tokens, size), (torch.bool,), exchange.device)
    return torch.where(in_rank, torch.arange(size, device=exchange.device), -1)
