"""Bad input on one rank is a typed error on every rank, and the next call works."""

import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import only_rank_fails, over_every_path, run, world
from reference import Case, check_ep_buffer, check_high_throughput, check_low_latency, dispatch, same

from pyrosome.ep import (
    Buffer,
    EPBuffer,
    Error,
    InputError,
    OutOfRangeError,
    RefusedError,
    SetupError,
    UnsupportedError,
)

CASE = Case([4, 4, 4])


def try_faults(rank, call, good, faults):
    """Rank 1 makes each call with one argument changed."""
    for name, value, kind, words in faults:
        with only_rank_fails(1, kind, words):
            call(**good | ({name: value} if rank == 1 else {}))
        call(**good)


def pass_bad_arguments(rank, indices_fail_later):
    buffer, ep_buffer = Buffer(world()), EPBuffer(world(), num_max_tokens_per_rank=4)
    x, ids, weights = CASE.x[rank], CASE.ids[rank], CASE.weights[rank]
    any_dispatch = [
        ("topk_idx", torch.full_like(ids, 8), OutOfRangeError, "expert 8"),
        ("topk_idx", torch.full_like(ids, -2), OutOfRangeError, "expert -2"),
        ("topk_idx", torch.full_like(ids, 2**32), OutOfRangeError, f"expert {2**32}"),
        ("topk_idx", ids.float(), InputError, "topk_idx must be torch.int64"),
        ("topk_idx", ids[:3], InputError, r"topk_idx must have shape \[4, any\], not \[3, 2\]"),
        ("topk_idx", ids[:, :0], InputError, "at least one column"),
        ("topk_idx", ids.to("meta"), InputError, "topk_idx is on meta"),
        ("x", x[0], InputError, "x must have shape"),
        ("x", None, InputError, "x must be a tensor"),
    ]
    weighted = [
        ("topk_weights", weights.double(), InputError, "topk_weights must be torch.float32"),
        ("x", (x, weights[:1]), InputError, "the scales of x must have shape"),
        ("expert_alignment", 0, InputError, "expert_alignment must be from 1"),
        ("handle", (), InputError, "handle"),
    ]
    counted = [
        ("num_experts", 0, InputError, "num_experts must be from 1"),
        ("num_experts", 10**30, InputError, "num_experts must be from 1"),
        ("num_experts", 8.0, InputError, "num_experts must be an integer"),
        ("cumulative_local_expert_recv_stats", torch.zeros(9).int(), InputError, "recv_stats must have shape"),
    ]
    routed = {"x": x, "topk_idx": ids}
    per_expert = buffer.get_dispatch_layout(ids, 8)[2]
    good = routed | {"topk_weights": weights, "num_tokens_per_expert": per_expert}
    try_faults(rank, buffer.dispatch, good, any_dispatch + weighted)
    good = routed | {"topk_weights": weights, "num_experts": 8}
    try_faults(rank, ep_buffer.dispatch, good, any_dispatch + weighted + counted)
    good = routed | {"num_max_dispatch_tokens_per_rank": 4, "num_experts": 8}
    unrounded = ("use_ue8m0", True, InputError, "round_scale=True")
    at_once = [fault for fault in any_dispatch if fault[2] is not OutOfRangeError or not indices_fail_later]
    try_faults(rank, buffer.low_latency_dispatch, good, [*at_once, *counted, unrounded])

    recv_x, _, recv_weights, _, handle, _ = dispatch(buffer, x, ids, weights, 8)
    faults = [
        ("x", recv_x[1:], InputError, "rows, but the dispatch gave"),
        ("x", recv_x.half(), InputError, "x must be torch.bfloat16 or torch.float32"),
        ("handle", None, InputError, "handle must be the one that dispatch returned"),
        ("bias", x[1:], InputError, "bias must have shape"),
        ("bias", (x, x, x), InputError, "one or two"),
        ("topk_weights", recv_weights[1:], InputError, "topk_weights must have shape"),
    ]
    try_faults(rank, buffer.combine, {"x": recv_x, "handle": handle, "topk_weights": recv_weights}, faults)
    try_faults(rank, buffer.dispatch, {"x": x, "handle": handle}, [("topk_idx", ids, InputError, "leave out topk_idx")])

    slots, _, slots_handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 8, use_fp8=False)
    faults = [
        ("x", slots[:, 1:], InputError, "x must have shape"),
        ("handle", handle, InputError, "the very tuple"),
        ("topk_idx", (ids + 1) % 8, InputError, "differs from the dispatched one"),
        ("zero_copy", True, InputError, "fill that first"),
        ("out", x.float(), InputError, "out must be torch.bfloat16"),
    ]
    good = {"x": slots, "topk_idx": ids, "topk_weights": weights, "handle": slots_handle}
    try_faults(rank, buffer.low_latency_combine, good, faults)

    with pytest.raises(OutOfRangeError, match="expert 8"):
        buffer.get_dispatch_layout(torch.full_like(ids, 8), 8)
    with pytest.raises(InputError, match="num_worst_tokens is 1"):
        dispatch(buffer, x, ids, weights, 8, num_worst_tokens=1)
    check_high_throughput(buffer, CASE)
    check_low_latency(buffer, CASE)
    check_ep_buffer(ep_buffer, CASE)


@over_every_path
def test_bad_arguments(transport):
    run(pass_bad_arguments, 3, transport, transport == "torch")


def send_one_token_too_many(rank):
    buffer, ep_buffer = Buffer(world()), EPBuffer(world(), num_max_tokens_per_rank=128)
    over, full = Case([128, 3, 129]), Case([128, 3, 128])
    with only_rank_fails(2, InputError, "129 tokens are over num_max_dispatch_tokens_per_rank, which is 128"):
        buffer.low_latency_dispatch(over.x[rank], over.ids[rank], 128, 8, return_recv_hook=True)[4]()
    with only_rank_fails(2, InputError, "129 tokens are over num_max_tokens_per_rank, which is 128"):
        ep_buffer.dispatch(over.x[rank], over.ids[rank], num_experts=8)
    check_low_latency(buffer, full)
    check_ep_buffer(ep_buffer, full)


@over_every_path
def test_a_batch_over_the_cap(transport):
    run(send_one_token_too_many, 3, transport)


def disagree(rank):
    buffer, odd = Buffer(world()), rank == 1
    x, ids, weights = CASE.x[rank], CASE.ids[rank], CASE.weights[rank]
    first, second = (dispatch(buffer, x, ids, weights, experts) for experts in (8, 9))
    for call in (
        lambda: dispatch(buffer, x[:, odd:], ids, weights, 8),
        lambda: dispatch(buffer, x, ids, weights, 8 + odd),
        lambda: dispatch(buffer, x, ids[:, odd:], None, 8),
        lambda: buffer.low_latency_dispatch(x, ids, 4 + odd, 8),
        lambda: buffer.combine(*(second[::4] if odd else first[::4])),
        lambda: buffer.barrier() if odd else buffer.combine(*first[::4]),
    ):
        with pytest.raises(RefusedError) as raised:
            call()
        assert (raised.value.rank == 1) != odd
        check_high_throughput(buffer, CASE)


@over_every_path
def test_ranks_that_disagree(transport):
    run(disagree, 3, transport)


def pass_views(rank):
    """Strided, offset and broadcast tensors, ones that need gradients, and another default device."""
    buffer, x, ids, weights = Buffer(world()), CASE.x[rank], CASE.ids[rank], torch.ones(4, 2)
    expected = dispatch(buffer, (x, weights[:, :1].clone()), ids, weights, 8)
    strided = x.t().contiguous().t().requires_grad_(), torch.ones(1, 4).t()
    with torch.device("meta"), torch.inference_mode():
        found = dispatch(buffer, strided, torch.cat([ids, ids])[4:], weights[:1, :1].expand(4, 2), 8)
    for pair in zip((*found[0], *found[1:3]), (*expected[0], *expected[1:3]), strict=True):
        same(*pair)


@over_every_path
def test_any_memory_layout(transport):
    run(pass_views, 3, transport)


def use_settings(rank):
    for name, values, words in (
        ("PYROSOME_TRANSPORT", ["auto", "pigeon"], "pigeon"),
        ("PYROSOME_TRANSPORT", ["auto", "torch"], "PYROSOME_TRANSPORT=torch"),
        ("PYROSOME_TIMEOUT", ["5", "soon"], "timeout of rank 1 is 'soon'"),
        ("PYROSOME_TIMEOUT", ["nan", ""], "timeout of rank 0"),
    ):
        with mock.patch.dict(os.environ, {name: values[rank]}), pytest.raises(Error, match=words):
            Buffer(world())
    for spelling, transport in ("", "shm"), (" TCP ", "tcp"), ("Torch\n", "torch"):
        with mock.patch.dict(os.environ, PYROSOME_TRANSPORT=spelling, PYROSOME_TIMEOUT=" 1e9 "):
            assert Buffer(world()).links()[0].transport == transport
    for group in None, "gloo", dist.GroupMember.NON_GROUP_MEMBER:
        with pytest.raises(InputError, match="dist.group.WORLD"):
            Buffer(group)
    with pytest.raises(InputError, match="enable_shrink=True"):
        Buffer(world()).low_latency_clean_mask_buffer()


def test_settings():
    run(use_settings, 2, "auto")


class Communicator:
    """mpi4py's methods."""

    Get_rank, Get_size = staticmethod(dist.get_rank), staticmethod(dist.get_world_size)

    def allgather(self, part):
        parts = [None] * self.Get_size()
        dist.all_gather_object(parts, part)
        return parts


def meet_through_mpi(rank):
    check_high_throughput(Buffer(None, comm=Communicator()), CASE)


def test_an_mpi_communicator_serves_as_the_group():
    run(meet_through_mpi, 3, "auto")


def ask_for_what_the_gpu_path_lacks(rank):
    with pytest.raises(UnsupportedError, match="masking"):
        Buffer(world(), enable_shrink=True)


def test_masking_is_refused_by_name():
    run(ask_for_what_the_gpu_path_lacks, 3, "torch")


def offer_a_device_that_masking_lacks(rank):
    buffer = Buffer(world(), enable_shrink=True)
    with pytest.raises(UnsupportedError, match="masking"):
        buffer.get_dispatch_layout(CASE.ids[rank].to("meta"), 8)
    buffer.barrier()


def test_a_refused_device_is_not_remembered():
    run(offer_a_device_that_masking_lacks, 2, "auto")


def test_errors_keep_their_rank_between_processes():
    copy = pickle.loads(pickle.dumps(SetupError("cause", 3)))
    assert (type(copy), str(copy), copy.rank) == (SetupError, "cause", 3)
