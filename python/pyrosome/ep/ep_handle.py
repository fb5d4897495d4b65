"""The handle that `EPBuffer.dispatch` returns."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .delivery import Delivery
from .exchange import Exchange, Route, Routing, align


class EPHandle(Delivery):
    """What a dispatch delivered, under DeepEP's names. Its tensors are made when first read."""

    def __init__(
        self,
        exchange: Exchange[Any],
        route: Route,
        routing: Routing,
        rows: int,
        num_recv_tokens: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
    ) -> None:
        super().__init__(exchange, route, rows, routing.cap, routing.alignment is not None)
        self._exchange = exchange
        self.do_expand, self.num_experts, self.topk_idx = self.expanded, routing.experts, routing.topk_idx
        self.num_recv_tokens, self.expert_alignment = num_recv_tokens, expert_alignment
        self.num_max_tokens_per_rank, self.num_sms = num_max_tokens_per_rank, num_sms

    def _after_dispatch(self, make: Callable[[], Tensor]) -> Tensor:
        with self._exchange.stream.call() as call:
            tensor = make()
            call.end(False, tensor)
            return tensor

    @cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        """After a dispatch on a GPU with do_cpu_sync=False, reading this waits for the device."""
        counts = self.route.expert_counts
        if counts is None:
            counts = self.num_unaligned_recv_tokens_per_expert.tolist()
        return [align(count, self.expert_alignment) for count in counts]

    @property
    def num_expanded_tokens(self) -> int:
        return self.rows if self.do_expand else sum(self.num_recv_tokens_per_expert_list)

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self._after_dispatch(lambda: self._exchange.expert_counts(self.route))

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self._after_dispatch(lambda: self._exchange.source_counts(self.route)).cumsum(0, dtype=torch.int32)

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """The running sum of aligned counts; if expanded, the end of each expert's filled rows."""
        counts = self.num_unaligned_recv_tokens_per_expert
        gaps = -counts % self.expert_alignment
        ends = (counts + gaps).cumsum(0, dtype=torch.int32)
        return ends - gaps if self.do_expand else ends

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        """Per received token: source rank × cap + source token, source rank, and each slot's expanded row or -1."""
        tokens, cap = self.num_recv_tokens, self.num_max_tokens_per_rank
        return self._after_dispatch(lambda: self._exchange.metadata(self.route, tokens, cap))
