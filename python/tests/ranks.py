"""Runs a function on several ranks. Each is forked from one server, so PyTorch is imported once."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

DEADLINE_SECONDS = 3600 if os.environ.get("TRITON_INTERPRET") == "1" else 240
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
NATIVE = ["shm", "tcp"]
over_native_links = pytest.mark.parametrize("transport", NATIVE)
over_every_path = pytest.mark.parametrize("transport", [*NATIVE, "torch"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "pyrosome.ep"])


def environment(transport):
    """This process's variables, with all traffic on loopback and none of the user's settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYROSOME_")}
    return kept | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "PYROSOME_TRANSPORT": transport}


def _main(work, arguments, rank, size, variables, store, report):
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    # Collections then skip what was inherited, and copy none of its pages.
    gc.freeze()
    try:
        if rank < size:
            patience = timedelta(seconds=DEADLINE_SECONDS)
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=patience)
        result = work(rank, *arguments)
        gc.collect()
        report.send((True, result))
    except BaseException:
        report.send((False, traceback.format_exc()))
    # Gloo may take an exit for a failure of the last collective, so all ranks end together.
    report.poll(DEADLINE_SECONDS)


def run(work, size, transport, *arguments, killed=(), spares=0):
    """Gives each rank's `work(rank, *arguments)`. Spare processes, numbered from `size`, are in no group."""
    started, results = [], {}
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        try:
            reports = {}
            for rank in range(size + spares):
                report, sender = processes.Pipe()
                settings = (work, arguments, rank, size, environment(transport), store, sender)
                started.append(processes.Process(target=_main, args=settings))
                started[-1].start()
                sender.close()
                reports[report] = rank
            deadline, pipes = time.monotonic() + DEADLINE_SECONDS, list(reports)
            while reports:
                ready = wait(reports, deadline - time.monotonic())
                assert ready, f"ranks {sorted(reports.values())} hang"
                for report in ready:
                    rank = reports.pop(report)
                    try:
                        passed, results[rank] = report.recv()
                    except EOFError:
                        passed, results[rank] = rank in killed, "died"
                    assert passed, f"rank {rank}: {results[rank]}"
            for pipe in pipes:
                pipe.close()
            for rank, process in enumerate(started):
                process.join(DEADLINE_SECONDS)
                assert process.exitcode == (-9 if rank in killed else 0), f"rank {rank}"
        finally:
            for process in started:
                process.kill()
    return [results[rank] for rank in range(len(started))]


def world():
    return dist.group.WORLD


@contextmanager
def only_rank_fails(culprit, kind, words):
    """The culprit gets its own error, and every other rank a refusal that names it and quotes the cause."""
    from pyrosome.ep import RefusedError

    at_fault = dist.get_rank() == culprit
    with pytest.raises(kind if at_fault else RefusedError, match=words) as raised:
        yield
    if not at_fault:
        assert raised.value.rank == culprit
        assert f"rank {culprit}" in str(raised.value)


def resources():
    """This process's descriptors, threads and mappings of shared memory."""
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1].endswith("s")]
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), len(shared)


def expect_resources(expected):
    """A thread is listed for a moment after it has been joined."""
    deadline = time.monotonic() + 30
    while resources() != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert resources() == expected
