"""What the checks and the timings both ask of the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def has_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def synchronize(device: torch.device) -> None:
    if has_gpu(device):
        torch.cuda.synchronize()


def meet() -> None:
    """A barrier of the hosts alone."""
    dist.all_reduce(torch.zeros(1))


def capture(call: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """A function that replays the call, and the outputs that it writes."""
    call()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog asks about events from its own thread.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = call()
    return graph.replay, outputs
