"""The GPU path on a real GPU, which all ranks share. Without one these are skipped."""

import os
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.distributed as dist
from ranks import run, world
from reference import Case, dispatch, same
from test_engram import looked_up, table
from test_reference import check

from pyrosome.check.dense import Sizes
from pyrosome.check.proofs import Proofs
from pyrosome.ep import Buffer, EngramBuffer, per_token_cast_to_fp8

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
over_both_backends = pytest.mark.parametrize("backend", ["nccl", "gloo"])


def group_of(rank, backend):
    # NCCL refuses two ranks on one GPU unless it takes them to be on different hosts. They then talk over loopback.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    return dist.new_group(backend=backend)


def match_the_reference(rank, backend):
    size, group = world().size(), group_of(rank, backend)
    cases = [Case.random(seed, size) for seed in range(6)] + [Case([0] * size, fp8=True)]
    cases += [Case([3] * size, 2880, 16, 16, fp8, seed=seed) for seed, fp8 in product(range(3), [False, True])]
    check(rank, [replace(case, device="cuda") for case in cases], group)
    dist.destroy_process_group(group)


@over_both_backends
@pytest.mark.parametrize("size", [1, 3])
def test_dispatch_and_combine_match_the_reference(backend, size):
    run(match_the_reference, size, "auto", backend)


def run_the_check(rank):
    group = group_of(rank, "gloo")
    proofs = Proofs(Sizes(rank, 2, torch.device("cuda", 0), 8, 16, 2880, 10, 4), group)
    for _, proof in proofs.all():
        proof()


def test_the_check_passes():
    run(run_the_check, 2, "auto")


def order_streams(rank, backend):
    group = group_of(rank, backend)
    buffer, case = Buffer(group), Case([9, 5], 256, device="cuda")
    x, ids, expected = torch.zeros_like(case.x[rank]), case.ids[rank], case.combined(rank)
    dispatch(buffer, x, ids, None, 8)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The tokens are written long after the host has gone on.
        torch.cuda._sleep(500_000_000)
        x.copy_(case.x[rank])
        written = Buffer.capture()
    recv_x, recv_ids, _, _, handle, _ = dispatch(buffer, x, ids, None, 8, previous_event=written)
    same(buffer.combine(case.run_experts(rank, recv_x, recv_ids), handle)[0], expected)
    dist.destroy_process_group(group)


@over_both_backends
def test_a_dispatch_waits_for_the_event_of_another_stream(backend):
    run(order_streams, 2, "auto", backend)


def fetch_rows(rank, backend):
    group, whole = group_of(rank, backend), table(14, 200).cuda()
    data, scales = per_token_cast_to_fp8(whole)
    torch.manual_seed(rank)
    indices = torch.randint(-1, 14, (1, 7 * rank, 3), device="cuda")
    for in_ram in False, True:
        buffer = EngramBuffer(group, 0, 0, in_ram, 1, 1)
        buffer.set_config([[5, 9][rank]], 200, 8, 3, data.dtype, 2)
        assert buffer.get_storage_tensors()[0].is_cuda != in_ram
        buffer.write([data.split([5, 9])[rank]], [scales])
        for found, stored in zip(buffer.fetch(indices)[0](), (data, scales), strict=True):
            same(found, looked_up(stored, indices[0]))
        buffer.barrier()
        buffer.destroy()
    dist.destroy_process_group(group)


@over_both_backends
def test_engram_on_the_gpu_and_in_ram(backend):
    run(fetch_rows, 2, "auto", backend)


def test_the_fp8_cast_gives_the_bits_of_the_cpus():
    torch.manual_seed(0)
    x = (torch.randn(64, 1000) * torch.logspace(-8, 8, 64)[:, None]).bfloat16()
    x[3], x[4, 5], x[5, 0], x[32, :128] = 0, torch.inf, torch.nan, 896
    for scaling in {}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}:
        on_gpu, on_cpu = (per_token_cast_to_fp8(tensor, **scaling) for tensor in (x.cuda(), x))
        for found, expected in zip(on_gpu, on_cpu, strict=True):
            same(found.cpu(), expected)
