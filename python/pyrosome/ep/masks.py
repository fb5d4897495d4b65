"""Going on without a rank, and taking it back."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from .. import _native
from ..errors import InputError
from . import checks
from .base import BufferBase
from .pool import CPU


class Masks(BufferBase):
    """With `enable_shrink`, a dead or late rank is masked: its experts drop out, and nothing is renormalised."""

    @property
    def enable_shrink(self) -> bool:
        return self._masking

    @cached_property
    def _invitations(self) -> dict[int, _native.Invitation]:
        return {}

    def _masking_group(self) -> _native.Group:
        if not self._masking:
            raise InputError("this buffer has no masks; create it with enable_shrink=True")
        self._exchange_on(CPU)
        assert self._native is not None
        return self._native.group

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks or unmasks a rank on this rank. One that was lost must rejoin."""
        self._masking_group().set_masked(checks.count("rank_to_mask", rank_to_mask, 0, self.num_ranks - 1), bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills [ranks] with 1 for each masked rank and 0 for the others."""
        masked = [reason is not None for reason in self._masking_group().mask_reasons()]
        checks.target("mask_status", mask_status, (self.num_ranks,), (), None).copy_(torch.tensor(masked, device=CPU))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks the ranks that were masked by hand."""
        self._masking_group().clear_masks()

    def masked_ranks(self) -> dict[int, str]:
        """Each masked rank, with the reason."""
        return {rank: why for rank, why in enumerate(self._masking_group().mask_reasons()) if why is not None}

    def invite(self, rank: int) -> bytes:
        """Gives the secret with which a process can `rejoin` as a lost rank. All surviving ranks call it."""
        rank = checks.count("rank", rank, 0, self.num_ranks - 1)
        self._invitations[rank] = self._masking_group().invite(rank)
        return self._invitations[rank].secret

    def admit(self, rank: int) -> None:
        """Waits for an invited rank and unmasks it. All surviving ranks call it between the same two calls."""
        group = self._masking_group()
        if rank not in self._invitations:
            raise InputError(f"rank {rank} has no invitation; call invite({rank}) on all surviving ranks first")
        group.admit(self._invitations.pop(rank))
        self._hosts = group.hosts()

    def destroy(self) -> None:
        self._invitations.clear()
        super().destroy()
