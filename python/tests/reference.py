"""Dense references in plain loops, and checks of each mode against them.

Every rank builds all ranks' inputs from one seed. Values are small integers, so sums are exact in any order.
"""

import random
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from pyrosome.ep import per_token_cast_back, per_token_cast_to_fp8


def same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.element_size() == 1:
        found, expected = found.view(torch.uint8), expected.view(torch.uint8)
    assert torch.equal(found, expected), f"{found} != {expected}"


def aligned(count, alignment):
    return -(-count // alignment) * alignment


def gain(expert):
    """What an expert multiplies its input by."""
    return expert % 3 + 1


@dataclass(eq=False)
class Case:
    tokens: list
    hidden: int = 32
    experts: int = 8
    top_k: int = 2
    fp8: bool = False
    routing: str = "random"
    alignment: int = 1
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0
    device: str = "cpu"

    @staticmethod
    def random(seed, ranks):
        choose = random.Random(seed * 100 + ranks).choice
        return Case(
            tokens=[choose([0, 0, 1, 2, 7, 19]) for _ in range(ranks)],
            hidden=choose([1, 7, 96, 128, 129, 520]),
            experts=choose([1, 3, 10, 4 * ranks]),
            top_k=choose([1, 2, 5, 16]),
            fp8=choose([False, True]),
            routing=["random", "holes", "one expert", "repeats"][seed % 4],
            alignment=choose([1, 4, 5]),
            dtype=choose([torch.bfloat16, torch.bfloat16, torch.float32]),
            seed=seed,
        )

    @property
    def cap(self):
        return max(1, *self.tokens)

    def _draw(self, salt, low, high, columns):
        generator = torch.Generator().manual_seed(self.seed * 10 + salt)
        values = torch.randint(low, high, (sum(self.tokens), columns), generator=generator)
        return values.to(self.device).split(self.tokens)

    def table(self, rows, columns, dtype=torch.int64):
        return torch.tensor(rows, dtype=dtype, device=self.device).view(-1, columns)

    @cached_property
    def x(self):
        return [part.to(self.dtype) for part in self._draw(0, -4, 5, self.hidden)]

    @cached_property
    def weights(self):
        return [part / 2 for part in self._draw(1, 0, 5, self.top_k)]

    @cached_property
    def ids(self):
        chance = random.Random(self.seed)

        def token():
            if self.routing == "repeats":
                return chance.choices(range(self.experts), k=self.top_k)
            chosen = [self.experts - 1]
            if self.routing != "one expert":
                chosen = chance.sample(range(self.experts), min(self.top_k, self.experts))
            if self.routing == "holes":
                kept = chance.choice([0, 0.5, 0.5, 1])
                chosen = [expert if chance.random() < kept else -1 for expert in chosen]
            return chosen + [-1] * (self.top_k - len(chosen))

        parts = [[token() for _ in range(count)] for count in self.tokens]
        return [self.table(part, self.top_k) for part in parts]

    @cache  # noqa: B019
    def own(self, rank):
        return torch.arange(self.experts).tensor_split(len(self.tokens))[rank].tolist()

    @cache  # noqa: B019
    def arrivals(self, rank):
        """(source, token, local ids) of each token that reaches `rank`."""
        own = self.own(rank)
        return [
            (source, token, [own.index(expert) if expert in own else -1 for expert in row])
            for source, ids in enumerate(self.ids)
            for token, row in enumerate(ids.tolist())
            if set(row) & set(own)
        ]

    @cache  # noqa: B019
    def local_ids(self, rank):
        return self.table([ids for *_, ids in self.arrivals(rank)], self.top_k)

    def counts(self, rank):
        return [int((self.local_ids(rank) == local).sum()) for local in range(len(self.own(rank)))]

    def sent(self, **scaling):
        """Each rank's tokens as they travel."""
        return [per_token_cast_to_fp8(x, **scaling) if self.fp8 else x for x in self.x]

    def combined(self, rank, weighted=False, without=()):
        total = torch.zeros(self.tokens[rank], self.hidden, device=self.device)
        for token, row in enumerate(self.ids[rank].tolist()):
            for slot, expert in enumerate(row):
                if expert != -1 and expert not in without:
                    weight = self.weights[rank][token, slot] if weighted else 1
                    total[token] += self.x[rank][token].float() * gain(expert) * weight
        return total.to(self.dtype)

    def run_experts(self, rank, recv_x, local_ids):
        """The unweighted sum of each received token's local experts."""
        gains = torch.tensor([gain(expert) for expert in self.own(rank)] + [0], device=self.device)
        return (self.values(recv_x) * gains[local_ids].sum(1, keepdim=True)).to(self.dtype)

    def values(self, recv_x):
        """FP8 is close enough to the integers for rounding to restore them."""
        return per_token_cast_back(*recv_x).round().to(self.dtype) if self.fp8 else recv_x


def pick(per_rank, origins):
    """The rows that (source, token, ...) name."""
    if isinstance(per_rank[0], tuple):
        return tuple(pick(part, origins) for part in zip(*per_rank, strict=True))
    return torch.cat([per_rank[0][:0]] + [per_rank[source][token : token + 1] for source, token, *_ in origins])


def part(tokens, index):
    return tuple(one[index] for one in tokens) if isinstance(tokens, tuple) else tokens[index]


def same_tokens(found, expected):
    assert isinstance(found, tuple) == isinstance(expected, tuple)
    for pair in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
        same(*pair)


def dispatch(buffer, x, ids, weights, experts, **options):
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    return buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, ids, weights, **options)


def check_high_throughput(buffer, case):
    rank, ranks = buffer.rank, range(buffer.group_size)
    ids, weights, sent, arrivals = case.ids[rank], case.weights[rank], case.sent(), case.arrivals(rank)
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, case.experts)
    wanted = [[bool(set(row) & set(case.own(other))) for other in ranks] for row in ids.tolist()]
    same(in_rank, case.table(wanted, len(ranks), torch.bool))
    same(per_rank, in_rank.sum(0).int())
    same(per_expert, torch.stack([(ids == expert).sum() for expert in range(case.experts)]).int())
    hosts, _ = buffer.get_physical_domain_size()
    assert per_host is None if hosts == 1 else per_host.shape == (hosts,)
    if hosts == len(ranks) > 1:
        same(per_host, per_rank)

    layout = (per_rank, per_host, in_rank, per_expert)
    recv_x, recv_ids, recv_weights, counts, handle, _ = buffer.dispatch(
        sent[rank], None, *layout, ids, weights, case.alignment
    )
    same_tokens(recv_x, pick(sent, arrivals))
    same(recv_ids, case.local_ids(rank))
    same(recv_weights, pick(case.weights, arrivals) * (recv_ids >= 0))
    assert counts == [aligned(count, case.alignment) for count in case.counts(rank)]

    bias = (case.x[rank], -2 * case.x[rank])
    y, returned, _ = buffer.combine(case.run_experts(rank, recv_x, recv_ids), handle, recv_weights, bias)
    same(y, case.combined(rank) - case.x[rank])
    same(returned, weights * (ids >= 0))

    replayed, *nothing, _ = buffer.dispatch(weights, handle)
    same(replayed, pick(case.weights, arrivals))
    assert nothing == [None] * 4

    again, no_ids, no_weights, same_counts, _, _ = buffer.dispatch(
        sent[rank], None, *layout, None, None, case.alignment
    )
    same_tokens(again, recv_x)
    assert (no_ids, no_weights, same_counts) == (None, None, counts)

    worst = sum(case.tokens) + 2
    padded, padded_ids, _, counts, handle, _ = buffer.dispatch(sent[rank], None, *layout, ids.int(), None, 1, worst)
    same_tokens(part(padded, slice(len(arrivals))), recv_x)
    same(padded_ids, torch.cat([recv_ids, recv_ids.new_full((worst - len(arrivals), case.top_k), -1)]).int())
    assert counts == []
    y, returned, _ = buffer.combine(case.run_experts(rank, padded, padded_ids), handle)
    same(y, case.combined(rank))
    assert returned is None


def run_slots(case, rank, recv_x, counts):
    """The experts' outputs, with NaN in each row that a combine must not read."""
    y = torch.full((recv_x[0] if case.fp8 else recv_x).shape, torch.nan, dtype=case.dtype, device=case.device)
    for local, (expert, count) in enumerate(zip(case.own(rank), counts.tolist(), strict=True)):
        y[local, :count] = case.values(part(recv_x, (local, slice(count)))) * gain(expert)
    return y


def check_low_latency(buffer, case, without=()):
    """`without` lists the masked ranks."""
    rank, ranks = buffer.rank, buffer.group_size
    ids, own, hooked = case.ids[rank], case.own(rank), case.seed % 2 == 0
    scaling = [{}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}][case.seed % 3]
    sent, totals = case.sent(**scaling), ids.new_ones(len(own), dtype=torch.int32)
    recv_x, counts, handle, _, hook = buffer.low_latency_dispatch(
        case.x[rank], ids, case.cap, case.experts, totals, use_fp8=case.fp8, return_recv_hook=hooked, **scaling
    )
    assert (hook is not None) == hooked
    if hooked:
        hook()
    src_info, layout_range, *sizes = handle
    assert sizes == [case.cap, case.hidden, case.experts]
    assert (recv_x[0] if case.fp8 else recv_x).shape == (len(own), ranks * case.cap, case.hidden)
    assert not case.fp8 or recv_x[1].mT.is_contiguous()
    same(totals, counts + 1)
    arrivals = [arrival for arrival in case.arrivals(rank) if arrival[0] not in without]
    for local in range(len(own)):
        origins = [(source, token) for source, token, row in arrivals if local in row]
        assert counts[local] == len(origins)
        same_tokens(part(recv_x, (local, slice(len(origins)))), pick(sent, origins))
        for source, packed in enumerate(layout_range[local].tolist()):
            start, count = divmod(packed, 1 << 32)
            assert src_info[local, start : start + count].tolist() == [t for s, t in origins if s == source]

    y, _, hook = buffer.low_latency_combine(
        run_slots(case, rank, recv_x, counts), ids, case.weights[rank], handle, return_recv_hook=hooked
    )
    if hooked:
        hook()
    same(y, case.combined(rank, weighted=True, without=[expert for lost in without for expert in case.own(lost)]))


def check_ep_buffer(buffer, case):
    for expand in False, True:
        _check_ep_layout(buffer, case, expand, sync=(case.seed + expand) % 2 == 0)


def _check_ep_layout(buffer, case, expand, sync):
    rank, ranks = buffer.rank_idx, buffer.num_ranks
    ids, weights, sent, arrivals = case.ids[rank], case.weights[rank], case.sent(), case.arrivals(rank)
    local_ids, counts, count = case.local_ids(rank), case.counts(rank), len(arrivals)
    totals = ids.new_zeros(len(counts), dtype=torch.int32)
    layout = {"do_expand": expand, "do_zero_padding": expand, "use_tma_aligned_col_major_sf": expand}
    recv_x, recv_ids, recv_weights, handle, _ = buffer.dispatch(
        sent[rank], ids, weights, totals, case.experts, case.cap, case.alignment, do_cpu_sync=sync, **layout
    )
    padded = [aligned(count, case.alignment) for count in counts]
    starts = [sum(padded[:local]) for local in range(len(counts))]
    assert totals.tolist() == handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert handle.num_recv_tokens_per_expert_list == padded
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [
        sum(source <= last for source, *_ in arrivals) for last in range(ranks)
    ]
    ends = [start + size for start, size in zip(starts, counts if expand else padded, strict=True)]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    metadata = handle.recv_src_metadata
    assert metadata.shape == (count if sync else ranks * case.cap, case.top_k + 2)
    assert metadata[:count, 0].tolist() == [source * case.cap + token for source, token, _ in arrivals]

    if expand:
        assert recv_ids is None
        assert len(recv_weights) == sum(padded) if sync else len(recv_weights) >= sum(padded)
        assert not case.fp8 or recv_x[1].stride(0) == 1 and (recv_x[1].stride(1) % 4 == 0 or not len(recv_weights))
        filled = slice(sum(padded))
        gains = weights.new_full((len(recv_weights), 1), torch.nan)
        for local, expert in enumerate(case.own(rank)):
            pairs = [(n, k) for n, (*_, row) in enumerate(arrivals) for k, chosen in enumerate(row) if chosen == local]
            rows, gap = slice(starts[local], ends[local]), slice(ends[local], starts[local] + padded[local])
            assert [metadata[n, 2 + k] for n, k in pairs] == list(range(rows.start, rows.stop))
            same_tokens(part(recv_x, rows), pick(sent, [arrivals[n] for n, _ in pairs]))
            assert recv_weights[rows].tolist() == [pick(case.weights, [arrivals[n]])[0, k] for n, k in pairs]
            assert not case.values(part(recv_x, gap)).any() and not recv_weights[gap].any()
            gains[rows] = gain(expert)
        same(metadata[:count, 2:] < 0, local_ids < 0)
        y = (case.values(recv_x) * gains).to(case.dtype)
    else:
        filled = slice(count)
        assert len(recv_ids) == len(metadata) and (recv_ids[count:] == -1).all()
        same_tokens(part(recv_x, filled), pick(sent, arrivals))
        same(recv_ids[filled], local_ids)
        same(recv_weights[filled], pick(case.weights, arrivals) * (local_ids >= 0))
        y = case.run_experts(rank, recv_x, recv_ids)
    combined, returned, _ = buffer.combine(y, handle, recv_weights, case.x[rank])
    same(combined, case.combined(rank) + case.x[rank])
    same(returned, weights * (ids >= 0))

    for new_weights in None, 2 * weights:
        again, again_ids, again_weights, same_handle, _ = buffer.dispatch(
            sent[rank], topk_weights=new_weights, handle=handle, **layout
        )
        assert same_handle is handle
        same_tokens(part(again, filled), part(recv_x, filled))
        assert again_ids is None if expand else torch.equal(again_ids, recv_ids)
        assert again_weights is None if new_weights is None else torch.equal(again_weights, 2 * recv_weights)
