"""`python -m pyrosome.check`."""

import io
import re
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
from ranks import DEADLINE_SECONDS, environment, on_linux, run
from simulated_cuda import simulated_cuda

from pyrosome.check import __main__ as command
from pyrosome.check import machine, timing
from pyrosome.check.dense import Sizes
from pyrosome.ep.gpu.kernels import reference


def test_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    sizes = ["--tokens=8", "--prefill-tokens=16", "--hidden=256"]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "pyrosome.check", *sizes],
        env=environment("auto"),
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      Low latency, FP8: dense results, no host read\n" in done.stdout
    assert re.search(r"\| Low-latency dispatch, FP8 \| 8 \| [\d.]+ \| [\d.]+ \| [\d.]+ \|", done.stdout)


@pytest.mark.parametrize(("arguments", "words"), [([], "torchrun"), (["--top-k=999"], "at most --experts")])
def test_a_wrong_start_says_what_to_do(arguments, words, capsys):
    with mock.patch.object(sys, "argv", ["check", *arguments]), pytest.raises(SystemExit):
        command.main()
    assert words in capsys.readouterr().err.splitlines()[-1]


def outcomes(rank, size):
    with redirect_stdout(io.StringIO()) as printed:
        passed = command.check(Sizes(rank, size, torch.device("cpu"), 4, 8, 128, 7, 3))
    return passed, printed.getvalue().splitlines()


def check_with_simulated_graphs(rank):
    with (
        simulated_cuda(),
        # Gloo holds up the host where NCCL would hold up only a stream, so no rank can wait for one that is ahead.
        mock.patch.multiple(machine, has_gpu=lambda _: True, meet=lambda: None),
        mock.patch.multiple(timing, _CALLS=1, _ROUNDS=1),
        # These want the fused kernels, which the simulation cannot see into.
        mock.patch.multiple(command.Proofs, kernels=mock.DEFAULT, launches=mock.DEFAULT),
    ):
        return outcomes(rank, 3)


@on_linux
def test_every_captured_call_replays_with_new_inputs():
    passed, lines = run(check_with_simulated_graphs, 3, "torch")[0]
    assert passed, "\n".join(lines)
    assert sum(line.startswith("ok") and "captured" in line for line in lines) == 8
    assert sum(line.startswith("|") and "captured" in line for line in lines) == 2


def check_a_wrong_kernel(rank):
    right = reference.sum_rows
    with mock.patch.object(reference, "sum_rows", lambda *a, **k: (right(*a, **k), a[2].mul_(1 + rank))):
        return outcomes(rank, 2)


@on_linux
def test_a_wrong_result_fails_the_check():
    passed, lines = run(check_a_wrong_kernel, 2, "torch")[0]
    assert not passed
    assert "FAILED  num_worst_tokens: dense results, no host read (rank 0: the combined rows differ" in "\n".join(lines)
