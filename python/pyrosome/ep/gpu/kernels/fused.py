"""Launches the Triton kernels: one for each function of `interface`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import fp8
from ...exchange import Counts, Rows, as_bytes
from ..faults import Flags
from ..records import HeaderCheck, Records
from . import programs
from .interface import Keeping, Packing, Placing, Shards

# Elements that one program handles at a time.
_COPIED, _SUMMED, _SCANNED = 8192, 2048, 2048


def launch(program: Any, grid: tuple[int, ...], *arguments: object, **sizes: object) -> None:
    # A fused multiply-add would round otherwise than the reference.
    program[grid](*arguments, **sizes, enable_fp_fusion=False)


def count(ids: Tensor, hosts: Tensor | None, out: Counts, flags: Flags) -> None:
    per_rank, per_host, per_expert, in_rank = out
    tokens, top_k = ids.shape
    launch(
        programs.count,
        (len(per_expert) + len(per_rank) + (0 if per_host is None else len(per_host)),),
        *(ids, hosts, per_rank, per_host, per_expert, in_rank.view(torch.uint8), *flags, tokens, len(per_expert)),
        RANKS=len(per_rank),
        OWN_FLAG=len(flags.device) - 1,
        TOP_K=top_k,
        SLOT_BLOCK=_block(top_k),
        TOKEN_BLOCK=max(1, _SCANNED // _block(top_k)),
    )


def pack(rows: Rows, packing: Packing, out: Records) -> None:
    routing, rank, positions, mark, scaling, kept_ids = packing
    (tokens, top_k), ranks = routing.topk_idx.shape, positions.shape[1]
    if out.cap is None and not len(out.memory):
        return
    x, scales = as_bytes(rows) if scaling is None else (_floats(rows.data), None)
    ue8m0 = scaling is not None and scaling.use_ue8m0
    groups = fp8.scale_packs(x.shape[1], False)
    # UE8M0 scales are written in whole packs of four.
    group_block = max(4, min(_block(groups), (_COPIED if scaling is None else _SUMMED) // fp8.CHANNELS))
    weights = None if routing.weights is None else routing.weights.view(torch.int32)
    launch(
        programs.pack,
        (tokens if out.cap is None else out.cap + 1, _steps(groups, group_block)),
        *(x, scales, routing.topk_idx, weights, kept_ids, positions),
        *(out.data(), out.scales(torch.uint8 if ue8m0 else torch.int32), out.labels()),
        *(None if out.cap is None else out.headers(), tokens, out.cap or 0, routing.experts, rank, mark),
        WIDTH=x.shape[1],
        PACKS=out.format.packs,
        RECORD_BYTES=out.format.size,
        RANKS=ranks,
        TOP_K=top_k,
        CAST=scaling is not None,
        ROUND_SCALE=scaling is not None and scaling.round_scale,
        UE8M0=ue8m0,
        GROUP_BLOCK=group_block,
        PACK_BLOCK=_block(out.format.packs),
        RANK_BLOCK=_block(ranks),
        SLOT_BLOCK=_block(top_k),
    )


def place(labels: Tensor, sources: int, placing: Placing, flags: Flags, check: HeaderCheck | None) -> None:
    top_k, experts, limit, rows, by_token, starts, counts, totals, src_info, layout_range = placing
    ranks = len(flags.device) - 1
    launch(
        programs.place,
        (1 if by_token else max(experts, 1), sources),
        *(labels, rows, starts, counts, totals, src_info, layout_range, *flags, *_headers(check)),
        *(len(labels) // sources, experts, limit),
        STRIDE=labels.stride(0),
        TOTALS_STRIDE=0 if totals is None else totals.stride(0),
        SOURCES=sources,
        RANKS=ranks,
        TOP_K=top_k,
        BY_TOKEN=by_token,
        REPEATS=starts is not None,
        RANK_BLOCK=_block(ranks),
        SLOT_BLOCK=_block(top_k),
        RECORD_BLOCK=max(1, _SCANNED // _block(top_k)),
    )


def spread(source: Rows, rows: Tensor, out: Rows) -> None:
    if not rows.numel() or not len(out.data):
        return
    (data, scales), slots = source, rows.shape[1]
    packs = 0 if scales is None else scales.shape[1]
    grid, tile = _tiles(len(rows), data.shape[1], _COPIED, max(slots, packs))
    launch(
        programs.spread,
        grid,
        *(data, scales, rows, *out, len(rows), len(out.data)),
        *((1, 0, 0, 0) if out.scales is None else (out.scales.shape[1], *out.scales.stride())),
        WIDTH=data.shape[1],
        STRIDE=data.stride(0),
        OUT_STRIDE=out.data.stride(0),
        PACKS=packs,
        SCALES_STRIDE=0 if scales is None else scales.stride(0),
        SLOTS=slots,
        SLOT_BLOCK=_block(slots),
        PACK_BLOCK=_block(packs),
        **tile,
    )


def pack_weights(
    ids: Tensor, dispatched: Tensor, weights: Tensor, mark: int, out: Records, keeping: Keeping | None
) -> None:
    headers = out.headers()
    records, (limit, width) = (0, (0, 1)) if keeping is None else (len(keeping.rows), keeping.x.shape)
    column_block = min(_block(width), _COPIED // 2)
    launch(
        programs.pack_weights,
        (len(headers) + records, _steps(width, column_block)),
        *(ids, dispatched, weights, out.data(torch.float32), headers),
        *((None,) * 4 if keeping is None else map(_floats, keeping)),
        *(len(ids), out.cap, mark, limit),
        RECORD_BYTES=out.format.size,
        RANKS=len(headers),
        TOP_K=ids.shape[1],
        WIDTH=width,
        BY_ENTRY=keeping is not None and keeping.by_entry,
        COLUMN_BLOCK=column_block,
    )


def sum_rows(
    x: Tensor,
    rows: Tensor,
    out: Tensor,
    weights: Tensor | None = None,
    biases: Sequence[Tensor] = (),
    check: HeaderCheck | None = None,
) -> None:
    bias, second_bias, *_ = *map(_floats, biases), None, None
    ranks = 1 if check is None else len(check.headers)
    grid, tile = _tiles(len(out), out.shape[1], _SUMMED)
    launch(
        programs.sum_rows,
        grid,
        *(_floats(x), rows, weights, bias, second_bias, _floats(out)),
        *((None, None) if check is None else check.flags),
        *(*_headers(check), len(out), len(x)),
        WIDTH=out.shape[1],
        STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        WEIGHTS_STRIDE=0 if weights is None else weights.stride(0),
        SLOTS=rows.shape[1],
        RANKS=ranks,
        RANK_BLOCK=_block(ranks),
        **tile,
    )


def gather(shards: Shards, rows: Tensor, out: Tensor, flags: Flags) -> None:
    # The compiler cannot see how a shard is aligned, so it will not widen the reads by itself.
    word = next(dtype for dtype in (torch.int64, torch.int16, torch.uint8) if out.shape[1] % dtype.itemsize == 0)
    words, ranks = out.view(word), len(shards.parts)
    grid, tile = _tiles(len(rows), words.shape[1], _SUMMED, ranks)
    launch(
        programs.gather,
        grid,
        *(shards.addresses, shards.starts, rows, words, *flags, len(rows)),
        WIDTH=words.shape[1],
        RANKS=ranks,
        OWN_FLAG=len(flags.device) - 1,
        RANK_BLOCK=_block(ranks),
        **tile,
    )


def _floats(x: Tensor) -> Tensor:
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


def _headers(check: HeaderCheck | None) -> tuple[Tensor | None, int, int]:
    return (None, 0, 0) if check is None else (check.headers, check.headers.stride(0), check.mark)


def _tiles(rows: int, columns: int, elements: int, beside: int = 1) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid, never empty, and its tile. A program also holds `beside` values for each row."""
    column_block = min(_block(columns), elements)
    row_block = max(1, elements // max(column_block, 4 * _block(beside)))
    grid = max(1, _steps(rows, row_block)), _steps(columns, column_block)
    return grid, {"ROW_BLOCK": row_block, "COLUMN_BLOCK": column_block}


def _block(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _steps(size: int, block: int) -> int:
    return -(-size // block)
