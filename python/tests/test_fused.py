"""The Triton kernels: run by its interpreter, and compiled for GPUs that are not here.

These cases are few, since the interpreter is slow. With TRITON_INTERPRET=1, those of test_reference.py use it too.
"""

import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from ranks import on_linux, run, world
from reference import Case, check_low_latency, same
from test_engram import fetch_uneven_layers
from test_fixed_shapes import fake_batch, fake_cuda, fixed_calls, pass_bad_indices
from test_reference import cast_in_dispatch, check, count_by_host, name_one_expert_twice, use_low_latency_options

from pyrosome.check.dense import Mismatch, Sizes
from pyrosome.check.proofs import Proofs
from pyrosome.check.watch import watching
from pyrosome.ep import Buffer, EPBuffer, per_token_cast_to_fp8
from pyrosome.ep.gpu import kernels
from pyrosome.ep.gpu.kernels import reference
from pyrosome.ep.gpu.kernels.trial import first_difference

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
CPU = torch.device("cpu")
SIX_LAUNCHES = ["pack", "place", "spread", "pack_weights", "sum_rows", "sum_rows"]


def interpreted(rank, *steps):
    os.environ["TRITON_INTERPRET"] = "1"
    assert kernels.kernels_for(CPU) is not reference
    for work, *arguments in steps:
        work(rank, *arguments)


def test_the_suites_cases_on_two_ranks():
    cases = [
        Case([3, 2], 2880, 16, 16, fp8=True, routing="holes", seed=2),
        Case([0, 3], 2880, 4, 2, seed=1),
        Case([0, 0], fp8=True),
        Case([2, 3], 129, 1, 5, fp8=True, routing="repeats", alignment=4, dtype=torch.float32, seed=4),
    ]
    steps = (check, cases), (name_one_expert_twice,), (use_low_latency_options,), (pass_bad_indices,)
    run(interpreted, 2, "torch", *steps)


def test_uneven_experts_hosts_and_shards_on_three_ranks():
    cases = [Case([4, 0, 3], 7, 10, 4, routing="repeats", alignment=5)]
    run(interpreted, 3, "torch", (check, cases), (count_by_host,), (fetch_uneven_layers,))


def cast_every_number(rank):
    """Each BF16 number up to 448 beside a 448, so that it is rounded as it stands: ties and subnormals too."""
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    x = x[~(x.abs() > 448) | x.isinf()]
    x = torch.nn.functional.pad(x, (0, -len(x) % 127)).view(-1, 127)
    x = torch.nn.functional.pad(x, (0, 1), value=448).view(1, -1)
    (data, scales), *_ = Buffer(world()).low_latency_dispatch(x, torch.tensor([[0]]), 1, 1)
    for found, expected in zip((data[0], scales[0]), per_token_cast_to_fp8(x), strict=True):
        same(found, expected)


def span_several_blocks(rank):
    from pyrosome.ep.gpu.kernels import fused

    with mock.patch.multiple(fused, _SCANNED=16):
        check(rank, [Case([11], 8, 3, 3, routing="repeats", alignment=2)])


def test_the_fp8_cast_and_scans_of_several_blocks():
    run(interpreted, 1, "torch", (cast_in_dispatch,), (cast_every_number,), (span_several_blocks,))


def count_launches(rank):
    buffer, case = Buffer(world()), Case([4, 3], 256)
    x, ids, weights, totals = case.x[rank], case.ids[rank], case.weights[rank], torch.zeros(4, dtype=torch.int32)
    y = torch.zeros(4, 8, 256).bfloat16()
    for _ in range(2):
        with watching() as seen:
            _, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, 4, 8, totals, return_recv_hook=True)
            hook()
            buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=True)[2]()
    assert seen.launches == SIX_LAUNCHES
    assert not seen.host_reads
    # The outputs and the handle, and no message: data, scales, counts, src_info, layout_range, ids, routes, sums.
    assert seen.allocations == [256, 8192, 16, 128, 64, ids.nbytes, len(x) * 8, 80, x.nbytes]


def count_allocations_for_the_worst_case(rank):
    buffer, case = Buffer(world()), Case([4, 3], 256)
    x, ids, weights = case.x[rank], case.ids[rank], case.weights[rank]
    per_expert = buffer.get_dispatch_layout(ids, 8)[2]
    for _ in range(2):
        with watching() as seen:
            *received, _, handle, _ = buffer.dispatch(x, None, None, None, None, per_expert, ids, weights, 1, 8)
            combined = buffer.combine(received[0], handle, received[2])[:2]
    returned = *received, *combined, handle.route.positions, handle.route.output_rows, handle.route.labels
    assert sorted(seen.allocations) == sorted(tensor.nbytes for tensor in returned)


def test_fixed_shapes_allocate_only_what_they_return_and_a_low_latency_layer_is_six_launches():
    run(interpreted, 2, "torch", (count_launches,), (count_allocations_for_the_worst_case,))


def prove_kernels(rank):
    proofs = Proofs(Sizes(rank, 1, CPU, 2, 2, 128, 2, 2), world())
    proofs.kernels()
    proofs.launches()
    with mock.patch("pyrosome.check.proofs.MOST_LAUNCHES", 5), pytest.raises(Mismatch, match="it launched"):
        proofs.launches()


def test_the_check_compares_the_kernels_and_counts_their_launches():
    run(interpreted, 1, "torch", (prove_kernels,))


def launch_on_fake_cuda_tensors(rank):
    from pyrosome.ep.gpu.kernels import fused

    buffer, ep_buffer = Buffer(world()), EPBuffer(world())
    with fake_cuda(fused, mock.Mock()), mock.patch.object(fused, "launch"):
        x, ids, weights = fake_batch(4 - rank)
        with watching() as seen:
            fixed_calls(buffer, ep_buffer, x, ids, weights)
        assert not seen.host_reads
        with watching() as seen:
            (data, _), _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 8)
            buffer.low_latency_combine(x.new_empty(data.shape), ids, weights, handle)
        assert seen.launches == SIX_LAUNCHES


@on_linux
def test_launching_reads_no_value_of_a_fake_cuda_tensor():
    run(launch_on_fake_cuda_tensors, 2, "auto")


def try_on_first_use(rank):
    from pyrosome.ep.gpu.kernels import fused

    assert kernels.tried_on(CPU) is fused
    right = fused.pack

    def one_bit_off(rows, packing, out):
        right(rows, packing, out)
        out.memory[0, 0] ^= 1

    for fault, words in (one_bit_off, "differ .* in packing"), (mock.Mock(side_effect=OSError("no ptxas")), "no ptxas"):
        with mock.patch.object(fused, "pack", fault), pytest.warns(RuntimeWarning, match=words):
            assert kernels.tried_on(CPU) is reference


def test_kernels_that_fail_their_trial_give_way_with_a_warning():
    run(interpreted, 1, "torch", (try_on_first_use,))


def do_without_triton(rank):
    with mock.patch.dict("sys.modules", triton=None), pytest.warns(RuntimeWarning, match="install Triton"):
        assert kernels.tried_on(CPU) is reference


def test_triton_is_optional():
    run(do_without_triton, 1, "torch")


class CompiledBeside:
    """Kernels that Triton specialises and compiles as it would on a GPU, up to machine code. The reference runs."""

    def __init__(self, architecture):
        import triton
        from triton.backends.compiler import GPUTarget

        self.architecture, self.ptx = architecture, {}
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))

    def _compile(self, program, grid, *arguments, **sizes):
        kernel = program.warmup(*arguments, grid=grid, enable_fp_fusion=False, **sizes)
        assert kernel.asm["cubin"] and f".target sm_{self.architecture}" in kernel.asm["ptx"]
        self.ptx.setdefault(program.__name__, set()).add(kernel.asm["ptx"])

    def __getattr__(self, name):
        from pyrosome.ep.gpu.kernels import fused

        def both(*arguments, **options):
            with mock.patch.object(fused, "launch", self._compile):
                getattr(fused, name)(*arguments, **options)
            getattr(reference, name)(*arguments, **options)

        return both


def compile_for(rank, cache):
    os.environ.update(TRITON_CACHE_DIR=cache, TRITON_INTERPRET="0")
    compiled = CompiledBeside([80, 90][rank])
    with mock.patch("pyrosome.ep.gpu.local.kernels_for", lambda device: compiled):
        buffer = Buffer(world())
    # DeepSeek-V3's sizes, with FP8 and hooks, and with neither.
    for seed, fp8 in enumerate([True, False]):
        check_low_latency(buffer, Case([3, 2], 7168, 256, 8, fp8, seed=seed))
    for name in "pack", "spread", "sum_rows":
        assert all("st.global.v4" in ptx for ptx in compiled.ptx[name]), f"{name} does not write 16 bytes at a time"

    assert first_difference(compiled, reference, CPU) is None
    assert set(compiled.ptx) == {"count", "pack", "place", "spread", "pack_weights", "sum_rows", "gather"}


def test_the_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    run(compile_for, 2, "torch", str(tmp_path))
