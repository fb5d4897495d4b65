"""Latency and bandwidth, counted as DeepEP's tests count them, beside an all-to-all of the same rows."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from ..ep import Buffer, per_token_cast_to_fp8
from ..ep.fp8 import scale_packs
from . import machine
from .dense import Batch, Sizes

_CALLS, _ROUNDS = 10, 5
HEADING = "| Call | Tokens | Latency, µs | GB/s | all_to_all_single, µs |\n|---|---|---|---|---|"


def lines(sizes: Sizes, buffer: Buffer) -> Iterator[str]:
    fp8_bytes, bf16_bytes = sizes.hidden + 4 * scale_packs(sizes.hidden, False), 2 * sizes.hidden

    def line(name: str, call: Callable[[], object], tokens: int, row: int, counted: int, captured: bool) -> str:
        plain = torch.zeros((2, sizes.ranks * tokens, row), dtype=torch.uint8, device=sizes.device)
        ours, theirs = (
            _seconds(each, sizes.device, captured) for each in (call, partial(dist.all_to_all_single, *plain))
        )
        name += ", captured" if captured else ""
        return f"| {name} | {tokens} | {ours * 1e6:.1f} | {counted / ours / 1e9:.2f} | {theirs * 1e6:.1f} |"

    batch = Batch(sizes, 0, [sizes.tokens] * sizes.ranks, holes=False)
    dispatch = partial(buffer.low_latency_dispatch, batch.x, batch.ids, sizes.tokens, sizes.experts)
    recv_x, _, handle, _, _ = dispatch()
    combine = partial(buffer.low_latency_combine, batch.run_slots(recv_x), batch.ids, batch.weights, handle)
    # DeepEP counts a row for each expert chosen, and 16 bytes more in a dispatch.
    choices = batch.ids.numel()
    for captured in (False, True) if machine.has_gpu(sizes.device) else (False,):
        yield line("Low-latency dispatch, FP8", dispatch, sizes.tokens, fp8_bytes, choices * (fp8_bytes + 16), captured)
        yield line("Low-latency combine, BF16", combine, sizes.tokens, bf16_bytes, choices * bf16_bytes, captured)

    batch = Batch(sizes, 0, [sizes.prefill_tokens] * sizes.ranks, holes=False)
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.ids, sizes.experts)
    routing = per_rank, per_host, in_rank, per_expert, batch.ids, batch.weights
    prefill = partial(buffer.dispatch, per_token_cast_to_fp8(batch.x), None, *routing)
    (data, _), _, _, _, delivery, _ = prefill()
    back = partial(buffer.combine, torch.zeros_like(data, dtype=torch.bfloat16), delivery)
    # Here it counts the rows received.
    yield line("High-throughput dispatch, FP8", prefill, sizes.prefill_tokens, fp8_bytes, len(data) * fp8_bytes, False)
    yield line("High-throughput combine, BF16", back, sizes.prefill_tokens, bf16_bytes, len(data) * bf16_bytes, False)


def _seconds(call: Callable[[], object], device: torch.device, captured: bool) -> float:
    """The time of a call among others back to back: the median over the rounds of the slowest rank."""

    def repeat() -> None:
        for _ in range(_CALLS):
            call()

    run = machine.capture(repeat)[0] if captured else repeat
    run()
    rounds = []
    for _ in range(_ROUNDS):
        machine.synchronize(device)
        machine.meet()
        start = time.perf_counter()
        run()
        machine.synchronize(device)
        rounds.append((time.perf_counter() - start) / _CALLS)
    slowest = torch.tensor(rounds, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(statistics.median(slowest.tolist()))
