"""Nothing leaks, and no output's memory is reused while someone can see it."""

import random
import time

import pytest
import torch
from ranks import expect_resources, on_linux, over_native_links, resources, run, world
from reference import dispatch, same

from pyrosome.ep import Buffer, InputError, per_token_cast_back, per_token_cast_to_fp8
from pyrosome.ep.pool import Pool


def without_leaks(rank, rounds, use):
    before = resources()
    forgotten = Buffer(world())
    assert resources() != before
    del forgotten
    for turn in range(rounds):
        buffer = Buffer(world(), explicitly_destroy=True)
        use(rank, buffer, turn)
        buffer.destroy()
    expect_resources(before)


def use_briefly(rank, buffer, turn):
    x, ids = torch.full((3, 8), turn).bfloat16(), torch.tensor([[0, 1]] * 3)
    time.sleep(random.Random(turn * 2 + rank).choice([0, 0, 0.002]))
    recv_x, _, _, _, handle, _ = dispatch(buffer, x, ids, None, 2)
    same(buffer.combine(recv_x, handle)[0], 2 * x)
    time.sleep(random.Random(-turn * 2 - rank).choice([0, 0, 0.005]))


@on_linux
@over_native_links
def test_200_buffers_destroyed_in_any_order(transport):
    run(without_leaks, 2, transport, 200, use_briefly)


def use_at_full_size(rank, buffer, turn):
    tokens, hidden, experts, fp8 = 4096, 7168, 256, turn % 2 == 1
    torch.manual_seed(turn * 2 + rank)
    # Each token is one of 64 rows, which keeps the casts of this test itself short.
    rows, picks = torch.randn(64, hidden).bfloat16(), torch.randint(64, (tokens,))
    data, scales = per_token_cast_to_fp8(rows)
    x, ids = rows[picks], torch.rand(tokens, experts).topk(8).indices

    sent = (data.view(torch.uint8)[picks].view(data.dtype), scales[picks]) if fp8 else x
    recv_x, _, _, _, handle, _ = dispatch(buffer, sent, ids, None, experts)
    y = per_token_cast_back(recv_x[0][:, :128], recv_x[1][:, :1]) if fp8 else recv_x
    copies = (ids < 128).any(1, keepdim=True).int() + (ids >= 128).any(1, keepdim=True)
    expected = per_token_cast_back(data, scales)[picks, :128] if fp8 else x
    same(buffer.combine(y, handle)[0], expected * copies)

    slots, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, tokens, experts, use_fp8=fp8)
    if fp8:
        y = buffer.get_next_low_latency_combine_buffer(handle)
        for local, count in enumerate(counts.tolist()):
            y[local, :count, :128] = per_token_cast_back(slots[0][local, :count, :128], slots[1][local, :count, :1])
    combined = buffer.low_latency_combine(y if fp8 else slots, ids, torch.full((tokens, 8), 0.5), handle)[0]
    same(combined[:, : expected.shape[1]], expected * 4)


@on_linux
@over_native_links
def test_4096_tokens_in_both_modes_and_types_again_and_again(transport):
    run(without_leaks, 2, transport, 4 if transport == "shm" else 2, use_at_full_size)


def keep_outputs(rank):
    buffer, ids = Buffer(world()), torch.zeros(64, 1, dtype=torch.int64)
    kept = [dispatch(buffer, torch.full((64, 4096), float(turn)), ids, None, 1)[0][5] for turn in range(20)]
    buffer.destroy()
    assert [row.unique().tolist() for row in kept] == [[turn] for turn in range(20)]


def test_outputs_outlive_later_calls_and_the_buffer():
    run(keep_outputs, 1, "auto")


def test_freed_outputs_are_reused():
    pool = Pool()
    pool.empty((1000, 1000), torch.uint8).fill_(7)
    assert pool.empty((990, 1000), torch.uint8).eq(7).all()
    pool.release()
    assert pool.empty((990, 1000), torch.uint8).eq(0).all()


def ask_for_too_much(rank):
    buffer, x, ids = Buffer(world()), torch.ones(1, 1 << 18), torch.tensor([[0, 1]])
    with pytest.raises(InputError, match="does not fit in memory"):
        dispatch(buffer, x, ids, None, 2, num_worst_tokens=2**31 - 1)
    buffer.low_latency_dispatch(x, ids, 1, 2, return_recv_hook=True)
    recv_x, _, _, _, handle, _ = dispatch(buffer, x, ids, None, 2)
    same(buffer.combine(recv_x, handle)[0], 2 * x)


@over_native_links
def test_an_output_that_cannot_fit_and_a_forgotten_hook_do_no_harm(transport):
    run(ask_for_too_much, 2, transport)
