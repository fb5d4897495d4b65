"""Overlap and graph capture, on simulated CUDA streams. Leaving the simulation fails if any two operations raced."""

from unittest import mock

import pytest
import torch
from ranks import run, world
from reference import Case, check_ep_buffer, check_high_throughput, check_low_latency, dispatch, run_slots, same
from simulated_cuda import simulated_cuda

from pyrosome.ep import Buffer, EPBuffer, UnsupportedError, streams

CASE = Case([5, 3], top_k=3)


def overlap(rank):
    with simulated_cuda() as cuda:
        buffer, compute = Buffer(world()), cuda.default
        comm, ids = buffer.get_comm_stream(), CASE.ids[rank]
        assert comm is not compute

        # Nothing but the call holds its inputs.
        recv_x, recv_ids, _, _, handle, event = dispatch(buffer, CASE.x[rank].clone(), ids, None, 8, async_finish=True)
        assert not compute.has_waited_for(cuda.network)
        event.current_stream_wait()
        assert compute.has_waited_for(comm)

        y = CASE.run_experts(rank, recv_x, recv_ids)
        ready = buffer.capture()
        torch.ones(8).add_(1)
        y, _, event = buffer.combine(y, handle, previous_event=ready, async_finish=True, allocate_on_comm_stream=True)
        assert not comm.has_waited_for(compute) and not compute.has_waited_for(cuda.network)
        event.current_stream_wait()
        same(y, CASE.combined(rank))
        del y

        with cuda.on(cuda.new_stream()):
            cuda.current.wait_stream(compute)
            x = CASE.x[rank] + 0
            written = buffer.capture()
        recv_x, recv_ids, _, _, handle, _ = dispatch(buffer, x, ids, None, 8, previous_event=written)
        same(buffer.combine(CASE.run_experts(rank, recv_x, recv_ids), handle)[0], CASE.combined(rank))
        cuda.synchronize()

        # An event that nobody waits for.
        buffer.low_latency_dispatch(CASE.x[rank].clone(), ids, 5, 8, async_finish=True)

        calls = []
        for _ in range(3):
            x = CASE.x[rank].clone()
            calls.append(buffer.low_latency_dispatch(x, ids, 5, 8, use_fp8=False, return_recv_hook=True))
            assert not compute.has_waited_for(cuda.network)
            x.zero_()
        for recv_x, counts, handle, _, hook in reversed(calls):
            hook()
            slots = run_slots(CASE, rank, recv_x, counts)
            earlier = cuda.network.operations
            y, _, hook = buffer.low_latency_combine(slots, ids, CASE.weights[rank], handle, return_recv_hook=True)
            # It has waited for neither the weights nor the rows.
            assert compute.clock[cuda.network] <= earlier == cuda.network.operations - 2
            slots.zero_()
            hook()
            same(y, CASE.combined(rank, weighted=True))

        check_high_throughput(buffer, CASE)
        check_low_latency(buffer, CASE)
        check_ep_buffer(EPBuffer(world()), CASE)


def test_calls_overlap_with_compute_and_nothing_races():
    run(overlap, 2, "torch")


def make_mistakes(rank):
    x, ids = CASE.x[rank], CASE.ids[rank]
    with pytest.raises(AssertionError, match="races with another stream"), simulated_cuda():
        Buffer(world()).low_latency_dispatch(x, ids, 5, 8, async_finish=True)[1].sum()
    with pytest.raises(AssertionError, match="freed while"), mock.patch.object(streams, "_record"), simulated_cuda():
        Buffer(world()).low_latency_dispatch(x.clone(), ids, 5, 8, async_finish=True)
        streams._record.reset_mock()


def test_the_simulation_notices_a_missing_wait_and_memory_freed_too_soon():
    run(make_mistakes, 2, "torch")


def capture(rank):
    with simulated_cuda() as cuda:
        buffer, first, second = Buffer(world()), Case([5, 3], top_k=3), Case([5, 3], top_k=3, seed=1)
        x, ids = first.x[rank].clone(), first.ids[rank].clone()

        def layer(cap=5):
            recv_x, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, cap, 8, use_fp8=False)
            return buffer.low_latency_combine(recv_x, ids, torch.ones(ids.shape), handle)[0]

        def refused(call, words):
            with pytest.raises(UnsupportedError, match=words), torch.cuda.graph(torch.cuda.CUDAGraph()):
                call()

        layer()
        recv_x, _, _, _, handle, _ = dispatch(buffer, x, ids, None, 8)
        refused(lambda: layer(cap=6), "the first call of a shape")
        refused(lambda: dispatch(buffer, x, ids, None, 8), "num_worst_tokens")
        refused(lambda: buffer.combine(recv_x, handle), "num_worst_tokens")
        refused(buffer.barrier, "a barrier")

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = layer()
        x.copy_(second.x[rank])
        ids.copy_(second.ids[rank])
        # One rank may replay while another makes the calls.
        y = layer() if rank else graph.replay() or captured
        same(y, 3 * second.x[rank])

        # A replay leaves alone what has arrived for a hook.
        layer()
        recv_x, counts, handle, _, hook = buffer.low_latency_dispatch(
            first.x[rank], first.ids[rank], 5, 8, use_fp8=False, return_recv_hook=True
        )
        cuda.synchronize()
        graph.replay()
        hook()
        y = buffer.low_latency_combine(recv_x, first.ids[rank], torch.ones(ids.shape), handle)[0]
        same(y, 3 * first.x[rank])

        # This needs more staging memory than the graph holds.
        layer(cap=64)
        captured.zero_()
        graph.replay()
        same(captured, 3 * second.x[rank])
        cuda.synchronize()


def test_what_a_capture_refuses_and_a_replay_beside_an_eager_rank():
    run(capture, 2, "torch")
