"""What all buffers share: meeting the other ranks, choosing an exchange for each tensor, and leaving."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from ..errors import Error, InputError, SetupError, UnsupportedError
from .exchange import Exchange, Link
from .gpu.exchange import GpuExchange
from .native import NativeExchange
from .pool import CPU

# DeepEP's unit of buffer sizes. Pyrosome reserves nothing in advance, so one unit is its hint for any shape.
SIZE_UNIT = 2 << 20
_LONGEST_TIMEOUT_SECONDS = 10**7

T = TypeVar("T")


class Communicator(Protocol):
    """The part of an mpi4py communicator that is used."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def allgather(self, part: Any) -> list[Any]: ...


class BufferBase:
    """`group` only introduces the ranks to each other, unless tensors are on a GPU."""

    def __init__(
        self,
        group: dist.ProcessGroup | Communicator | _native.Group,
        timeout_secs: float,
        explicitly_destroy: bool,
        masking: bool = False,
    ) -> None:
        self.group: Any = group
        self.explicitly_destroy = explicitly_destroy
        self._masking = masking
        self._native: NativeExchange | None = None
        self._exchanges: dict[torch.device, Exchange[Any]] = {}
        self._destroyed = self._only_torch = False
        self._last_device = CPU
        if isinstance(group, _native.Group):
            self.group, self.rank_idx, self.num_ranks = None, group.rank, group.size
            self._adopt(group)
        else:
            self._meet(timeout_secs)

    def _meet(self, timeout_secs: float) -> None:
        if isinstance(self.group, dist.ProcessGroup):
            self.rank_idx, self.num_ranks = self.group.rank(), self.group.size()
            for_gpus_only = "gloo" not in dist.get_backend_config(self.group)
        elif hasattr(self.group, "allgather") and hasattr(self.group, "Get_rank"):
            self.rank_idx, self.num_ranks, for_gpus_only = self.group.Get_rank(), self.group.Get_size(), False
        else:
            raise InputError(
                f"group must be a process group that this rank is in, such as dist.group.WORLD, not {self.group!r}"
            )

        self._only_torch = os.environ.get("PYROSOME_TRANSPORT", "").strip().lower() == "torch"
        timeout = os.environ.get("PYROSOME_TIMEOUT", "").strip() or timeout_secs
        hosts, only_torch, timeouts = zip(
            *self._all_gather((socket.gethostname(), self._only_torch, timeout)), strict=True
        )
        # Every rank judges every rank's settings, so that none is left waiting.
        self._timeout = [_duration(rank, seconds) for rank, seconds in enumerate(timeouts)][self.rank_idx]
        if len(set(only_torch)) > 1:
            rank = only_torch.index(not self._only_torch)
            raise SetupError(f"only one of this rank and rank {rank} has PYROSOME_TRANSPORT=torch; set it on all", rank)
        self._hosts = [list(dict.fromkeys(hosts)).index(host) for host in hosts]
        if for_gpus_only and torch.cuda.is_available():
            self._last_device = current_gpu()
        elif self._only_torch or self.num_ranks <= _native.MAX_RANKS:
            self._exchange_on(CPU)

    def _all_gather(self, part: T) -> list[T]:
        if not isinstance(self.group, dist.ProcessGroup):
            return list(self.group.allgather(part))
        parts = [part] * self.num_ranks
        dist.all_gather_object(parts, part, self.group)
        return parts

    def _adopt(self, group: _native.Group) -> None:
        self._native = self._exchanges[CPU] = NativeExchange(group)
        self._hosts = group.hosts()

    def _exchange_for(self, x: object) -> Exchange[Any]:
        """The exchange for the device of `x`; if that is no tensor, the one that will carry the refusal."""
        if isinstance(x, (tuple, list)) and x:
            x = x[0]
        device = x.device if isinstance(x, Tensor) else self._last_device
        exchange = self._exchanges.get(device) or self._exchange_on(device)
        self._last_device = device
        return exchange

    def _exchange_on(self, device: torch.device) -> Exchange[Any]:
        self._check_alive()
        if device in self._exchanges:
            return self._exchanges[device]
        if device == CPU and not self._only_torch:
            self._adopt(
                _native.Group.connect(self.rank_idx, self.num_ranks, self._timeout, self._masking, self._all_gather)
            )
        elif self._masking:
            raise UnsupportedError(
                "masking (enable_shrink) is not supported over the group's own all-to-all, which GPU tensors take; "
                "use CPU tensors, or a buffer without it"
            )
        elif isinstance(self.group, dist.ProcessGroup):
            self._exchanges[device] = GpuExchange(self.group, device, self._hosts, self._timeout)
        else:
            raise UnsupportedError(f"the all-to-all for tensors on {device} needs a torch.distributed group; pass one")
        return self._exchanges[device]

    def _check_alive(self) -> None:
        if self._destroyed:
            raise Error("this buffer has been destroyed; create a new one")

    def destroy(self) -> None:
        """Frees the links and kept memory. Ranks may call it in any order, and more than once."""
        self._destroyed = True
        if self._native:
            self._native.close()
        self._native, self._exchanges = None, {}

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Returns once every rank that is not masked has called it."""
        self._exchange_for(None).barrier()

    def links(self) -> Sequence[Link]:
        """The transport to each other rank: "shm", "rdma", "tcp", or "torch" if there is only the all-to-all."""
        self._check_alive()
        if self._native:
            return [Link(*link) for link in self._native.group.links()]
        return [Link(peer, "torch", None) for peer in range(self.num_ranks) if peer != self.rank_idx]

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of hosts, and of ranks on this one."""
        return max(self._hosts) + 1, self._hosts.count(self._hosts[self.rank_idx])

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Handles count by source rank, as DeepEP's do where all ranks form one scale-up domain."""
        return 1, self.num_ranks

    def get_comm_stream(self) -> Any:
        """The CUDA stream on which calls run: on the last call's GPU, or else on the current one if it is in use."""
        device = self._last_device
        if device == CPU and torch.cuda.is_initialized() and isinstance(self.group, dist.ProcessGroup):
            device = device if self._masking else current_gpu()
        return self._exchange_on(device).stream.underlying()


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _duration(rank: int, seconds: Any) -> timedelta:
    try:
        if float(seconds) > 0:
            return timedelta(seconds=min(float(seconds), _LONGEST_TIMEOUT_SECONDS))
    except (TypeError, ValueError):
        pass
    raise SetupError(
        f"the timeout of rank {rank} is {seconds!r}; give a positive number of seconds, here and in PYROSOME_TIMEOUT",
        rank,
    )
