"""The kernels in plain PyTorch: what the fused ones must equal, and what runs where they cannot."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import fp8
from ...exchange import Counts, Rows, as_bytes
from ..faults import Fault, Flags
from ..records import IDS, TOKEN, HeaderCheck, Records
from .interface import Keeping, Packing, Placing, Shards


def count(ids: Tensor, hosts: Tensor | None, out: Counts, flags: Flags) -> None:
    per_rank, per_host, per_expert, in_rank = out
    in_rank.copy_(_local_ids(ids, len(per_expert), len(per_rank)).any(2))
    per_rank.copy_(in_rank.sum(0))
    per_expert.copy_(histogram(ids, len(per_expert)))
    if per_host is not None and hosts is not None:
        on_host = hosts[:, None] == torch.arange(len(per_host), device=ids.device)
        per_host.copy_((in_rank[:, :, None] & on_host).any(1).sum(0))
    flag(flags, *_stray(ids, len(per_expert), Fault.NO_SUCH_EXPERT), len(per_expert))


def pack(rows: Rows, packing: Packing, out: Records) -> None:
    routing, rank, positions, mark, scaling, kept_ids = packing
    ids, (tokens, ranks) = routing.topk_idx, positions.shape
    local_ids = _local_ids(ids, routing.experts, ranks)
    token = torch.arange(tokens, device=ids.device)[:, None].expand(tokens, ranks)
    if out.cap is not None:
        own = token + torch.arange(ranks, device=ids.device) * (out.cap + 1)
        positions.copy_(own.masked_fill(~local_ids.any(2), -1))
        out.labels().zero_()
        _write_headers(out, mark, *_stray(ids, routing.experts, Fault.NO_SUCH_EXPERT), routing.experts)
    if kept_ids is not None:
        kept_ids.copy_(ids)
    if scaling is not None:
        rows = Rows(*fp8.per_token_cast_to_fp8(rows.data, *scaling))
    spread(as_bytes(rows), positions, Rows(out.data(), out.scales()[None]))
    labels = [torch.full_like(token, rank)[..., None], token[..., None], local_ids]
    if routing.weights is not None:
        labels.append(routing.weights.view(torch.int32)[:, None] * (local_ids > 0))
    _scatter(torch.cat(labels, 2).int().flatten(0, 1), positions.reshape(-1, 1), out.labels()[None])


def place(labels: Tensor, sources: int, placing: Placing, flags: Flags, check: HeaderCheck | None) -> None:
    top_k, experts, limit, rows, by_token, starts, counts, totals, src_info, layout_range = placing
    check_headers(check)
    device, groups = labels.device, 1 if by_token else experts
    ids = labels[:, IDS : IDS + top_k].long() - 1
    ids = ids.masked_fill((ids < 0) | (ids >= experts), -1)
    if by_token:
        ids = (ids >= 0).any(1, keepdim=True).long() - 1
    slots = torch.arange(ids.shape[1], device=device)
    first = slots.expand_as(ids)
    if starts is None:
        starts = torch.arange(groups, device=device) * (limit // max(groups, 1))
        first = (ids[:, :, None] == ids[:, None, :]).byte().argmax(2)
    distinct = ids.masked_fill(first != slots, -1)

    sizes = histogram(distinct, groups)
    # Sorted, the unused slots come first, and then each group's.
    shifts = starts - (sizes.cumsum(0) - sizes) - (distinct < 0).sum()
    places = distinct.flatten().argsort(stable=True).argsort().view_as(ids)
    found = (places + torch.cat([shifts, shifts.new_zeros(1)])[distinct]).gather(1, first)
    rows.copy_(found.masked_fill((ids < 0) | (found >= limit), -1))

    if by_token:
        flag(flags, (sizes[0] > limit) * int(Fault.TOO_MANY_TOKENS), sizes[0], limit)
    if counts is not None:
        counts.copy_(sizes)
    if totals is not None:
        totals.add_(sizes)
    if src_info is not None:
        _scatter(labels[:, TOKEN, None], rows, src_info.view(1, -1, 1))
    if layout_range is not None:
        source = torch.arange(len(ids), device=device)[:, None] // (len(ids) // sources)
        each = histogram(distinct * sources + source, groups * sources).view(groups, sources)
        layout_range.copy_((each.cumsum(1) - each) << 32 | each)


def spread(source: Rows, rows: Tensor, out: Rows) -> None:
    _scatter(source.data, rows, out.data[None])
    if source.scales is not None and out.scales is not None:
        _scatter(source.scales, rows, out.scales)


def pack_weights(
    ids: Tensor, dispatched: Tensor, weights: Tensor, mark: int, out: Records, keeping: Keeping | None
) -> None:
    assert out.cap is not None
    changed = ids != dispatched
    out.data(torch.float32).unflatten(0, (-1, out.cap + 1))[:, : len(ids)] = weights.masked_fill(changed, 0)
    fault = (changed & (ids != -1)).any() * int(Fault.CHANGED_EXPERTS)
    _write_headers(out, mark, fault, torch.zeros_like(fault), 0)
    if keeping is not None:
        x, rows, copies, out_rows = keeping
        unused = (rows < 0) | (rows >= len(x))
        places = torch.arange(rows.numel(), device=rows.device).view_as(rows) if keeping.by_entry else rows
        out_rows.copy_(places.masked_fill(unused, -1))
        if len(x):
            _scatter(x.index_select(0, rows.masked_fill(unused, 0).flatten()), out_rows.view(-1, 1), copies[None])


def sum_rows(
    x: Tensor,
    rows: Tensor,
    out: Tensor,
    weights: Tensor | None = None,
    biases: Sequence[Tensor] = (),
    check: HeaderCheck | None = None,
) -> None:
    check_headers(check)
    total = torch.zeros(out.shape, dtype=torch.float32, device=out.device)
    for slot, row in enumerate(rows.unbind(1) if len(x) else ()):
        skipped = (row < 0) | (row >= len(x))
        terms = x.index_select(0, row.masked_fill(skipped, 0)).float()
        if weights is not None:
            terms *= weights[:, slot, None]
            skipped |= weights[:, slot] == 0
        total += terms.masked_fill_(skipped[:, None], 0)
    for bias in biases:
        total += bias
    out.copy_(total)


def gather(shards: Shards, rows: Tensor, out: Tensor, flags: Flags) -> None:
    out.zero_()
    start = 0
    for part in shards.parts:
        if len(part):
            here = (rows >= start) & (rows < start + len(part))
            torch.where(here[:, None], part.index_select(0, (rows - start) * here), out, out=out)
        start += len(part)
    flag(flags, *_stray(rows, start, Fault.NO_SUCH_ROW), start)


def histogram(ids: Tensor, bins: int) -> Tensor:
    """How often each id from 0 to `bins` occurs. Unlike bincount, it leaves the sizes on the device."""
    ids = ids.flatten().long()
    ids = ids.masked_fill((ids < 0) | (ids >= bins), bins)
    return ids.new_zeros(bins + 1).scatter_add_(0, ids, torch.ones_like(ids))[:bins]


def flag(flags: Flags, fault: Tensor, value: Tensor, limit: int) -> None:
    """Sets the flag that no other rank hears of, unless `fault` is 0."""
    _set_flags(flags, slice(-1, None), torch.stack([fault, value, torch.full_like(value, limit)])[None])


def check_headers(check: HeaderCheck | None) -> None:
    if check is not None:
        marks, faults = check.headers[:, 0], check.headers[:, 1]
        faults = faults.masked_fill((marks != check.mark) & (faults != int(Fault.REFUSED)), int(Fault.OTHER_SHAPE))
        _set_flags(check.flags, slice(-1), torch.cat([faults[:, None], check.headers[:, 2:]], 1))


def _set_flags(flags: Flags, rows: slice, faults: Tensor) -> None:
    old = flags.device[rows]
    old.copy_(torch.where(faults[:, :1] != 0, torch.cat([old[:, :1] + 1, faults], 1), old))
    flags.host.copy_(flags.device, non_blocking=True)


def _write_headers(out: Records, mark: int, fault: Tensor, value: Tensor, limit: int) -> None:
    out.headers().copy_(torch.stack([torch.full_like(value, mark), fault, value, torch.full_like(value, limit)]))


def _stray(ids: Tensor, limit: int, fault: Fault) -> tuple[Tensor, Tensor]:
    """`fault` and an id that is neither -1 nor below `limit`; or, if there is none, 0 and -1."""
    least, most = torch.cat([ids.flatten(), ids.new_full((1,), -1)]).aminmax()
    value = torch.where(most >= limit, most, least)
    return (value != -1) * int(fault), value


def _local_ids(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """[tokens, ranks, top_k] ids among that rank's experts, plus 1; or 0."""
    share, extra = divmod(experts, ranks)
    edges = torch.arange(ranks + 1, device=ids.device)[:, None]
    edges = edges * share + edges.clamp(max=extra)
    ids = ids[:, None]
    return (ids - edges[:-1] + 1) * ((ids >= edges[:-1]) & (ids < edges[1:]))


def _scatter(source: Tensor, rows: Tensor, out: Tensor) -> None:
    """Copies rows into [groups, rows of a group, columns].

    Leaving out the unused slots would need their number. So they go to row 0, with the value that it is to have.
    """
    if not rows.numel() or not out.numel():
        return
    group_rows = out.shape[1]
    to_first = (rows == 0).any(1)
    first = torch.where(to_first.any(), source.index_select(0, to_first.byte().argmax()[None]), out[0, :1])
    for row in rows.long().unbind(1):
        unused = (row < 0) | (row >= len(out) * group_rows)
        row = row.masked_fill(unused, 0)
        out.index_put_((row // group_rows, row % group_rows), torch.where(unused[:, None], first, source))
