"""Tensors on any device, in PyTorch operations and the group's own all-to-all. They never leave their device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from . import fp8
from .all_to_all import AllToAll, check_range
from .collective_tables import CollectiveTables
from .exchange import Checked, Counts, Exchange, Routing, Rows, Slots, align, as_bits, experts_of


@dataclass
class CollectiveRoute:
    # Counts dispatches, so that ranks notice when their handles come from different ones.
    serial: int
    # [sent tokens, top_k] ranks, with the group's size for none; and the tokens sent, rank by rank.
    owners: Tensor
    outgoing: Tensor
    tokens_per_target: list[int]
    tokens_per_source: list[int]
    # One row per received token.
    source_tokens: Tensor
    local_experts: Tensor
    weights: Tensor
    expert_counts: list[int]
    rows: int
    # The output row of each slot, or -1. None where each token has one row.
    slot_rows: Tensor | None = None

    @property
    def top_k(self) -> int:
        return self.owners.shape[1]

    @property
    def sent_tokens(self) -> int:
        return self.owners.shape[0]

    @property
    def received_tokens(self) -> int:
        return self.source_tokens.shape[0]

    def source_ranks(self) -> Tensor:
        counts = self.source_tokens.new_tensor(self.tokens_per_source)
        return torch.repeat_interleave(counts, output_size=self.received_tokens)

    def filled(self) -> tuple[Tensor, Tensor, Tensor]:
        """The token, slot and output row of each slot that has a local expert."""
        assert self.slot_rows is not None
        tokens, slots = (self.slot_rows >= 0).nonzero(as_tuple=True)
        return tokens, slots, self.slot_rows[tokens, slots]


class CollectiveExchange(Exchange[CollectiveRoute]):
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._wire = AllToAll(group, device)
        self.device, self.rank, self.size = device, self._wire.rank, self._wire.size
        self._dispatches = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, sparse: bool = False) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def count(self, topk_idx: Tensor, experts: int, hosts: list[int]) -> Counts:
        in_rank = self._in_rank(self._owners(topk_idx, experts)).contiguous()
        per_host = None
        if any(hosts):
            hits = in_rank.new_zeros((len(in_rank), max(hosts) + 1), dtype=torch.int32)
            per_host = hits.index_add_(1, topk_idx.new_tensor(hosts), in_rank.int()).count_nonzero(0).int()
        return in_rank.sum(0, dtype=torch.int32), per_host, _histogram(topk_idx, experts).int(), in_rank

    def _owners(self, topk_idx: Tensor, experts: int) -> Tensor:
        check_range(topk_idx, experts, "expert")
        ends = topk_idx.new_tensor([experts_of(rank, self.size, experts).stop for rank in range(self.size)])
        return torch.bucketize(topk_idx, ends, right=True).masked_fill_(topk_idx < 0, self.size)

    def _in_rank(self, owners: Tensor) -> Tensor:
        wanted = owners.new_zeros((len(owners), self.size + 1), dtype=torch.bool)
        return wanted.scatter_(1, owners, True)[:, : self.size]

    def _route(self, rows: Rows, routing: Routing, layout: str) -> CollectiveRoute:
        """Exchanges counts, then each sent token's index, experts and weights."""
        experts, ids, weights, _ = routing
        top_k = ids.shape[1]
        with Checked(self):
            owners = self._owners(ids, experts)
        wanted = self._in_rank(owners).t()
        outgoing, sent = wanted.nonzero()[:, 1], wanted.sum(1).tolist()
        weighted = "with" if weights is not None else "without"
        call = f"a dispatch of {_describe(rows)} to {top_k} of {experts} experts, {weighted} weights, {layout}"
        received = self._wire.agree(call, sent)
        weight_bits = torch.zeros_like(ids, dtype=torch.int32) if weights is None else weights.view(torch.int32)
        labels = torch.cat([outgoing[:, None].int(), ids[outgoing].int(), weight_bits[outgoing]], 1)
        tokens, ids, weight_bits = self._wire.start(labels, sent, received)().split([1, top_k, top_k], 1)

        own = experts_of(self.rank, self.size, experts)
        elsewhere = (ids < own.start) | (ids >= own.stop)
        local_experts = (ids.long() - own.start).masked_fill_(elsewhere, -1)
        self._dispatches += 1
        return CollectiveRoute(
            serial=self._dispatches,
            owners=owners,
            outgoing=outgoing,
            tokens_per_target=sent,
            tokens_per_source=received,
            source_tokens=tokens[:, 0].long(),
            local_experts=local_experts,
            weights=weight_bits.masked_fill(elsewhere, 0).view(torch.float32),
            expert_counts=_histogram(local_experts, len(own)).tolist(),
            rows=sum(received),
        )

    def dispatch(
        self, rows: Rows, routing: Routing, min_rows: int = 0, zero_padding: bool = False
    ) -> tuple[Rows, CollectiveRoute]:
        alignment = routing.alignment
        route = self._route(rows, routing, f"expanded with alignment {alignment}" if alignment else "not expanded")
        if alignment:
            *starts, route.rows = accumulate((align(count, alignment) for count in route.expert_counts), initial=0)
            route.slot_rows = _group_by_expert(route.local_experts, route.expert_counts, starts)
        return self._deliver(rows, route, min_rows, zero_padding), route

    def replay(self, rows: Rows, route: CollectiveRoute, min_rows: int, zero_padding: bool = False) -> Rows:
        self._wire.agree(f"a replay of dispatch {route.serial} with {_describe(rows)}")
        return self._deliver(rows, route, min_rows, zero_padding)

    def _forward(self, part: Tensor, route: CollectiveRoute) -> Callable[[], Tensor]:
        return self._wire.start(as_bits(part)[route.outgoing], route.tokens_per_target, route.tokens_per_source)

    def _deliver(self, rows: Rows, route: CollectiveRoute, min_rows: int, zero_padding: bool) -> Rows:
        def deliver(part: Tensor) -> Tensor:
            received = self._forward(part, route)()
            if route.slot_rows is None:
                return _with_rows(received, min_rows, 0).view(part.dtype)
            out = received.new_empty((max(route.rows, min_rows), part.shape[1]))
            if zero_padding:
                out[: route.rows] = 0
            tokens, _, targets = route.filled()
            out[targets] = received[tokens]
            return out.view(part.dtype)

        return Rows(deliver(rows.data), None if rows.scales is None else deliver(rows.scales))

    def local_experts(self, route: CollectiveRoute, rows: int) -> Tensor:
        return _with_rows(route.local_experts, rows, -1).clone()

    def weights(self, route: CollectiveRoute, rows: int, expanded: bool) -> Tensor:
        if not expanded:
            return _with_rows(route.weights, rows, 0).clone()
        tokens, slots, targets = route.filled()
        return route.weights.new_zeros(rows).index_copy_(0, targets, route.weights[tokens, slots])

    def sources(self, route: CollectiveRoute) -> tuple[Tensor, Tensor]:
        slot_rows = torch.full_like(route.local_experts, -1) if route.slot_rows is None else route.slot_rows
        return route.source_tokens, slot_rows

    def combine(
        self, x: Tensor, route: CollectiveRoute, biases: Sequence[Tensor] = (), single_reduction: bool = False
    ) -> Tensor:
        if route.slot_rows is None:
            partial = x[: route.rows]
        else:
            partial = _sum_slots(x, route.slot_rows, None).to(torch.float32 if single_reduction else x.dtype)
        total = self._sum_at_source(partial, route, "a combine")
        for bias in biases:
            total += bias
        return total.to(x.dtype)

    def return_weights(self, weights: Tensor, route: CollectiveRoute) -> Tensor:
        if route.slot_rows is None:
            return self._sum_at_source(weights[: route.rows], route, "a return of weights")
        # Index -1 reads the added zero.
        return self._sum_at_source(pad(weights, (0, 1))[route.slot_rows], route, "a return of weights")

    def _sum_at_source(self, rows: Tensor, route: CollectiveRoute, call: str) -> Tensor:
        self._wire.agree(f"{call} of {_describe(Rows(rows))} for dispatch {route.serial}")
        sent = route.tokens_per_target
        returned = self._wire.start(rows, route.tokens_per_source, sent)()
        total = rows.new_zeros((route.sent_tokens, rows.shape[1]), dtype=torch.float32)
        # Rank by rank no index repeats, so the order of the sum is fixed even on a GPU.
        for tokens, part in zip(route.outgoing.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, tokens, part.float())
        return total

    def quantize(self, x: Tensor, round_scale: bool, use_ue8m0: bool) -> Rows:
        return Rows(*fp8.per_token_cast_to_fp8(x, round_scale, use_ue8m0))

    def send_to_slots(self, rows: Rows, routing: Routing, out: Slots, deferred: bool) -> Callable[[], CollectiveRoute]:
        experts, slots, _ = out.data.shape
        route = self._route(rows, routing, f"with at most {slots // self.size} tokens a rank")
        data = self._forward(rows.data, route)
        scales = None if rows.scales is None else self._forward(rows.scales, route)

        def receive() -> CollectiveRoute:
            # An expert that a token names twice gets one row, so that its slots cannot overflow.
            ids = route.local_experts
            first = (ids[:, :, None] == ids[:, None, :]).byte().argmax(2)
            distinct = ids.masked_fill(first != torch.arange(route.top_k, device=self.device), -1)
            owned = (distinct * self.size + route.source_ranks()[:, None]).masked_fill_(distinct < 0, -1)
            per_source = _histogram(owned, experts * self.size).view(experts, self.size)
            out.layout_range.copy_((per_source.cumsum(1) - per_source) << 32 | per_source)
            route.expert_counts = out.counts.copy_(per_source.sum(1)).tolist()
            route.rows = experts * slots
            starts = range(0, route.rows, slots)
            route.slot_rows = _group_by_expert(distinct, route.expert_counts, starts).gather(1, first)

            tokens, _, targets = route.filled()
            out.src_info.view(-1)[targets] = route.source_tokens[tokens].int()
            as_bits(out.data).flatten(0, 1)[targets] = data()[tokens]
            if scales is not None and out.scales is not None:
                out.scales.mT[targets // slots, targets % slots] = scales()[tokens]
            return route

        return receive

    def send_from_slots(
        self, x: Tensor, route: CollectiveRoute, weights: Tensor, out: Tensor, deferred: bool
    ) -> Callable[[], None]:
        x, weights = x.flatten(0, 1), weights.clone()
        tokens, _, filled = route.filled()
        sent = _histogram(route.source_ranks()[tokens], self.size).tolist()
        received = self._wire.agree(f"a weighted combine of {_describe(Rows(x))} for dispatch {route.serial}", sent)
        returned = self._wire.start(x[filled], sent, received)

        def receive() -> None:
            # Rows come back by rank, then token, then slot.
            arrival = route.owners.flatten().argsort(stable=True).argsort().view_as(route.owners)
            arrival.masked_fill_((route.owners == self.size) | (weights == 0), -1)
            out.copy_(_sum_slots(returned(), arrival, weights))

        return receive

    def tables(self, rows: Sequence[int], row_bytes: int) -> CollectiveTables:
        return CollectiveTables(self._wire, rows, row_bytes)

    def barrier(self) -> None:
        self._wire.agree("a barrier")

    def refuse(self, reason: str) -> None:
        self._wire.refuse(reason)

    def waited_nanoseconds(self) -> list[int]:
        """A collective does not tell whom it waited for."""
        return [0] * self.size


def _describe(rows: Rows) -> str:
    scales = "" if rows.scales is None else f" and {rows.scales.shape[1]} scales"
    return f"rows of {rows.data.shape[1]} {rows.data.dtype}{scales}"


def _histogram(ids: Tensor, bins: int) -> Tensor:
    """How often each id occurs, -1 aside."""
    return torch.bincount(ids.flatten() + 1, minlength=bins + 1)[1:]


def _with_rows(matrix: Tensor, min_rows: int, filler: int) -> Tensor:
    return pad(matrix, (0, 0, 0, min_rows - len(matrix)), value=filler) if min_rows > len(matrix) else matrix


def _group_by_expert(ids: Tensor, counts: list[int], starts: Sequence[int]) -> Tensor:
    """The row of each slot when each expert's slots follow one another from its start, in their present order."""
    unused = ids.numel() - sum(counts)
    firsts = accumulate(counts, initial=unused)
    shifts = ids.new_tensor([start - first for start, first in zip(starts, firsts, strict=False)] + [0])
    places = ids.flatten().argsort(stable=True).argsort().view_as(ids)
    return (places + shifts[ids]).masked_fill_(ids < 0, -1)


def _sum_slots(x: Tensor, slot_rows: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the float32 sum of the rows of x that its slots name."""
    total = x.new_zeros((len(slot_rows), x.shape[1]), dtype=torch.float32)
    if len(x):
        for slot, rows in enumerate(slot_rows.unbind(1)):
            terms = x[rows] if weights is None else x[rows] * weights[:, slot, None]
            total += terms.masked_fill_(rows[:, None] < 0, 0)
    return total
