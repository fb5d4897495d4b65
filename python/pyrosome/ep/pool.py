"""Memory for large outputs. Fresh pages cost more in faults than a dispatch does, so freed ones are kept."""

import math
import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from ..errors import InputError

CPU = torch.device("cpu")
_SMALLEST_BYTES = 128 << 10
_KEPT_BLOCKS = 12
# Low-latency slots may span more than the machine's memory. Python names this flag only from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Pool:
    """Lends blocks as tensors. A block comes back only when the last view of its tensor is gone."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=_KEPT_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, sparse: bool = False) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_BYTES:
            return torch.empty(shape, dtype=dtype, device=CPU)
        block = self._reuse(size) or _map(size, sparse)
        lease = memoryview(block)[:size]
        weakref.finalize(lease, _give_back, weakref.ref(self._free), block).atexit = False
        # Detached, autograd does not take it for a view, which it would forbid to change in place.
        return torch.frombuffer(lease, dtype=dtype).view(shape).detach()

    def release(self) -> None:
        """Frees the kept blocks now, and the lent ones when they come back."""
        self._free = deque(maxlen=_KEPT_BLOCKS)

    def _reuse(self, size: int) -> mmap.mmap | None:
        # The block freed last is the likeliest to be in the cache.
        for block in reversed(self._free.copy()):
            if size <= len(block) <= 2 * size:
                # Another thread may have taken it meanwhile.
                with suppress(ValueError, IndexError):
                    self._free.remove(block)
                    return block
        return None


def _map(size: int, sparse: bool) -> mmap.mmap:
    # The next batch may be a little larger, and untouched pages cost nothing.
    try:
        block = mmap.mmap(-1, size + size // 4, mmap.MAP_PRIVATE | (_NO_RESERVE if sparse else 0))
    except (OSError, OverflowError) as error:
        raise InputError(f"an output of {size} bytes does not fit in memory ({error}); lower the token count") from None
    if not sparse and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(free: "weakref.ref[deque[mmap.mmap]]", block: mmap.mmap) -> None:
    if (blocks := free()) is not None:
        blocks.append(block)
