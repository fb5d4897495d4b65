"""Watches what a stretch of code asks of PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# On a CPU these never reach the dispatcher.
_READERS = {"tolist", "numpy", "__array__", "cpu"}
_DYNAMIC = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty"}
_FREE = {"record_stream", "_unsafe_view"}


@dataclass
class Seen:
    host_reads: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)
    # In bytes.
    allocations: list[int] = field(default_factory=list)
    # Whether an interpreted kernel is running, whose own use of PyTorch does not count.
    paused: bool = False


class _Methods(TorchFunctionMode):
    def __init__(self, seen: Seen) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._seen.paused and getattr(func, "__name__", "") in _READERS:
            self._seen.host_reads.append(func.__name__)
            with _paused(self._seen):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here is compiled, and hiding from the compiler takes seconds to import it."""
        return False


class _Operators(EagerMode):
    def __init__(self, seen: Seen) -> None:
        TorchDispatchMode.__init__(self)
        self._seen = seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, seen, name = func(*args, **kwargs or {}), self._seen, func.overloadpacket.__name__
        if seen.paused or func.namespace in ("c10d", "prim") or func.is_view or name in _FREE:
            return result
        if isinstance(result, torch.Tensor) and not func._schema.is_mutable:
            seen.allocations.append(result.nbytes)
        if name in _ALLOCATORS:
            return result
        seen.launches.append(name)
        if name in ("index", "index_put", "index_put_"):
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif name in ("copy_", "_to_copy"):
            source, non_blocking = args[name == "copy_"], (kwargs or {}).get("non_blocking") or any(args[2:])
            reads = isinstance(source, torch.Tensor) and source.is_cuda != result.is_cuda and not non_blocking
        else:
            reads = not _DYNAMIC.isdisjoint(func.tags)
        if reads:
            seen.host_reads.append(name)
        return result


@contextmanager
def _paused(seen: Seen) -> Iterator[None]:
    seen.paused = True
    try:
        yield
    finally:
        seen.paused = False


@contextmanager
def watching() -> Iterator[Seen]:
    """Collectives count as neither launches nor reads."""
    seen = Seen()
    with ExitStack() as stack:
        if fused := sys.modules.get("pyrosome.ep.gpu.kernels.fused"):
            stack.enter_context(mock.patch.object(fused, "launch", _counted(fused.launch, seen)))
        stack.enter_context(_Methods(seen))
        stack.enter_context(_Operators(seen))
        yield seen


def _counted(launch: Callable[..., None], seen: Seen) -> Callable[..., None]:
    def counted(program: Any, *arguments: object, **sizes: object) -> None:
        seen.launches.append(program.__name__)
        with _paused(seen):
            launch(program, *arguments, **sizes)

    return counted
