"""Calls of a fixed shape leave every value on the device."""

import ctypes
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_linux, only_rank_fails, run, world
from reference import Case, check_high_throughput, check_low_latency, dispatch, run_slots, same
from simulated_cuda import Cuda, as_cuda_module
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from pyrosome.check.watch import watching
from pyrosome.ep import Buffer, EPBuffer, InputError, OutOfRangeError, PeerTimeoutError, RefusedError
from pyrosome.ep.gpu import faults, local
from pyrosome.ep.gpu.kernels import reference
from pyrosome.ep.gpu.wire import Wire


def fixed_calls(buffer, ep_buffer, x, ids, weights):
    for options in {}, {"use_fp8": False, "return_recv_hook": True}, {"round_scale": True, "use_ue8m0": True}:
        totals = torch.zeros(4, dtype=torch.int32, device=x.device)
        _, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, 4, 8, totals, **options)
        if hook:
            hook()
        slots = buffer.get_next_low_latency_combine_buffer(handle)
        _, _, hook = buffer.low_latency_combine(slots, ids, weights, handle, return_recv_hook=bool(hook))
        if hook:
            hook()

    recv_x, _, recv_weights, _, handle, _ = dispatch(buffer, x, ids, weights, 8, num_worst_tokens=8, async_finish=True)
    buffer.dispatch((x, weights), handle)
    buffer.combine(recv_x, handle, recv_weights, x)
    dispatch(buffer, x, ids, None, 8, num_worst_tokens=8, num_max_tokens_per_rank=4)

    for expand in False, True:
        recv_x, _, recv_weights, handle, _ = ep_buffer.dispatch(
            x, ids, weights, totals, 8, 4, 4, do_cpu_sync=False, do_expand=expand, do_zero_padding=expand
        )
        tensors = handle.psum_num_recv_tokens_per_expert, handle.psum_num_recv_tokens_per_scaleup_rank
        assert [tensor.shape for tensor in (*tensors, handle.recv_src_metadata)] == [(4,), (2,), (8, 4)]
        y = ep_buffer.combine(recv_x, handle, recv_weights)[0]
    return y


def watch_the_dispatcher(rank):
    buffer, ep_buffer, case = Buffer(world()), EPBuffer(world()), Case([4, 3], 256)
    x, ids, weights = case.x[rank], case.ids[rank], case.weights[rank]
    with watching() as seen:
        fixed_calls(buffer, ep_buffer, x, ids, weights)
    assert seen.host_reads == []

    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 8)
    for call in (
        lambda: dispatch(buffer, x, ids, weights, 8)[::4],
        lambda: buffer.dispatch(x, None, per_rank, None, in_rank, per_expert)[::4],
        lambda: ep_buffer.dispatch(x, ids, weights, None, 8, 4, do_expand=True)[::3],
    ):
        with watching() as seen:
            recv_x, handle = call()
            buffer.dispatch(x, handle)
            buffer.combine(recv_x, handle)
        assert seen.host_reads == ["tolist"]

    with watching() as seen:
        x.tolist(), int(ids[0, 0]), ids.nonzero(), ids[0].bincount(), x[x > 0], torch.equal(x, x)
    assert len(seen.host_reads) == 6


def test_fixed_shapes_never_read_the_host_and_other_dispatches_read_it_once():
    run(watch_the_dispatcher, 2, "torch")


def let_a_cpu_build_index_cuda_tensors():
    """Indexing enters a device guard, which such a build lacks for CUDA. That of the meta device does nothing."""
    if not torch.backends.cuda.is_built():
        cuda, meta = 1, 14
        library = next(word for word in Path("/proc/self/maps").read_text().split() if "libc10." in word)
        guards = (ctypes.c_void_p * (meta + 1)).in_dll(
            ctypes.CDLL(library), "_ZN3c104impl26device_guard_impl_registryE"
        )
        guards[cuda] = guards[meta]


@contextmanager
def fake_cuda(kernels, nccl):
    """CUDA tensors that have shapes and no values, so that any read of one fails."""
    let_a_cpu_build_index_cuda_tensors()
    with (
        as_cuda_module(Cuda()),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.multiple(dist, is_nccl_available=lambda: True, ProcessGroupNCCL=nccl, create=True),
        mock.patch.object(local, "kernels_for", lambda device: kernels),
        mock.patch.object(faults, "host_words", lambda tensor: (ctypes.c_int64 * tensor.numel())()),
        FakeTensorMode(),
    ):
        yield


def fake_batch(tokens):
    x = torch.empty((tokens, 256), dtype=torch.bfloat16, device="cuda:0")
    return x, x.new_empty((tokens, 2), dtype=torch.int64), x.new_empty((tokens, 2), dtype=torch.float32)


def trace_fake_cuda_tensors(rank, group, nccl_works):
    buffer, ep_buffer, nccl = Buffer(group), EPBuffer(group), mock.Mock()
    if not nccl_works and rank == 1:
        nccl.return_value.alltoall_base.side_effect = RuntimeError("Duplicate GPU detected")
    with (
        fake_cuda(reference, nccl),
        nullcontext() if nccl_works else pytest.warns(RuntimeWarning, match="NCCL does not work on rank 1"),
    ):
        x, ids, weights = fake_batch(4 - rank)
        with watching() as seen:
            y = fixed_calls(buffer, ep_buffer, x, ids, weights)
        assert (y.shape, y.device.type, seen.host_reads) == (x.shape, "cuda", [])
        with watching() as seen:
            x.to("cpu"), torch.empty(x.shape).copy_(x)
        assert len(seen.host_reads) == 2
        with pytest.raises(DataDependentOutputException):
            dispatch(buffer, x, ids, weights, 8)

    # One communicator serves both buffers, and it has carried every message after its probe.
    assert nccl.call_count == 1 and nccl.call_args.args[1:3] == (rank, 2)
    assert nccl.return_value.alltoall_base.call_count == (18 if nccl_works else 1)


def trace_with_and_without_nccl(rank):
    trace_fake_cuda_tensors(rank, world(), nccl_works=True)
    trace_fake_cuda_tensors(rank, dist.new_group(), nccl_works=False)


@on_linux
def test_fake_cuda_tensors_which_have_no_values_go_by_nccl_from_a_gloo_group():
    run(trace_with_and_without_nccl, 2, "auto")


def measure_messages(rank):
    buffer, sent, start = Buffer(world()), [], Wire.start
    x, ids, weights = torch.ones(32, 1024).bfloat16(), torch.arange(8).repeat(32, 1) * 8, torch.ones(32, 8)
    with mock.patch.object(Wire, "start", lambda wire, out, rows: sent.append(rows.nbytes) or start(wire, out, rows)):
        recv_x, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 32, 64, use_fp8=False)
        same(buffer.low_latency_combine(recv_x, ids, weights, handle)[0], 8 * x)
        dispatch(buffer, x, ids, weights, 64, num_worst_tokens=64, num_max_tokens_per_rank=32)
    rows_out, weights_out, rows_back, rows_of_worst = (size / (2 * x.nbytes) for size in sent)
    assert max(rows_out, weights_out + rows_back, rows_of_worst) < 1.1


def test_a_token_goes_to_a_rank_once_and_comes_back_once():
    run(measure_messages, 2, "torch")


def pass_bad_indices(rank):
    buffer, case = Buffer(world()), Case([4, 3], experts=4)
    x, ids, weights = case.x[rank], case.ids[rank], case.weights[rank]
    for bad in 4, -2, 2**32, -(2**63):
        # It counts as -1, in a call that is otherwise right.
        stray = ids.masked_fill(ids == 3, bad if rank else -1)
        recv_x, counts, handle, _, _ = buffer.low_latency_dispatch(x, stray, 4, 4, use_fp8=False)
        assert counts.tolist() == [
            count * (expert != 3) for expert, count in zip(case.own(rank), case.counts(rank), strict=True)
        ]
        with only_rank_fails(1, OutOfRangeError, f"no expert {bad} among 4"):
            buffer.low_latency_combine(recv_x, stray, weights, handle)
        recv_x, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 4, use_fp8=False)
        y = buffer.low_latency_combine(run_slots(case, rank, recv_x, counts), ids, weights, handle)[0]
        same(y, case.combined(rank, weighted=True))

    with only_rank_fails(1, InputError, "differs from the dispatched one"):
        buffer.low_latency_combine(recv_x, (ids + rank) % 4, weights, handle)
    per_expert = buffer.get_dispatch_layout(ids, 4)[2]
    buffer.dispatch(x, num_tokens_per_expert=per_expert, topk_idx=ids + 9 * rank, num_worst_tokens=7)
    with only_rank_fails(1, OutOfRangeError, "no expert 12"):
        buffer.barrier()

    with pytest.raises(InputError, match="7 tokens arrived, but num_worst_tokens is 4") if rank else nullcontext():
        dispatch(buffer, x, torch.full_like(ids, 3), None, 4, num_worst_tokens=4)
    buffer.barrier()


def test_a_later_call_reports_a_bad_index_on_every_rank():
    run(pass_bad_indices, 2, "torch")


def refuse_and_disagree(rank):
    buffer, case = Buffer(world(), timeout_secs=60), Case([4, 3])
    x, ids, weights = case.x[rank], case.ids[rank], case.weights[rank]
    recv_x, _, recv_weights, _, handle, _ = dispatch(buffer, x, ids, weights, 8, num_worst_tokens=9)
    for _ in "the first call of its shape", "a later one":
        with only_rank_fails(1, InputError, "bias must have shape"):
            buffer.combine(recv_x, handle, recv_weights, x[rank:])
        buffer.combine(recv_x, handle, recv_weights, x)
    with only_rank_fails(1, InputError, "must have shape"):
        buffer.dispatch(x, None, None, None, None, torch.zeros(8).int(), ids[rank:], weights, num_worst_tokens=9)
    with pytest.raises(InputError, match="x has 1 rows, but the dispatch gave"):
        buffer.combine(recv_x[:1], handle)

    for experts in 8, 9:
        buffer.low_latency_dispatch(x, ids, 4, experts)
    with pytest.raises(RefusedError, match=f"rank {1 - rank} made a call of another kind or shape"):
        buffer.low_latency_dispatch(x, ids, 4, 8 + rank)
    check_low_latency(buffer, case)
    check_high_throughput(buffer, Case([2, 1], experts=1100))

    hasty = Buffer(world(), timeout_secs=0.2)
    if rank == 0:
        with pytest.raises(PeerTimeoutError, match="the same shapes"):
            hasty.low_latency_dispatch(x, ids, 4, 8)
    dist.barrier()


def test_refusals_and_disagreements_reach_ranks_that_do_not_listen_to_the_host():
    run(refuse_and_disagree, 2, "torch")
