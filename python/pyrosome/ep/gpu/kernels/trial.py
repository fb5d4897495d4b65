"""Runs every kernel on one awkward batch, with no other rank, to compare two sets of them bit for bit."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import fp8
from ...exchange import Routing, Rows, Scaling, as_bytes
from ...streams import Stream
from ..faults import Flags
from ..records import IDS, Format, HeaderCheck, Records
from .interface import Keeping, Kernels, Packing, Placing, Shards

_RANKS, _EXPERTS, _LOCAL, _TOP_K, _TOKENS, _CAP, _HIDDEN, _MARK = 3, 10, 4, 6, 7, 8, 2880, 23
_RECORDS = _RANKS * (_CAP + 1)
Results = Iterator[tuple[str, list[Tensor]]]


def first_difference(found: Kernels, expected: Kernels, device: torch.device) -> str | None:
    for (step, ours), (_, theirs) in zip(_Trial(found, device).run(), _Trial(expected, device).run(), strict=True):
        # The flags' mirror is written by the device.
        Stream(device).synchronize()
        for pair in zip(ours, theirs, strict=True):
            if not torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in pair)):
                return step
    return None


class _Trial:
    """What it packs for the ranks, it takes as received from them."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device, self._flags = kernels, device, Flags.zeros(_RANKS, device)
        self._generator = torch.Generator().manual_seed(0)
        # Some are -1, some repeat, and one does not exist.
        self._ids = (self._random(_TOKENS, _TOP_K).abs() * 1000).long() % (_EXPERTS + 1) - 1
        self._ids[1], self._ids[2, 0] = -1, _EXPERTS
        self._weights = self._random(_TOKENS, _TOP_K).clamp(min=0)
        self._x = (self._random(_TOKENS, _HIDDEN) * (4 * self._random(_TOKENS, _HIDDEN)).exp()).bfloat16()
        self._x[0, :128], self._x[3, 5], self._x[4, 200] = 0, -torch.inf, torch.nan

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._device)

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def _records(self, format: Format, cap: int | None = _CAP) -> Records:
        return Records(self._zeros(_RECORDS, format.size, dtype=torch.uint8), format, cap)

    def run(self) -> Results:
        for steps in self._layout(), self._low_latency(), self._high_throughput(), self._gather():
            for step, results in steps:
                yield step, [*results, *self._flags]

    def _layout(self) -> Results:
        out = self._zeros(_RANKS), self._zeros(2), self._zeros(_EXPERTS), self._zeros(_TOKENS, _RANKS, dtype=torch.bool)
        self._kernels.count(self._ids, torch.arange(_RANKS, device=self._device) % 2, out, self._flags)
        yield "the layout", list(out)

    def _low_latency(self) -> Results:
        kernels, slots = self._kernels, _RANKS * _CAP
        positions, kept = self._zeros(_TOKENS, _RANKS), torch.zeros_like(self._ids)
        for scaling in Scaling(True, True), Scaling(False, False):
            records = self._records(Format(_HIDDEN, fp8.scale_packs(_HIDDEN, scaling.use_ue8m0), IDS + _TOP_K))
            packing = Packing(Routing(_EXPERTS, self._ids), 1, positions, _MARK, scaling, kept)
            kernels.pack(Rows(self._x), packing, records)
            yield "packing with the FP8 cast", [records.memory, positions, kept]

        rows, ranges = self._zeros(_RECORDS, _TOP_K), self._zeros(_LOCAL, _RANKS, dtype=torch.int64)
        outputs = self._zeros(_LOCAL), self._zeros(_LOCAL) + 1, self._zeros(_LOCAL, slots), ranges
        placing = Placing(_TOP_K, _LOCAL, _LOCAL * slots, rows, False, None, *outputs)
        kernels.place(
            records.labels(), _RANKS, placing, self._flags, HeaderCheck(records.headers(), _MARK, self._flags)
        )
        yield "placing into slots", [rows, *outputs]

        data = self._zeros(_LOCAL * slots, _HIDDEN, dtype=torch.uint8)
        scales = self._zeros(_LOCAL, records.format.packs, slots)
        kernels.spread(Rows(records.data(), records.scales()), rows, Rows(data, scales.mT))
        yield "spreading", [data, scales]

        gates = self._records(Format(4 * _TOP_K))
        y, check = self._random(_LOCAL * slots, _HIDDEN).bfloat16(), HeaderCheck(gates.headers(), 0, self._flags)
        keeping = Keeping(y, rows, self._zeros(rows.numel(), _HIDDEN, dtype=y.dtype), torch.zeros_like(rows))
        kernels.pack_weights(self._ids.masked_fill(self._ids == 3, -1), kept, self._weights, _MARK, gates, keeping)
        yield "packing the weights", [gates.memory, keeping.out, keeping.out_rows]

        sums = self._records(Format(2 * _HIDDEN)).data(torch.bfloat16)
        kernels.sum_rows(y, rows, sums, gates.data(torch.float32), check=check)
        yield "the weighted sum", [sums]

        out = torch.zeros_like(self._x)
        kernels.sum_rows(sums, positions, out, biases=y[: 2 * _TOKENS].chunk(2))
        yield "the sum over ranks", [out]

    def _high_throughput(self) -> Results:
        kernels, scales = self._kernels, self._random(_TOKENS, 3)
        in_rank = self._zeros(_TOKENS, _RANKS, dtype=torch.bool)
        for rank, experts in enumerate(torch.arange(_EXPERTS, device=self._device).tensor_split(_RANKS)):
            in_rank[:, rank] = torch.isin(self._ids, experts).any(1)
        positions = in_rank.flatten().cumsum(0).view_as(in_rank).mul(in_rank).int() - 1
        records = self._records(Format(2 * _HIDDEN, 3, IDS + 2 * _TOP_K), None)
        kernels.pack(Rows(self._x, scales), Packing(Routing(_EXPERTS, self._ids, self._weights), 2, positions), records)
        yield "packing", [records.memory]

        starts = torch.arange(_LOCAL, device=self._device) * 16
        for placing in (
            Placing(_TOP_K, _LOCAL, 5, self._zeros(_RECORDS, 1), by_token=True),
            Placing(_TOP_K, _LOCAL, 16 * _LOCAL, self._zeros(_RECORDS, _TOP_K), starts=starts),
        ):
            kernels.place(records.labels(), 1, placing, self._flags, None)
            yield "placing", [placing.rows]

    def _gather(self) -> Results:
        table = as_bytes(Rows(self._x)).data
        parts = [part.clone() for part in table.split([2, 0, _TOKENS - 2])]
        out = self._zeros(self._ids.numel(), table.shape[1], dtype=torch.uint8)
        self._kernels.gather(Shards.of(parts, self._device), self._ids.flatten(), out, self._flags)
        yield "the gather", [out]
