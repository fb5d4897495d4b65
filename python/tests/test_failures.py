"""Late, dead and interrupted ranks."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from ranks import DEADLINE_SECONDS, environment, over_native_links, processes, run, world
from reference import Case, check_ep_buffer, check_high_throughput, check_low_latency, dispatch, run_slots, same

from pyrosome.ep import Buffer, EPBuffer, Error, InputError, PeerLostError, PeerTimeoutError

CASE = Case([5, 6, 7, 8], top_k=4)


def be_late(rank):
    patient, hasty = EPBuffer(world(), num_gpu_timeout_secs=10), EPBuffer(world(), num_gpu_timeout_secs=1)
    if rank == 2:
        time.sleep(3)
    else:
        with pytest.raises(PeerTimeoutError, match="rank 2") as raised:
            check_ep_buffer(hasty, CASE)
        assert raised.value.rank == 2
    check_ep_buffer(patient, CASE)
    with pytest.raises(Error):
        check_ep_buffer(hasty, CASE)
    hasty.destroy()


@over_native_links
def test_a_late_rank_is_waited_for_or_named(transport):
    run(be_late, 4, transport)


def mask(buffer):
    status = torch.full((buffer.group_size,), 7, dtype=torch.int32)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def die_and_rejoin(rank, mailbox):
    if rank == 4:
        buffer = Buffer.rejoin(mailbox.get(timeout=DEADLINE_SECONDS))
        assert (buffer.rank, buffer.group_size) == (1, 4)
    else:
        buffer = Buffer(world(), low_latency_mode=True, enable_shrink=True)
        ids = CASE.ids[rank]
        recv_x, counts, handle, _, _ = buffer.low_latency_dispatch(CASE.x[rank], ids, 8, 8, use_fp8=False)
        buffer.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        y, _, _ = buffer.low_latency_combine(run_slots(CASE, rank, recv_x, counts), ids, CASE.weights[rank], handle)
        same(y, CASE.combined(rank, weighted=True, without=CASE.own(1)))
        assert mask(buffer) == [0, 1, 0, 0]
        assert "died" in buffer.masked_ranks()[1]
        with pytest.raises(InputError, match="rejoin"):
            buffer.low_latency_update_mask_buffer(1, False)
        with pytest.raises(InputError, match=r"invite\(1\)"):
            buffer.admit(1)
        invitation = buffer.invite(1)
        check_low_latency(buffer, CASE, without=[1])
        recv_x, recv_ids, _, _, handle, _ = dispatch(buffer, CASE.x[rank], ids, None, 8)
        y, _, _ = buffer.combine(CASE.run_experts(rank, recv_x, recv_ids), handle)
        same(y, CASE.combined(rank, without=CASE.own(1)))
        if rank == 0:
            mailbox.put(invitation)
        buffer.admit(1)
    assert mask(buffer) == [0, 0, 0, 0]
    check_low_latency(buffer, CASE)
    check_high_throughput(buffer, CASE)


@over_native_links
def test_a_killed_rank_is_masked_and_a_new_process_rejoins(transport):
    run(die_and_rejoin, 4, transport, processes.Queue(), killed=[1], spares=1)


def mask_by_hand(rank):
    buffer = Buffer(world(), enable_shrink=True)
    buffer.low_latency_update_mask_buffer(1 - rank, True)
    assert mask(buffer) == [rank, 1 - rank]
    check_low_latency(buffer, Case([5, 6]), without=[1 - rank])
    buffer.low_latency_clean_mask_buffer()
    assert buffer.masked_ranks() == {}
    check_low_latency(buffer, Case([5, 6]))


@over_native_links
def test_masks_set_by_hand_come_off_again(transport):
    run(mask_by_hand, 2, transport)


def die_unmasked(rank):
    buffer = Buffer(world())
    with pytest.raises(PeerLostError, match="rank 1") as raised:
        buffer.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        check_high_throughput(buffer, CASE)
    assert raised.value.rank == 1
    buffer.destroy()
    buffer.destroy()
    with pytest.raises(Error, match="destroyed"):
        check_high_throughput(buffer, CASE)


@over_native_links
def test_without_masking_all_name_the_dead_rank_and_may_destroy_twice(transport):
    run(die_unmasked, 4, transport, killed=[1])


RAISE_ON_ONE_RANK = """
import sys, torch, torch.distributed as dist
from pyrosome.ep import EPBuffer
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
buffer = EPBuffer(dist.group.WORLD, num_max_tokens_per_rank=1, num_cpu_timeout_secs=9999, num_gpu_timeout_secs=9999)
buffer.engram_write(torch.ones(1, 8))
if rank == 1:
    raise ZeroDivisionError("in the model")
buffer.dispatch(torch.ones(1, 8), torch.tensor([[1]]), num_experts=2)
"""


def test_an_uncaught_exception_on_one_rank_ends_all_interpreters(tmp_path):
    with ExitStack() as stack:
        started = []
        for rank in "01":
            command = [sys.executable, "-c", RAISE_ON_ONE_RANK, rank, (tmp_path / "store").as_uri()]
            process = subprocess.Popen(command, env=environment("tcp"), stderr=subprocess.PIPE, text=True)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        errors = [process.communicate(timeout=DEADLINE_SECONDS)[1] for process in started]
    assert "PeerLostError: rank 1 has left" in errors[0]
    assert "ZeroDivisionError: in the model" in errors[1]
    assert [process.returncode for process in started] == [1, 1]


def interrupt_a_wait(rank):
    """The timers are Python threads, so they run only if the wait has released the GIL."""
    for stop in "ctrl-c", "destroy in a handler", "destroy on a thread":
        buffer = Buffer(world(), timeout_secs=9999)
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, lambda *_, buffer=buffer: buffer.destroy())
            number = signal.SIGINT if stop == "ctrl-c" else signal.SIGTERM
            action = (buffer.destroy,) if "thread" in stop else (os.kill, (os.getpid(), number))
            with pytest.raises(KeyboardInterrupt) if stop == "ctrl-c" else pytest.raises(Error, match="destroyed"):
                threading.Timer(0.2, *action).start()
                buffer.barrier()
            buffer.destroy()
        dist.barrier()
        if rank == 1:
            with pytest.raises(Error, match="rank 0"):
                for _ in range(2):
                    buffer.barrier()


@over_native_links
def test_ctrl_c_and_destroy_end_a_wait(transport):
    run(interrupt_a_wait, 2, transport)


def overlap(rank):
    """Rank 0 sends and receives two batches while rank 1, which has only sent, is busy elsewhere."""
    buffer, cases = Buffer(world()), [Case([300, 300], hidden=4096, seed=seed) for seed in range(2)]
    waits = torch.zeros(2, dtype=torch.int64)
    if rank == 1:
        dist.barrier()
    calls = []
    for case in cases:
        x = case.x[rank].clone()
        calls.append(buffer.low_latency_dispatch(x, case.ids[rank], 300, 8, use_fp8=False, return_recv_hook=True))
        x.zero_()
    dist.barrier()
    for *_, hook in reversed(calls):
        hook()
        hook()
    if rank == 0:
        dist.barrier()
        time.sleep(0.5)
    for case, (recv_x, counts, handle, _, _) in zip(cases, calls, strict=True):
        y = run_slots(case, rank, recv_x, counts)
        y, _, _ = buffer.low_latency_combine(
            y, case.ids[rank], case.weights[rank], handle, combine_wait_recv_cost_stats=waits
        )
        same(y, case.combined(rank, weighted=True))
    assert waits[rank] == 0
    return waits[1 - rank].item()


@over_native_links
def test_a_hooked_dispatch_waits_for_nobody_and_travels_on_its_own(transport):
    assert sum(run(overlap, 2, transport)) > 0


def fork_a_loader(rank):
    buffer = Buffer(world())
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(Error, match="after a fork"):
                buffer.barrier()
            buffer.destroy()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check_high_throughput(buffer, Case([3, 4]))


@over_native_links
def test_a_forked_child_leaves_its_parents_links_alone(transport):
    run(fork_a_loader, 2, transport)
