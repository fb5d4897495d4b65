"""Memory that the other ranks of a host can map: a GPU's own, or the host's, pinned."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

_CLOSE_ON_EXEC = 1
_PORTABLE_AND_MAPPED = 3


class Shared(NamedTuple):
    """Bytes of zeros. `invite` gives a function that can be pickled, and that maps them once in another process."""

    tensor: Tensor
    invite: Callable[[], Callable[[torch.device], Tensor]]


def device_memory(size: int, device: torch.device) -> Shared:
    tensor = torch.zeros(size, dtype=torch.uint8, device=device)
    return Shared(tensor, lambda: partial(_open_on_device, reduce_tensor(tensor)[1]))


def _open_on_device(description: tuple[Any, ...], device: torch.device) -> Tensor:
    arguments = signature(rebuild_cuda_tensor).bind(*description).arguments
    # Opened on the reader's GPU, the memory is mapped for that GPU's kernels.
    tensor: Tensor = rebuild_cuda_tensor(**arguments | {"storage_device": device.index})
    return tensor


def host_memory(size: int, until: ExitStack) -> Shared:
    """It is in no folder, so a death leaves nothing behind. Invitations hold for as long as `until` is open."""
    name = f"pyrosome-{secrets.token_hex(8)}"
    # Conda's builds of Python lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    until.callback(os.close, descriptor)
    os.ftruncate(descriptor, size)
    return Shared(_map(descriptor), lambda: partial(_open_on_host, f"/proc/{os.getpid()}/fd/{descriptor}", name))


def _open_on_host(path: str, name: str, device: torch.device) -> Tensor:
    # In another container, that number is another process's.
    if name not in os.readlink(path):
        raise OSError("the ranks do not see each other's processes")
    with open(path, "r+b") as file:
        return _map(file.fileno())


def _map(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


class _Pinned:
    def __init__(self, tensor: Tensor) -> None:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), len(tensor), _PORTABLE_AND_MAPPED))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(tensor.data_ptr())).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (len(tensor),),
            "typestr": "|u1",
            "data": (tensor.data_ptr(), False),
            "version": 2,
        }


def seen_from(device: torch.device, tensor: Tensor) -> Tensor:
    """The same bytes as a tensor of `device`. Those on the host are pinned, and a GPU reads them over its bus."""
    if tensor.device == device:
        return tensor
    with torch.cuda.device(device):
        return torch.as_tensor(_Pinned(tensor), device=device)
