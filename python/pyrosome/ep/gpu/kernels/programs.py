"""The fused kernels, in Triton. `interface` says what each does, and `fused` launches them.

BF16 and FP8 are handled as integers: sm_80 has no FP8 cast, and Triton's interpreter rounds neither as a GPU does.
Names in capitals are fixed when a kernel is compiled. Those ending in _BLOCK are sizes rounded up to a power of two.
"""

import triton
import triton.language as tl

from .. import faults, records
from ..faults import Fault

FIELDS = tl.constexpr(faults.FIELDS)
SOURCE, TOKEN, IDS = tl.constexpr(records.SOURCE), tl.constexpr(records.TOKEN), tl.constexpr(records.IDS)
NO_SUCH_EXPERT = tl.constexpr(Fault.NO_SUCH_EXPERT.value)
NO_SUCH_ROW = tl.constexpr(Fault.NO_SUCH_ROW.value)
CHANGED_EXPERTS = tl.constexpr(Fault.CHANGED_EXPERTS.value)
TOO_MANY_TOKENS = tl.constexpr(Fault.TOO_MANY_TOKENS.value)
REFUSED = tl.constexpr(Fault.REFUSED.value)
OTHER_SHAPE = tl.constexpr(Fault.OTHER_SHAPE.value)
CHANNELS = tl.constexpr(128)
INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _write_fields(
    rows: tl.tensor, mask: tl.tensor, first: tl.tensor, fault: tl.tensor, value: tl.tensor, limit: tl.tensor
) -> None:
    """Writes headers or flags, given a column of pointers. In one store, so that the host sees no half of one."""
    field = tl.arange(0, FIELDS)[None, :]
    fields = tl.where(field == 0, first, tl.where(field == 1, fault, tl.where(field == 2, value, limit)))
    tl.store(rows + field, fields.to(tl.int64), mask)


@triton.jit
def _set_flags(
    flags: tl.tensor, mirror: tl.tensor, row: tl.tensor, fault: tl.tensor, value: tl.tensor, limit: tl.tensor
) -> None:
    faulty = (fault != 0) & (row >= 0)
    count = tl.load(flags + row * FIELDS, faulty, other=0) + 1
    # Every thread must have the old count before one writes the new.
    tl.debug_barrier()
    _write_fields(flags + row * FIELDS, faulty, count, fault, value, limit)
    _write_fields(mirror + row * FIELDS, faulty, count, fault, value, limit)


@triton.jit
def _flag(
    flags: tl.tensor, mirror: tl.tensor, row: tl.tensor, fault: tl.tensor, value: tl.tensor, limit: tl.tensor
) -> None:
    _set_flags(flags, mirror, tl.zeros((1, 1), tl.int32) + row, fault, value, limit)


@triton.jit
def _check_headers(
    headers: tl.tensor,
    stride: tl.tensor,
    mark: tl.tensor,
    flags: tl.tensor,
    mirror: tl.tensor,
    ranks: tl.tensor,
    RANK_BLOCK: tl.constexpr,
) -> None:
    rank = tl.arange(0, RANK_BLOCK)[:, None]
    header, present = headers + rank.to(tl.int64) * stride, rank < ranks
    fault = tl.load(header + 1, present, other=0)
    fault = tl.where(present & (tl.load(header, present, other=0) != mark) & (fault != REFUSED), OTHER_SHAPE, fault)
    _set_flags(flags, mirror, rank, fault, tl.load(header + 2, present, other=0), tl.load(header + 3, present, other=0))


@triton.jit
def _stray(ids: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """An id that is neither -1 nor below `limit`, or else -1."""
    least = tl.full((1024,), -1, tl.int64)
    most = tl.full((1024,), -1, tl.int64)
    for start in range(0, count, 1024):
        index = start + tl.arange(0, 1024)
        found = tl.load(ids + index, index < count, other=-1)
        least = tl.minimum(least, found)
        most = tl.maximum(most, found)
    largest = tl.max(most, 0)
    return tl.where(largest >= limit, largest, tl.min(least, 0))


@triton.jit
def _first_expert(rank: tl.tensor, experts: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return rank * (experts // RANKS) + tl.minimum(rank, experts % RANKS)


@triton.jit
def _owner(ids: tl.tensor, experts: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    share = experts // RANKS
    extra = experts % RANKS
    return tl.where(ids < extra * (share + 1), ids // (share + 1), (ids - extra) // tl.maximum(share, 1))


@triton.jit
def _load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, other=0)
    if pointers.dtype.element_ty == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _store_floats(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(pointers, tl.where((bits & 0x7FFFFFFF) > INFINITY, 0x7FC0, nearest_even).to(tl.int16), mask)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def _cast_to_fp8(values: tl.tensor, ROUND_SCALE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The E4M3 bytes of [groups, 128] values, and the bits of each group's scale."""
    bits = values.to(tl.int32, bitcast=True)
    finite = (bits & 0x7FFFFFFF) < INFINITY
    sizes = tl.where(finite, bits & 0x7FFFFFFF, 0).to(tl.float32, bitcast=True)
    amax = tl.maximum(tl.max(sizes, 1), 1e-4)
    largest = tl.full(amax.shape, 448.0, tl.float32)
    scales = tl.math.div_rn(amax, largest).to(tl.int32, bitcast=True)
    if ROUND_SCALE:
        scales = (scales + 0x7FFFFF) & INFINITY
        factors = ((254 << 23) - scales).to(tl.float32, bitcast=True)
    else:
        factors = tl.math.div_rn(largest, amax)
    scaled = sizes * factors[:, None]
    wide = scaled.to(tl.int32, bitcast=True)
    # Rounds to 3 bits of mantissa, to the nearest even, and changes the exponent's bias from 127 to 7.
    normal = ((wide + 0x7FFFF + ((wide >> 20) & 1)) >> 20) - (120 << 3)
    # The last bit of 2^14 is worth 2^-9, as that of a subnormal is, so the addition does the rounding.
    subnormal = (scaled + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(finite, tl.where(scaled < 0.015625, subnormal, normal), 0x7F)
    return (codes | ((bits >> 24) & 0x80)).to(tl.uint8), scales


@triton.jit(do_not_specialize=["tokens", "experts"])
def count(
    ids: tl.tensor,
    hosts: tl.tensor,
    per_rank: tl.tensor,
    per_host: tl.tensor,
    per_expert: tl.tensor,
    in_rank: tl.tensor,
    flags: tl.tensor,
    mirror: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    RANKS: tl.constexpr,
    OWN_FLAG: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> None:
    """One program for each expert, then each rank, then each host. So no count needs clearing, or an atomic."""
    program = tl.program_id(0)
    rank = program - experts
    host = rank - RANKS
    slot = tl.arange(0, SLOT_BLOCK)[None, :]
    total = tl.zeros((TOKEN_BLOCK,), tl.int32)
    for start in range(0, tokens, TOKEN_BLOCK):
        token = (start + tl.arange(0, TOKEN_BLOCK)).to(tl.int64)
        chosen = tl.load(ids + token[:, None] * TOP_K + slot, (token[:, None] < tokens) & (slot < TOP_K), other=-1)
        if rank < 0:
            total += tl.sum((chosen == program).to(tl.int32), 1)
        else:
            real = (chosen >= 0) & (chosen < experts)
            owner = _owner(tl.where(real, chosen, 0).to(tl.int32), experts, RANKS)
            if host < 0:
                wanted = tl.max((real & (owner == rank)).to(tl.int32), 1)
                tl.store(in_rank + token * RANKS + rank, wanted.to(tl.uint8), token < tokens)
                total += wanted
            elif hosts is not None:
                total += tl.max((tl.load(hosts + owner, real, other=-1) == host).to(tl.int32), 1)
    found = tl.sum(total, 0)
    if rank < 0:
        tl.store(per_expert + program, found)
    elif host < 0:
        tl.store(per_rank + rank, found)
    elif hosts is not None:
        tl.store(per_host + host, found)
    if program == 0:
        stray = _stray(ids, tokens * TOP_K, experts)
        _flag(flags, mirror, OWN_FLAG, tl.where(stray != -1, NO_SUCH_EXPERT, 0), stray, experts)


@triton.jit(do_not_specialize=["tokens", "cap", "experts", "rank", "mark"])
def pack(
    x: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    kept_ids: tl.tensor,
    positions: tl.tensor,
    out_data: tl.tensor,
    out_scales: tl.tensor,
    out_labels: tl.tensor,
    headers: tl.tensor,
    tokens: tl.tensor,
    cap: tl.tensor,
    experts: tl.tensor,
    rank: tl.tensor,
    mark: tl.tensor,
    WIDTH: tl.constexpr,
    PACKS: tl.constexpr,
    RECORD_BYTES: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    CAST: tl.constexpr,
    ROUND_SCALE: tl.constexpr,
    UE8M0: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    PACK_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
) -> None:
    """One program for each token and run of columns. With headers there is one for each record, used or not."""
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    slot = tl.arange(0, SLOT_BLOCK)
    in_batch = (slot < TOP_K) & (token < tokens)
    chosen = tl.load(ids + token * TOP_K + slot, in_batch, other=-1)
    target = tl.arange(0, RANK_BLOCK)
    present = target < RANKS
    first = _first_expert(target, experts, RANKS)[:, None]
    end = _first_expert(target + 1, experts, RANKS)[:, None]
    local = present[:, None] & (chosen[None, :] >= first) & (chosen[None, :] < end)
    wanted = tl.max(local.to(tl.int32), 1) > 0
    if headers is not None:
        record = target.to(tl.int64) * (cap + 1) + token
        labelled = present
    else:
        record = tl.load(positions + token * RANKS + target, wanted, other=0).to(tl.int64)
        labelled = wanted
    sent_to = tl.where(wanted, record, -1)

    if token < tokens:
        group = part * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)
        column = group[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        if CAST:
            values, factors = _cast_to_fp8(_load_floats(x + token * WIDTH + column, column < WIDTH), ROUND_SCALE)
        else:
            values = tl.load(x + token * WIDTH + column, column < WIDTH)
        for each in range(RANKS):
            position = tl.max(tl.where(target == each, sent_to, -1), 0)
            if position >= 0:
                tl.store(out_data + position * RECORD_BYTES + column, values, column < WIDTH)
                if UE8M0:
                    exponents = tl.where(group * CHANNELS < WIDTH, factors >> 23, 0).to(tl.uint8)
                    tl.store(out_scales + position * RECORD_BYTES + group, exponents, group < 4 * PACKS)
                elif CAST:
                    tl.store(out_scales + position * (RECORD_BYTES // 4) + group, factors, group < PACKS)

    if part == 0:
        words = record * (RECORD_BYTES // 4)
        tl.store(out_labels + words + SOURCE, tl.where(wanted, rank, 0), labelled)
        tl.store(out_labels + words + TOKEN, tl.where(wanted, token, 0).to(tl.int32), labelled)
        labels = out_labels + words[:, None] + IDS + slot[None, :]
        mask = labelled[:, None] & (slot[None, :] < TOP_K)
        tl.store(labels, tl.where(local, chosen[None, :] - first + 1, 0).to(tl.int32), mask)
        if weights is not None:
            gates = tl.load(weights + token * TOP_K + slot, in_batch, other=0)
            tl.store(labels + TOP_K, tl.where(local, gates[None, :], 0), mask)
        if scales is not None:
            index = tl.arange(0, PACK_BLOCK)[None, :]
            given = tl.load(scales + token * PACKS + index, (index < PACKS) & (token < tokens))
            tl.store(out_scales + words[:, None] + index, given, wanted[:, None] & (index < PACKS))
        if kept_ids is not None:
            tl.store(kept_ids + token * TOP_K + slot, chosen, in_batch)
        if headers is not None:
            tl.store(positions + token * RANKS + target, sent_to.to(tl.int32), present & (token < tokens))
            if token == cap:
                stray = _stray(ids, tokens * TOP_K, experts)
                header = headers + (record - cap)[:, None] * (RECORD_BYTES // 8)
                _write_fields(header, present[:, None], mark, tl.where(stray != -1, NO_SUCH_EXPERT, 0), stray, experts)


@triton.jit
def _match(
    labels: tl.tensor,
    record: tl.tensor,
    end: tl.tensor,
    group: tl.tensor,
    experts: tl.tensor,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    REPEATS: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which slots name a local expert, which of those are the group's, and how many rows each record takes in it."""
    slot = tl.arange(0, SLOT_BLOCK)[None, :]
    ids = tl.load(labels + record[:, None] * STRIDE + IDS + slot, (record[:, None] < end) & (slot < TOP_K), other=0)
    real = (ids > 0) & (ids <= experts)
    if BY_TOKEN:
        hits = real.to(tl.int32)
    else:
        hits = (real & (ids == group + 1)).to(tl.int32)
    if REPEATS:
        taken = tl.sum(hits, 1)
    else:
        taken = tl.max(hits, 1)
    return real, hits, taken


@triton.jit(do_not_specialize=["length", "experts", "limit", "header_stride", "mark"])
def place(
    labels: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    src_info: tl.tensor,
    layout_range: tl.tensor,
    flags: tl.tensor,
    mirror: tl.tensor,
    headers: tl.tensor,
    header_stride: tl.tensor,
    mark: tl.tensor,
    length: tl.tensor,
    experts: tl.tensor,
    limit: tl.tensor,
    STRIDE: tl.constexpr,
    TOTALS_STRIDE: tl.constexpr,
    SOURCES: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    REPEATS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    RECORD_BLOCK: tl.constexpr,
) -> None:
    """One program for each group and source. It counts the earlier sources' rows itself, so the order is fixed."""
    group = tl.program_id(0)
    source = tl.program_id(1)
    begin = source * length
    end = begin + length
    earlier = tl.zeros((RECORD_BLOCK,), tl.int32)
    for start in range(0, begin, RECORD_BLOCK):
        record = (start + tl.arange(0, RECORD_BLOCK)).to(tl.int64)
        earlier += _match(labels, record, begin, group, experts, STRIDE, TOP_K, BY_TOKEN, REPEATS, SLOT_BLOCK)[2]
    before = tl.sum(earlier, 0)
    if REPEATS:
        base = tl.load(starts + group, group < experts, other=0).to(tl.int32)
    else:
        base = group * (limit // tl.num_programs(0))

    filled = before
    slot = tl.arange(0, SLOT_BLOCK)[None, :]
    for start in range(begin, end, RECORD_BLOCK):
        record = (start + tl.arange(0, RECORD_BLOCK)).to(tl.int64)
        real, hits, taken = _match(labels, record, end, group, experts, STRIDE, TOP_K, BY_TOKEN, REPEATS, SLOT_BLOCK)
        row = base + filled + tl.cumsum(taken, 0) - taken
        placed = (taken > 0) & (row < limit)
        if BY_TOKEN:
            tl.store(rows + record, tl.where(placed, row, -1), record < end)
        else:
            each = row[:, None] + tl.zeros_like(hits)
            if REPEATS:
                each += tl.cumsum(hits, 1) - hits
            # The first group also answers for the slots that are in none.
            ours = (hits > 0) | ((group == 0) & ~real & (record[:, None] < end) & (slot < TOP_K))
            tl.store(rows + record[:, None] * TOP_K + slot, tl.where(real & (each < limit), each, -1), ours)
        if src_info is not None:
            tl.store(src_info + row, tl.load(labels + record * STRIDE + TOKEN, placed), placed)
        filled += tl.sum(taken, 0)

    if layout_range is not None:
        span = (before.to(tl.int64) << 32) | (filled - before).to(tl.int64)
        tl.store(layout_range + group * SOURCES + source, span, group < experts)
    if source == SOURCES - 1:
        if counts is not None:
            tl.store(counts + group, filled, group < experts)
        if totals is not None:
            tl.atomic_add(totals + group * TOTALS_STRIDE, filled.to(totals.dtype.element_ty), group < experts)
        if BY_TOKEN:
            _flag(flags, mirror, RANKS, tl.where(filled > limit, TOO_MANY_TOKENS, 0), filled, limit)
    if headers is not None:
        if (group == 0) & (source == 0):
            _check_headers(headers, header_stride, mark, flags, mirror, RANKS, RANK_BLOCK)


@triton.jit(do_not_specialize=["sources", "limit", "group_rows", "group_stride", "row_stride", "pack_stride"])
def spread(
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    out_data: tl.tensor,
    out_scales: tl.tensor,
    sources: tl.tensor,
    limit: tl.tensor,
    group_rows: tl.tensor,
    group_stride: tl.tensor,
    row_stride: tl.tensor,
    pack_stride: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PACKS: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    PACK_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Each program reads a tile once, and only if it goes somewhere."""
    source = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    slots = tl.arange(0, SLOT_BLOCK)[None, :]
    used = tl.max(tl.load(rows + source * SLOTS + slots, (source < sources) & (slots < SLOTS), other=-1), 1) >= 0
    if tl.max(used.to(tl.int32), 0) > 0:
        values = tl.load(data + source * STRIDE + column, used[:, None] & (column < WIDTH))
        if scales is not None:
            index = tl.arange(0, PACK_BLOCK)[None, :]
            scaled = (index < PACKS) & (tl.program_id(1) == 0)
            factors = tl.load(scales + source * SCALES_STRIDE + index, used[:, None] & scaled)
        for slot in range(SLOTS):
            row = tl.load(rows + source * SLOTS + slot, source < sources, other=-1)
            real = (row >= 0) & (row < limit)
            tl.store(out_data + row.to(tl.int64) * OUT_STRIDE + column, values, real & (column < WIDTH))
            if scales is not None:
                offset = (row // group_rows).to(tl.int64) * group_stride + (row % group_rows).to(tl.int64) * row_stride
                tl.store(out_scales + offset + index.to(tl.int64) * pack_stride, factors, real & scaled)


@triton.jit(do_not_specialize=["tokens", "cap", "mark", "limit"])
def pack_weights(
    ids: tl.tensor,
    dispatched: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    headers: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    copies: tl.tensor,
    out_rows: tl.tensor,
    tokens: tl.tensor,
    cap: tl.tensor,
    mark: tl.tensor,
    limit: tl.tensor,
    RECORD_BYTES: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_ENTRY: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """One program for each rank's weights. Then, if rows are to be kept, one for each record and run of columns."""
    program = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    if (program < RANKS) & (part == 0):
        first = program * (cap + 1)
        faults = tl.zeros((1024,), tl.int32)
        for start in range(0, tokens * TOP_K, 1024):
            index = start + tl.arange(0, 1024)
            mask = index < tokens * TOP_K
            chosen = tl.load(ids + index, mask, other=-1)
            changed = chosen != tl.load(dispatched + index, mask, other=-1)
            faults = tl.where(changed & (chosen != -1), CHANGED_EXPERTS, faults)
            gates = tl.where(changed, 0.0, tl.load(weights + index, mask, other=0))
            tl.store(out + (first + index // TOP_K) * (RECORD_BYTES // 4) + index % TOP_K, gates, mask)
        one = tl.zeros((1, 1), tl.int32)
        _write_fields(headers + first * (RECORD_BYTES // 8) + one, one == 0, mark, tl.max(faults, 0), one, one)
    if x is not None:
        if program >= RANKS:
            column = part * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)
            for slot in range(TOP_K):
                entry = (program - RANKS) * TOP_K + slot
                row = tl.load(rows + entry).to(tl.int64)
                real = (row >= 0) & (row < limit)
                kept = entry if BY_ENTRY else row
                tl.store(out_rows + entry, tl.where(real, kept, -1).to(tl.int32), part == 0)
                if real:
                    values = tl.load(x + row * WIDTH + column, column < WIDTH)
                    tl.store(copies + kept * WIDTH + column, values, column < WIDTH)


@triton.jit(do_not_specialize=["sums", "limit", "header_stride", "mark"])
def sum_rows(
    x: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    second_bias: tl.tensor,
    out: tl.tensor,
    flags: tl.tensor,
    mirror: tl.tensor,
    headers: tl.tensor,
    header_stride: tl.tensor,
    mark: tl.tensor,
    sums: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    index = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    inside = (index < sums) & (column < WIDTH)
    total = tl.zeros((ROW_BLOCK, COLUMN_BLOCK), tl.float32)
    for slot in range(SLOTS):
        row = tl.load(rows + index * SLOTS + slot, index < sums, other=-1)
        real = (row >= 0) & (row < limit)
        pointers = x + row.to(tl.int64) * STRIDE + column
        if weights is not None:
            weight = tl.load(weights + index * WEIGHTS_STRIDE + slot, real, other=0)
            total += _load_floats(pointers, real & (weight != 0) & inside) * weight
        else:
            total += _load_floats(pointers, real & inside)
    if bias is not None:
        total += _load_floats(bias + index * WIDTH + column, inside)
    if second_bias is not None:
        total += _load_floats(second_bias + index * WIDTH + column, inside)
    _store_floats(out + index * OUT_STRIDE + column, total, inside)
    if headers is not None:
        if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
            _check_headers(headers, header_stride, mark, flags, mirror, RANKS, RANK_BLOCK)


@triton.jit(do_not_specialize=["wanted"])
def gather(
    addresses: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    flags: tl.tensor,
    mirror: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    OWN_FLAG: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    index = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)).to(tl.int64)
    column = tl.program_id(1) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    total = tl.load(starts + RANKS)
    row = tl.load(rows + index, index < wanted, other=-1)
    real = (row >= 0) & (row < total)
    rank = tl.arange(0, RANK_BLOCK)[None, :]
    ends = tl.load(starts + 1 + rank, rank < RANKS, other=0)
    owner = tl.sum(((rank < RANKS) & (ends <= row[:, None])).to(tl.int32), 1)
    shard = tl.load(addresses + owner, real, other=0).to(out.dtype)
    first = shard + (row - tl.load(starts + owner, real, other=0)) * WIDTH
    values = tl.load(first[:, None] + column, real[:, None] & (column < WIDTH), other=0)
    tl.store(out + index[:, None] * WIDTH + column, values, (index[:, None] < wanted) & (column < WIDTH))
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        stray = _stray(rows, wanted, total)
        _flag(flags, mirror, OWN_FLAG, tl.where(stray != -1, NO_SUCH_ROW, 0), stray, total)
