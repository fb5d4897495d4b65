"""The checks. Each makes all of its calls before it compares anything, so a mismatch leaves the ranks in step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ep import Buffer, EngramBuffer, EPBuffer, OutOfRangeError, RefusedError
from ..ep.gpu.kernels import kernels_for, reference
from ..ep.gpu.kernels.trial import first_difference
from . import machine
from .dense import Batch, Sizes, expect, expect_same, gain
from .watch import watching

MOST_LAUNCHES = 6
# Makes the calls, and gives the function that compares their outputs with the dense results.
Layer = Callable[[Batch], Callable[[], None]]


class Skipped(Exception):
    pass


class Proofs:
    """`group` is a gloo group, as vLLM gives. The world has NCCL of its own, as SGLang's group does."""

    def __init__(self, sizes: Sizes, group: dist.ProcessGroup) -> None:
        self.sizes, self.group = sizes, group
        self.buffer, self.ep_buffer = Buffer(group), EPBuffer(group, num_max_tokens_per_rank=sizes.tokens)

    def all(self) -> Iterator[tuple[str, Callable[[], None]]]:
        yield "The fused kernels equal their reference", self.kernels
        fixed: dict[str, Layer] = {
            "Low latency, FP8": self.low_latency,
            "Low latency, UE8M0 scales, hooks": partial(self.low_latency, hooked=True, ue8m0=True),
            "Low latency, BF16, events": partial(self.low_latency, fp8=False, asynchronous=True),
            "Low latency, the world's group": partial(self.low_latency, buffer=Buffer(dist.group.WORLD)),
            "num_worst_tokens": partial(self.high_throughput, worst=self.sizes.ranks * self.sizes.tokens),
            "Expanded, do_cpu_sync=False": self.expanded,
        }
        for name, layer in fixed.items():
            yield f"{name}: dense results, no host read", partial(self.eagerly, layer, 0)
            yield f"{name}: captured, by NCCL", partial(self.captured, layer)
        yield "High throughput: dense results, one host read", partial(self.eagerly, self.high_throughput, 1)
        yield f"Low latency takes at most {MOST_LAUNCHES} launches", self.launches
        for call, end in product(("dispatch", "combine"), ("hook", "event")):
            yield f"Work goes on before the {end} of a {call}", partial(self.overlap, end == "hook", call == "combine")
        yield "A bad index is reported by a later call", self.bad_index
        for place, in_host in ("device", False), ("host", True):
            yield f"Engram in {place} memory", partial(self.engram, in_host, captured=False)
            yield f"Engram in {place} memory: captured", partial(self.engram, in_host, captured=True)

    def _batch(self, seed: int) -> Batch:
        """Rank 0 is full, and rank 2 has no tokens."""
        tokens = self.sizes.tokens
        return Batch(self.sizes, seed, [[tokens, tokens // 2, 0][rank % 3] for rank in range(self.sizes.ranks)])

    def _need_gpu(self) -> None:
        if not machine.has_gpu(self.sizes.device):
            raise Skipped("needs a GPU")

    def _fused_kernels(self) -> Any:
        kernels = kernels_for(self.sizes.device)
        if kernels is reference:
            self._need_gpu()
        expect(kernels is not reference, "the fused kernels are not in use")
        return kernels

    def low_latency(
        self,
        batch: Batch,
        fp8: bool = True,
        ue8m0: bool = False,
        hooked: bool = False,
        asynchronous: bool = False,
        buffer: Buffer | None = None,
    ) -> Callable[[], None]:
        buffer = buffer or self.buffer
        scaling: dict[str, Any] = {"round_scale": ue8m0, "use_ue8m0": ue8m0}
        ending: dict[str, Any] = {"async_finish": asynchronous, "return_recv_hook": hooked}
        recv_x, counts, handle, event, hook = buffer.low_latency_dispatch(
            batch.x, batch.ids, self.sizes.tokens, self.sizes.experts, use_fp8=fp8, **scaling | ending
        )
        hook() if hooked else event.current_stream_wait()
        y, event, hook = buffer.low_latency_combine(batch.run_slots(recv_x), batch.ids, batch.weights, handle, **ending)
        hook() if hooked else event.current_stream_wait()

        def compare() -> None:
            batch.check_slots(recv_x, counts, **scaling)
            batch.check_combined(y)

        return compare

    def high_throughput(self, batch: Batch, worst: int = 0) -> Callable[[], None]:
        buffer = self.buffer
        per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(
            batch.ids, self.sizes.experts, buffer.capture(), True, True
        )
        recv_x, ids, weights, _, handle, event = buffer.dispatch(
            *(batch.x, None, per_rank, per_host, in_rank, per_expert, batch.ids, batch.weights, 1, worst),
            *(None, event, True, True),
        )
        event.current_stream_wait()
        y, _, event = buffer.combine(batch.run_tokens(recv_x, ids, weights), handle, async_finish=True)
        event.current_stream_wait()

        def compare() -> None:
            batch.check_tokens(recv_x)
            batch.check_combined(y)

        return compare

    def expanded(self, batch: Batch) -> Callable[[], None]:
        recv_x, _, weights, handle, _ = self.ep_buffer.dispatch(
            batch.x, batch.ids, batch.weights, num_experts=self.sizes.experts, do_cpu_sync=False, do_expand=True
        )
        row = torch.arange(len(recv_x), device=recv_x.device)
        experts = batch.own.start + (row[:, None] >= handle.psum_num_recv_tokens_per_expert).sum(1)
        y = self.ep_buffer.combine((recv_x * (gain(experts) * weights)[:, None]).bfloat16(), handle)[0]
        return partial(batch.check_combined, y)

    def kernels(self) -> None:
        difference = first_difference(self._fused_kernels(), reference, self.sizes.device)
        expect(difference is None, f"they differ in {difference}")

    def eagerly(self, layer: Layer, reads: int) -> None:
        first, batch = layer(self._batch(0)), self._batch(1)
        with watching() as seen:
            second = layer(batch)
        first()
        second()
        expect(len(seen.host_reads) == reads, f"the host read {seen.host_reads}")

    def captured(self, layer: Layer) -> None:
        self._need_gpu()
        batch = self._batch(0)
        replay, compare = machine.capture(partial(layer, batch))
        for seed in 1, 2:
            batch.become(self._batch(seed))
            replay()
        machine.synchronize(self.sizes.device)
        compare()

    def launches(self) -> None:
        batch, sizes = self._batch(0), self.sizes
        self.low_latency(batch)
        with watching() as seen:
            (data, _), _, handle, _, _ = self.buffer.low_latency_dispatch(
                batch.x, batch.ids, sizes.tokens, sizes.experts
            )
            self.buffer.low_latency_combine(
                torch.empty_like(data, dtype=batch.x.dtype), batch.ids, batch.weights, handle
            )
        self._fused_kernels()
        expect(len(seen.launches) <= MOST_LAUNCHES, f"it launched {seen.launches}")

    def overlap(self, hooked: bool, combine: bool) -> None:
        """Rank 0 finishes other work while its call waits for ranks that have not begun theirs."""
        if combine or not hooked:
            self._need_gpu()
        batch, sizes = self._batch(0), self.sizes
        ending: dict[str, Any] = {"async_finish": not hooked, "return_recv_hook": hooked}

        def other_work(like: Tensor) -> None:
            # This would take the memory of the call's input, if that were freed too soon.
            torch.full_like(like, 7)
            if machine.has_gpu(sizes.device):
                torch.cuda.current_stream().synchronize()
            # On the buffer's own group, this would queue behind the call.
            machine.meet()

        def ended(call: Callable[[Tensor], tuple[Any, ...]], x: Tensor, ahead: bool) -> list[Any]:
            if ahead and sizes.rank:
                other_work(x)
            *outputs, event, hook = call(x.clone())
            if ahead and not sizes.rank:
                other_work(x)
            hook() if hooked else event.current_stream_wait()
            return outputs

        dispatch = partial(
            self.buffer.low_latency_dispatch,
            topk_idx=batch.ids,
            num_max_dispatch_tokens_per_rank=sizes.tokens,
            num_experts=sizes.experts,
            **ending,
        )
        # Loading a kernel or allocating may wait for the whole device, so the first round does those.
        for ahead in False, True:
            other_work(batch.x)
            recv_x, counts, handle = ended(dispatch, batch.x, ahead and not combine)
            routing = {"topk_idx": batch.ids, "topk_weights": batch.weights, "handle": handle}
            slots = batch.run_slots(recv_x)
            (y,) = ended(partial(self.buffer.low_latency_combine, **routing | ending), slots, ahead and combine)
        batch.check_slots(recv_x, counts)
        batch.check_combined(y)

    def bad_index(self) -> None:
        batch, sizes, report = self._batch(0), self.sizes, ""
        ids = batch.ids.clone()
        if not sizes.rank:
            ids[0, 0] = 1 << 40
        self.buffer.low_latency_dispatch(batch.x, ids, sizes.tokens, sizes.experts)
        try:
            self.buffer.barrier()
        except (OutOfRangeError, RefusedError) as error:
            report = str(error)
        self.low_latency(batch)()
        expect(f"no expert {1 << 40}" in report, "it was not reported")

    def engram(self, in_host: bool, captured: bool) -> None:
        sizes, rows = self.sizes, 64
        one_host = self.buffer.get_physical_domain_size()[0] == 1 and sys.platform == "linux"
        if captured:
            self._need_gpu()
            if not one_host:
                raise Skipped("needs all ranks on one Linux host")
        generator = torch.Generator().manual_seed(0)
        whole = torch.randn((sizes.ranks * rows, sizes.hidden), generator=generator).bfloat16().to(sizes.device)
        first, wanted = torch.randint(-1, len(whole), (2, 1, sizes.tokens, 3), generator=generator).to(sizes.device)
        buffer = EngramBuffer(self.group, 0, 0, in_host, 1, 1)
        buffer.set_config([rows], sizes.hidden, sizes.tokens, 3)
        buffer.write([whole.chunk(sizes.ranks)[sizes.rank]])

        def fetch() -> Tensor:
            found: Tensor = buffer.fetch(first)[0]()
            return found

        replay, found = machine.capture(fetch) if captured else (None, whole)
        first.copy_(wanted)
        # On one host the ranks take turns, which only a one-sided fetch allows.
        for turn in range(sizes.ranks) if one_host else [sizes.rank]:
            if turn == sizes.rank and replay:
                replay()
            elif turn == sizes.rank:
                found = fetch()
            buffer.barrier()
        buffer.destroy()
        expect_same(found, whole[wanted[0]].masked_fill(wanted[0, ..., None] < 0, 0).flatten(1), "the fetched rows")
