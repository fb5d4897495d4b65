"""The all-to-all that carries rows from device to device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import UnsupportedError
from ..streams import Stream
from .control import Control

# The NCCL communicators of gloo groups, or None where one could not be made. They live as long as their groups, since
# each costs GPU memory and graphs may still use it.
_communicators: WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Any]] = WeakKeyDictionary()


class Wire:
    def __init__(self, control: Control, stream: Stream) -> None:
        self._control, self._stream = control, stream
        self._through_host = False

    def start(
        self, out: Tensor, rows: Tensor, received: Sequence[int] = (), sent: Sequence[int] = ()
    ) -> Callable[[], object]:
        """Sends each rank its run of rows, or an equal share. The hook makes the current stream wait for them."""
        backend = self._backend
        if self._through_host and self._stream.is_capturing():
            raise UnsupportedError("CUDA graph capture needs NCCL, which these ranks could not set up; see the warning")
        wait: Callable[[], object] = backend.alltoall_base(out, rows, list(received), list(sent)).wait
        return wait

    @cached_property
    def _backend(self) -> Any:
        group, device = self._control.group, self._stream.device
        if device.type != "cuda" or "cuda:gloo" not in dist.get_backend_config(group):
            return group
        known = _communicators.setdefault(group, {})
        if device not in known:
            known[device] = self._connect_nccl(f"nccl/{len(known)}")
        self._through_host = known[device] is None
        return group if self._through_host else known[device]

    def _connect_nccl(self, name: str) -> Any:
        control, cause = self._control, "PyTorch was built without it"
        communicator: Any = None
        failed = self._ranks_where(not dist.is_nccl_available())
        if not failed:
            try:
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                options._timeout = control.timeout
                communicator = dist.ProcessGroupNCCL(control.store(name), control.rank, control.size, options)
                probe = torch.zeros(control.size, dtype=torch.uint8, device=self._stream.device)
                communicator.alltoall_base(torch.empty_like(probe), probe, [], []).wait()
                self._stream.synchronize()
                cause = "see its warning"
            except RuntimeError as error:
                communicator, cause = None, str(error)
            failed = self._ranks_where(communicator is None)
        if failed:
            warnings.warn(
                f"NCCL does not work on rank {failed[0]} ({cause}), so rows travel through the host by gloo, "
                "which is slow and cannot be captured",
                RuntimeWarning,
                stacklevel=2,
            )
        return None if failed else communicator

    def _ranks_where(self, condition: bool) -> list[int]:
        answers = self._control.agree("setting up NCCL", [[condition]] * self._control.size)
        return [rank for rank, (answer,) in enumerate(answers) if answer]
