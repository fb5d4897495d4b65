"""Times a dispatch and combine on two ranks, beside gloo's all-to-all and memcpy. Exits 1 if a target is missed."""

import argparse
import ctypes
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from pyrosome.ep import Buffer

RANKS, HIDDEN, EXPERTS, TOPK = 2, 7168, 256, 8
TARGETS = {"shm": 5, "tcp": 2}
TOKENS = [1, 128, 4096]
ROUND_SECONDS = 0.25


def through_gloo(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, kept: Tensor | None = None) -> Tensor:
    """The same work: a token goes to a rank once, with its routing. `kept` is memory to reuse for the rows."""
    wanted = torch.zeros(RANKS, len(x), dtype=torch.bool).scatter_(0, topk_idx.t() // (EXPERTS // RANKS), True)
    tokens = wanted.nonzero()[:, 1]
    counts = wanted.sum(1)
    their_counts = torch.empty_like(counts)
    dist.all_to_all_single(their_counts, counts)
    sent, received = counts.tolist(), their_counts.tolist()
    rows, recv_x, combined = (
        x.new_empty(count, HIDDEN) if kept is None else kept[index, :count]
        for index, count in enumerate([sum(sent), sum(received), len(x)])
    )

    # Overlapping this with the rows makes gloo slower at 1 token, and gains nothing at 128.
    routing = torch.cat([topk_idx.float(), topk_weights], 1).index_select(0, tokens)
    dist.all_to_all_single(routing.new_empty(sum(received), 2 * TOPK), routing, received, sent)
    dist.all_to_all_single(recv_x, torch.index_select(x, 0, tokens, out=rows), received, sent)

    dist.all_to_all_single(rows, recv_x, sent, received)
    return combined.zero_().index_add_(0, tokens, rows)


def through_pyrosome(buffer: Buffer, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_idx, EXPERTS)
    recv_x, _, _, _, handle, _ = buffer.dispatch(
        x, None, per_rank, per_host, in_rank, per_expert, topk_idx, topk_weights
    )
    return buffer.combine(recv_x, handle)[0]


def slowest_mean(call: Callable[[], object], calls: int) -> float:
    """Seconds per call on the slower rank."""
    dist.barrier()
    call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / calls)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def seconds_per_call(work: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Medians with the calling thread free, then bound to a core. All take turns, so that noise meets them alike."""
    cores = sorted(os.sched_getaffinity(0))
    placements = [cores, [cores[dist.get_rank() % len(cores)]]]
    calls = {name: math.ceil(ROUND_SECONDS / slowest_mean(call, 2)) for name, call in work.items()}
    samples: dict[str, list[list[float]]] = {name: [[], []] for name in work}
    for _, (placement, allowed), name in product(range(rounds), enumerate(placements), work):
        os.sched_setaffinity(0, allowed)
        samples[name][placement].append(slowest_mean(work[name], calls[name]))
    os.sched_setaffinity(0, cores)
    return {name: [statistics.median(times) for times in both] for name, both in samples.items()}


def measure(rank: int, store: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    buffers = {}
    for transport in TARGETS:
        os.environ["PYROSOME_TRANSPORT"] = transport
        buffers[transport] = Buffer(dist.group.WORLD)
    lines = [
        "| Tokens | Through | Free, ms | Bound, ms | Speed ÷ gloo's | Target | Share of memcpy |",
        "|---|---|---|---|---|---|---|",
    ]
    missed = False
    for tokens in TOKENS:
        x = torch.randn(tokens, HIDDEN).bfloat16()
        topk_weights, topk_idx = torch.rand(tokens, EXPERTS).topk(TOPK)
        batch = x, topk_idx, topk_weights
        work: dict[str, Callable[[], object]] = {
            "gloo": partial(through_gloo, *batch),
            "gloo, memory reused": partial(through_gloo, *batch, x.new_zeros(3, RANKS * tokens, HIDDEN)),
            **{transport: partial(through_pyrosome, buffer, *batch) for transport, buffer in buffers.items()},
        }
        expected = through_gloo(*batch)
        for call in work.values():
            torch.testing.assert_close(call(), expected, rtol=0, atol=0)
        rows = int(buffers["shm"].get_dispatch_layout(topk_idx, EXPERTS)[0].sum())
        # The bytes that one rank's dispatch and combine deliver.
        source, target = x.new_ones(2, 2 * rows, HIDDEN)
        work["memcpy"] = partial(ctypes.memmove, target.data_ptr(), source.data_ptr(), source.nbytes)
        times = seconds_per_call(work, rounds)
        copying = min(times.pop("memcpy"))
        lines.append(f"| {tokens} | memcpy, {source.nbytes / copying / 1e9:.1f} GB/s | | | | | |")
        for name, (free, bound) in times.items():
            ratio = min(times["gloo"]) / min(free, bound)
            missed |= ratio < TARGETS.get(name, 0)
            lines.append(
                f"| {tokens} | {name} | {free * 1e3:.3f} | {bound * 1e3:.3f} | {ratio:.1f} | {TARGETS.get(name, '')} "
                f"| {copying / min(free, bound):.1%} |"
            )
    dist.destroy_process_group()
    if rank == 0:
        print("\n".join(lines), flush=True)
        if missed:
            store.with_name("missed").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 100), metavar="N")
    rounds = parser.parse_args().rounds
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(measure, (Path(folder, "store"), rounds), RANKS)
        if Path(folder, "missed").exists():
            sys.exit("a target was missed")


if __name__ == "__main__":
    main()
