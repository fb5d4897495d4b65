"""Dispatch and combine match a dense reference, over shared memory, TCP and the group's own all-to-all."""

import sys
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import over_every_path, run, world
from reference import Case, check_ep_buffer, check_high_throughput, check_low_latency, run_slots, same

from pyrosome.ep import Buffer, EPBuffer, per_token_cast_back, per_token_cast_to_fp8


def check(rank, cases, group=None):
    buffer, ep_buffer = Buffer(group or world()), EPBuffer(group or world())
    for case in cases:
        try:
            check_high_throughput(buffer, case)
            check_low_latency(buffer, case)
            check_ep_buffer(ep_buffer, case)
        except Exception as error:
            raise AssertionError(case) from error
    return buffer.links()


def check_random_cases(rank):
    for size in range(1, 9):
        # The last ranks, so that a rank in the group is not its rank in the world.
        group = dist.new_group(range(8 - size, 8))
        if rank >= 8 - size:
            check(rank, [Case.random(size * 6 + seed, size) for seed in range(6 if size < 5 else 4)], group)


@over_every_path
def test_random_cases_on_1_to_8_ranks(transport):
    run(check_random_cases, 8, transport)


@over_every_path
def test_ranks_without_tokens_and_the_transport_is_reported(transport):
    cases = [Case(tokens, hidden=256, fp8=fp8) for tokens, fp8 in product([[0, 5, 0, 1], [0] * 4], [False, True])]
    for rank, links in enumerate(run(check, 4, transport, cases)):
        assert [link[:2] for link in links] == [(peer, transport) for peer in range(4) if peer != rank]


@over_every_path
def test_any_hidden_size_and_top_k(transport):
    shapes = enumerate(product([96, 2880, 3584], [1, 12, 16], [False, True]))
    run(check, 2, transport, [Case([3, 2], hidden, 16, top_k, fp8, seed=seed) for seed, (hidden, top_k, fp8) in shapes])


@over_every_path
def test_ten_experts_on_three_ranks_with_masked_and_repeated_slots(transport):
    cases = [Case([12, 9, 11], experts=10, top_k=4, routing=routing) for routing in ("random", "holes", "repeats")]
    masked = torch.cat(cases[1].ids) == -1
    assert masked.all(1).any() and (masked.any(1) & ~masked.all(1)).any()
    run(check, 3, transport, cases)


def count_by_host(rank):
    with mock.patch("socket.gethostname", lambda: "aba"[rank]):
        buffer = Buffer(world())
    assert buffer.get_physical_domain_size() == (2, [2, 1, 2][rank])
    assert buffer.get_dispatch_layout(torch.tensor([[0, 2], [1, 2], [-1, -1], [0, 0]]), 3)[1].tolist() == [3, 1]


def test_a_token_counts_once_per_host():
    run(count_by_host, 3, "torch")


def name_one_expert_twice(rank):
    buffer, x, ids = Buffer(world()), torch.full((4, 8), rank + 1.0).bfloat16(), torch.tensor([[3, 3]] * 4)
    recv_x, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 4, use_fp8=False)
    assert counts.tolist() == [0, 8 * rank]
    same(buffer.low_latency_combine(recv_x, ids, torch.ones(4, 2), handle)[0], 2 * x)


@over_every_path
def test_a_repeated_expert_counts_twice_even_when_its_slots_are_full(transport):
    run(name_one_expert_twice, 2, transport)


def use_low_latency_options(rank):
    buffer, case = Buffer(world()), Case([6, 5], top_k=3)
    x, ids, weights = case.x[rank], case.ids[rank], case.weights[rank]
    recv_x, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, case.cap, case.experts, use_fp8=False)
    y, expected = run_slots(case, rank, recv_x, counts), case.combined(rank, weighted=True)

    buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
    same(buffer.low_latency_combine(torch.zeros_like(y), ids, weights, handle, zero_copy=True)[0], expected)

    strided = torch.zeros(case.hidden, len(x), dtype=x.dtype).t()
    assert buffer.low_latency_combine(y, ids, weights, handle, use_logfmt=True, out=strided)[0] is strided
    same(strided, expected)

    dropped = ids.masked_fill(ids == 5, -1)
    same(buffer.low_latency_combine(y, dropped, weights, handle)[0], case.combined(rank, True, without=[5]))

    same(buffer.low_latency_combine(y, ids, weights, handle, out=y[0, : len(x)])[0], expected)


@over_every_path
def test_low_latency_combine_options(transport):
    run(use_low_latency_options, 2, transport)


def round_once(rank):
    """Rank 0's rows add up to 257, which BF16 rounds to 256; rank 1 adds -256."""
    results = []
    for multiple in True, False:
        buffer = EPBuffer(world(), num_max_tokens_per_rank=1, allow_multiple_reduction=multiple)
        x, ids = torch.ones(1, 4).bfloat16(), torch.tensor([[0, 1, 2]])
        recv_x, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=4, do_expand=True)
        gains = torch.tensor([[256, 256, 1, 1], [-256, -256]][rank])
        results.append(buffer.combine(recv_x * gains[:, None], handle)[0][0, 0].item())
    return results


@over_every_path
def test_a_single_reduction_rounds_only_at_the_source(transport):
    assert run(round_once, 2, transport)[1] == [0, 1]


def cast_in_dispatch(rank):
    torch.manual_seed(0)
    x = (torch.randn(64, 1000) * torch.logspace(-8, 8, 64)[:, None]).bfloat16()
    x[3] = 0
    x[4, 5], x[4, 200], x[5, 0], x[6, :128] = torch.inf, -torch.inf, torch.nan, torch.inf
    buffer = Buffer(world())
    for scaling in {}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}:
        (data, scales), *_ = buffer.low_latency_dispatch(x, torch.zeros(64, 1, dtype=torch.int64), 64, 1, **scaling)
        for found, expected in zip((data[0], scales[0]), per_token_cast_to_fp8(x, **scaling), strict=True):
            same(found, expected)


def test_the_native_cast_gives_the_bits_of_pytorchs():
    run(cast_in_dispatch, 1, "auto")


def test_fp8_scales():
    x = torch.zeros(1, 300)
    x[0, 0], x[0, 128] = 896, -449
    data, scales = per_token_cast_to_fp8(x)
    assert scales.tolist() == [pytest.approx([2, 449 / 448, 1e-4 / 448])]
    assert data.float()[0, [0, 128]].tolist() == [448, -448]
    assert per_token_cast_to_fp8(x, round_scale=True)[1].tolist() == [[2, 2, 2**-22]]
    data, packed = per_token_cast_to_fp8(x, round_scale=True, use_ue8m0=True)
    assert packed.view(torch.uint8).tolist() == [[128, 128, 105, 0]]
    assert per_token_cast_back(data, packed)[0, [0, 128, 256]].tolist() == [896, -448, 0]


@pytest.mark.parametrize("scaling", [{}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}])
def test_fp8_keeps_the_neighbours_of_a_value_that_is_not_finite(scaling):
    x = torch.tensor([[torch.inf, 896, -2], [-torch.inf, 896, -2], [torch.nan, 896, -2]])
    back = per_token_cast_back(*per_token_cast_to_fp8(x, **scaling))
    assert back[:, 0].isnan().all()
    assert back[:, 1:].tolist() == [[896, -2]] * 3


def train_one_step(rank):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from moe import MoE

    torch.manual_seed(0)
    tokens, hidden, experts, top_k = [9, 0, 14], 16, 10, 3
    # A world of one, which only builds the parameters.
    whole = MoE(type("Alone", (), {"rank": 0, "group_size": 1}), hidden, experts, top_k)
    x, pull = torch.randn(sum(tokens), hidden, requires_grad=True), torch.randn(sum(tokens), hidden)
    weights, ids = whole.router(x).softmax(-1).topk(top_k)
    every = torch.stack([expert(x) for expert in whole.experts], 1)
    expected = (every.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)
    expected.backward(pull)

    layer, own = MoE(Buffer(world()), hidden, experts, top_k), Case(tokens, experts=experts).own(rank)
    pairs = [(layer.router, whole.router), *zip(layer.experts, (whole.experts[expert] for expert in own), strict=True)]
    for ours, theirs in pairs:
        ours.load_state_dict(theirs.state_dict())
    mine = x.detach().split(tokens)[rank].requires_grad_()
    y = layer(mine)
    y.backward(pull.split(tokens)[rank])
    dist.all_reduce(layer.router.weight.grad)

    torch.testing.assert_close(y, expected.split(tokens)[rank])
    torch.testing.assert_close(mine.grad, x.grad.split(tokens)[rank])
    for ours, theirs in pairs:
        torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])


@over_every_path
def test_a_moe_layer_has_the_outputs_and_gradients_of_a_single_process(transport):
    run(train_one_step, 3, transport)
