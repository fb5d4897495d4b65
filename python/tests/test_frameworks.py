"""The calls of SGLang 1.0.1 and vLLM 0.35.0, with their keywords and in their order, through the `deep_ep` shim."""

import importlib.metadata
import subprocess
import sys

import pytest
import torch
from ranks import over_every_path, run, world
from reference import Case, aligned, gain, part, run_slots, same

BATCHES = [Case([9, 0], 512, 8, 3, fp8=True, routing="holes"), Case([2, 5], 512, 8, 3, fp8=True, seed=1)]


@pytest.fixture(scope="module")
def shim():
    command = [sys.executable, "-m", "pyrosome.shim"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def with_shim(rank, folder, sequences):
    sys.path.insert(0, folder)
    import deep_ep

    for sequence in sequences:
        sequence(rank, deep_ep)


def test_installing_the_package_does_not_claim_deep_eps_name():
    assert not [
        file
        for file in importlib.metadata.files("pyrosome")
        if file.parts[0] != "pyrosome" and "dist-info" not in file.parts[0]
    ]


def layout_keywords(layout):
    names = "num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank"
    return dict(zip(names, layout[:4], strict=True))


def sglang_auto_mode(rank, deep_ep):
    """Prefill, then two decode batches whose stages alternate, twice over on one buffer."""
    from deep_ep import Buffer, Config
    from deep_ep.utils import EventHandle, EventOverlap

    tuned = Config(**{"num_sms": 24, "num_max_nvl_chunked_send_tokens": 8, "num_max_rdma_chunked_recv_tokens": 128})
    configs = Buffer.get_dispatch_config(2), Buffer.get_combine_config(2), Config(64, 12, 80, 6, 128), tuned
    nvl_bytes = max(config.get_nvl_buffer_size_hint(1024, 2) for config in configs)
    rdma_bytes = max(tuned.get_rdma_buffer_size_hint(1024, 2), Buffer.get_low_latency_rdma_size_hint(16, 512, 2, 8))
    buffer = Buffer(
        world(), nvl_bytes, rdma_bytes, low_latency_mode=True, num_qps_per_rank=Buffer.num_sms, allow_mnnvl=False
    )
    assert buffer.get_comm_stream() is torch.cpu.current_stream()
    assert buffer.group_size == 2 and buffer.low_latency_mode
    overlapped = {"async_finish": True, "allocate_on_comm_stream": True}
    for case, hooked in zip(BATCHES, (True, False), strict=True):
        ids = case.ids[rank]
        layout = buffer.get_dispatch_layout(ids, 8, previous_event=Buffer.capture(), **overlapped)
        recv_x, recv_ids, _, counts, handle, event = buffer.dispatch(
            case.sent()[rank],
            topk_idx=ids,
            topk_weights=case.weights[rank],
            previous_event=layout[4],
            expert_alignment=128,
            config=tuned,
            **layout_keywords(layout) | overlapped,
        )
        event.current_stream_wait()
        assert counts == [aligned(count, 128) for count in case.counts(rank)]
        y = case.run_experts(rank, recv_x, recv_ids)
        y, _, event = buffer.combine(y, handle, previous_event=EventOverlap(EventHandle()), config=None, **overlapped)
        with event:
            assert event.event is not None
        same(y, case.combined(rank))

        buffer.clean_low_latency_buffer(16, 512, 8)
        ending = {"async_finish": not hooked, "return_recv_hook": hooked}
        scaling = {"use_fp8": True, "round_scale": hooked, "use_ue8m0": hooked}
        dispatches = [buffer.low_latency_dispatch(b.x[rank], b.ids[rank], 16, 8, **scaling | ending) for b in BATCHES]
        combines = []
        for batch, (recv_x, counts, handle, event, hook) in zip(BATCHES, dispatches, strict=True):
            hook() if hooked else event.current_stream_wait()
            routing = {"topk_idx": batch.ids[rank], "topk_weights": batch.weights[rank], "handle": handle}
            combines.append(buffer.low_latency_combine(x=run_slots(batch, rank, recv_x, counts), **routing | ending))
        for batch, (y, event, hook) in zip(BATCHES, combines, strict=True):
            hook() if hooked else event.current_stream_wait()
            same(y, batch.combined(rank, weighted=True))


def sglang_v2(rank, deep_ep):
    """The expanded layout, of exact size for prefill and of fixed size for decode."""
    buffer = deep_ep.ElasticBuffer(
        world(),
        num_max_tokens_per_rank=16,
        hidden=512,
        num_topk=3,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    assert buffer.num_bytes > 0
    for case, prefill in zip(BATCHES, (True, False), strict=True):
        data, scales = case.sent(round_scale=True, use_ue8m0=True)[rank]
        recv_x, recv_ids, weights, handle, event = buffer.dispatch(
            (data, scales.t().contiguous().t()),
            topk_idx=case.ids[rank],
            topk_weights=case.weights[rank],
            num_experts=8,
            num_max_tokens_per_rank=16,
            expert_alignment=128,
            num_sms=0,
            use_tma_aligned_col_major_sf=True,
            do_cpu_sync=prefill,
            do_expand=True,
        )
        assert event.event is None and recv_ids is None and weights.shape == (len(recv_x[0]),)
        assert prefill or len(weights) == aligned(2 * 16 * 3 + 127 * 4, 128)
        y, start = torch.full(recv_x[0].shape, torch.nan).bfloat16(), 0
        for expert, end in zip(case.own(rank), handle.psum_num_recv_tokens_per_expert.tolist(), strict=True):
            y[start:end] = case.values(part(recv_x, slice(start, end))) * gain(expert) * weights[start:end, None]
            start = aligned(end, 128)
        same(buffer.combine(y, handle=handle, topk_weights=None)[0], case.combined(rank, weighted=True))


def vllm_high_throughput(rank, deep_ep):
    """Two micro-batches are dispatched before either is combined."""
    buffer = deep_ep.Buffer(
        group=world(),
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    deep_ep.Buffer.set_num_sms(20)
    dispatches = []
    for case in BATCHES:
        tail = {"previous_event": buffer.capture(), "async_finish": False, "allocate_on_comm_stream": False}
        layout = buffer.get_dispatch_layout(topk_idx=case.ids[rank], num_experts=8, **tail)
        routing = layout_keywords(layout) | {"topk_idx": case.ids[rank], "topk_weights": case.weights[rank]}
        config = deep_ep.Buffer.get_dispatch_config(2)
        dispatches.append(
            buffer.dispatch(x=case.sent()[rank], handle=None, expert_alignment=1, config=config, **routing | tail)
        )
    for case, (recv_x, recv_ids, _, counts, handle, event) in zip(BATCHES, dispatches, strict=True):
        assert isinstance(event, deep_ep.EventOverlap) and event.event is None and counts == case.counts(rank)
        y, config = case.run_experts(rank, recv_x, recv_ids), deep_ep.Buffer.get_combine_config(2)
        same(buffer.combine(x=y, handle=handle, topk_weights=None, config=config, **tail)[0], case.combined(rank))
    buffer.destroy()


def vllm_low_latency(rank, deep_ep):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=16, hidden=512, num_ranks=2, num_experts=8
    )
    buffer = deep_ep.Buffer(
        group=world(),
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=hint,
        low_latency_mode=True,
        num_qps_per_rank=4,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=False,
    )
    ending = {"async_finish": False, "return_recv_hook": True}
    for case in BATCHES:
        ids, out = case.ids[rank], torch.empty_like(case.x[rank])
        recv_x, counts, handle, _, hook = buffer.low_latency_dispatch(
            case.x[rank], ids, 16, 8, use_fp8=True, round_scale=False, use_ue8m0=False, **ending
        )
        hook()
        assert recv_x[0].is_contiguous() and recv_x[1].shape == (4, 32, 4)
        y = run_slots(case, rank, recv_x, counts)
        buffer.low_latency_combine(y, ids, case.weights[rank], handle, zero_copy=False, out=out, **ending)[2]()
        same(out, case.combined(rank, weighted=True))
    buffer.destroy()


def vllm_v2(rank, deep_ep):
    """Outputs of fixed size, whose filled part the handle gives."""
    buffer = deep_ep.ElasticBuffer(
        group=world(),
        num_max_tokens_per_rank=64,
        hidden=512,
        num_topk=3,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        num_allocated_qps=9,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=False,
        explicitly_destroy=True,
    )
    assert buffer.get_theoretical_num_sms(num_experts=8, num_topk=3) == 0
    for case, cap in zip(BATCHES, (16, 8), strict=True):
        recv_x, recv_ids, _, handle, _ = buffer.dispatch(
            x=case.sent()[rank],
            topk_idx=case.ids[rank].to(deep_ep.topk_idx_t),
            topk_weights=case.weights[rank],
            num_experts=8,
            num_max_tokens_per_rank=min(cap, buffer.num_max_tokens_per_rank),
            do_expand=False,
            do_cpu_sync=False,
            async_with_compute_stream=False,
        )
        assert isinstance(handle, deep_ep.EPHandle) and len(recv_ids) == 2 * cap
        assert handle.psum_num_recv_tokens_per_scaleup_rank[-1] == len(case.arrivals(rank))
        y = case.run_experts(rank, recv_x, recv_ids)
        y, _, event = buffer.combine(
            x=y, handle=handle, topk_weights=None, async_with_compute_stream=True, allocate_on_comm_stream=True
        )
        event.current_stream_wait()
        same(y, case.combined(rank))
    buffer.destroy()


def deferred_epilogues(rank, deep_ep):
    buffer, case = deep_ep.EPBuffer(world(), num_max_tokens_per_rank=16), BATCHES[1]
    later = {"async_with_compute_stream": True, "defer_epilogue": True, "previous_event": deep_ep.EPBuffer.capture()}
    recv_x, recv_ids, _, handle = buffer.dispatch(case.sent()[rank], case.ids[rank], num_experts=8, **later).wait()
    y, weights = buffer.combine(case.run_experts(rank, recv_x, recv_ids), handle, **later).current_stream_wait()
    same(y, case.combined(rank))
    assert weights is None


@over_every_path
def test_sequences(shim, transport):
    sequences = [sglang_auto_mode, sglang_v2, vllm_high_throughput, vllm_low_latency, vllm_v2, deferred_epilogues]
    run(with_shim, 2, transport, shim, sequences)
