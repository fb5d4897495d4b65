"""The handle that `EPBuffer.dispatch` returns."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate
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
        super().__init__(exchange, route, rows, routing.alignment is not None)
        self._exchange = exchange
        self.do_expand, self.num_experts, self.topk_idx = self.expanded, routing.experts, routing.topk_idx
        self.num_recv_tokens, self.expert_alignment = num_recv_tokens, expert_alignment
        self.num_max_tokens_per_rank, self.num_sms = num_max_tokens_per_rank, num_sms

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._exchange.device)

    @cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        return [align(count, self.expert_alignment) for count in self.route.expert_counts]

    @property
    def num_expanded_tokens(self) -> int:
        return self.rows if self.do_expand else sum(self.num_recv_tokens_per_expert_list)

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self._tensor(self.route.expert_counts)

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self._tensor(list(accumulate(self.route.tokens_per_source)))

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """The running sum of aligned counts; if expanded, the end of each expert's filled rows."""
        ends = list(accumulate(self.num_recv_tokens_per_expert_list))
        if self.do_expand:
            gaps = (-count % self.expert_alignment for count in self.route.expert_counts)
            ends = [end - gap for end, gap in zip(ends, gaps, strict=True)]
        return self._tensor(ends)

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        """Per received token: source rank × cap + source token, source rank, and each slot's expanded row or -1."""
        tokens, slot_rows = self._exchange.sources(self.route)
        ranks = torch.repeat_interleave(tokens.new_tensor(self.route.tokens_per_source), output_size=len(tokens))
        metadata = tokens.new_full((self.num_recv_tokens, self.route.top_k + 2), -1, dtype=torch.int32)
        metadata[: len(tokens)] = torch.column_stack([ranks * self.num_max_tokens_per_rank + tokens, ranks, slot_rows])
        return metadata
