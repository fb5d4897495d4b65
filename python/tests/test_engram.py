"""Engram fetches match indexing the whole table."""

import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import expect_resources, on_linux, only_rank_fails, over_every_path, resources, run, world
from reference import same

from pyrosome.ep import ElasticBuffer, EngramBuffer, Error, InputError, OutOfRangeError, per_token_cast_to_fp8


def new_buffer(use_cpu_storage=True):
    sizes = EngramBuffer.get_storage_size_hint(world(), [256], 256, 8, 4, torch.bfloat16, 0)
    tuning = EngramBuffer.get_theoretical_config(world(), 1, 8, 4)
    return EngramBuffer(world(), *sizes, use_cpu_storage, *tuning, explicitly_destroy=True)


def table(rows, hidden, seed=0):
    return torch.randn(rows, hidden, generator=torch.Generator().manual_seed(seed)).bfloat16()


def looked_up(whole, indices):
    bits = whole.view(torch.uint8)
    return (bits[indices] * (indices >= 0)[..., None]).flatten(1).view(whole.dtype)


def fetch_with_either_storage(rank):
    whole = table(512, 256)
    torch.manual_seed(rank)
    for use_cpu_storage in True, False:
        buffer = new_buffer(use_cpu_storage)
        buffer.set_config([256], 256, 8, 4, torch.bfloat16, 0)
        buffer.write([whole.chunk(2)[rank]])
        indices = torch.randint(512, (1, 8, 4), dtype=torch.int32)
        (hook,) = buffer.fetch(indices)
        same(hook(), whole[indices[0]].view(8, 4 * 256))
        (shard,) = buffer.get_storage_tensors()
        buffer.destroy()
        buffer.destroy()
        same(shard.cpu(), whole.chunk(2)[rank])
        with pytest.raises(Error, match="destroyed"):
            buffer.fetch(indices)


@over_every_path
def test_two_processes_with_either_storage_flag(transport):
    run(fetch_with_either_storage, 2, transport)


def fetch_uneven_layers(rank):
    shares, buffer = [[5, 0, 9], [1, 2, 3]], new_buffer()
    wholes = [table(sum(share), 200, seed) for seed, share in enumerate(shares)]
    torch.manual_seed(rank)
    indices = torch.stack([torch.randint(-1, len(whole), ([7, 0, 30][rank], 3)) for whole in wholes])

    buffer.set_config([share[rank] for share in shares], 200, 8, 3)
    for shard, whole, share in zip(buffer.get_storage_tensors(), wholes, shares, strict=True):
        assert not shard.any()
        shard.copy_(whole.split(share)[rank])
    buffer.barrier()
    reused = indices.clone()
    hooks = buffer.fetch(reused)
    reused.zero_()
    for layer in 1, 0, 1:
        same(hooks[layer](), looked_up(wholes[layer], indices[layer]))
    buffer.barrier()

    data, scales = zip(*map(per_token_cast_to_fp8, wholes), strict=True)
    buffer.set_config([share[rank] for share in shares], 200, 8, 3, torch.float8_e4m3fn, 2)
    buffer.write([whole.split(share)[rank] for whole, share in zip(data, shares, strict=True)], scales)
    for column_major in True, False:
        for layer, hook in enumerate(buffer.fetch(indices, 0, column_major)):
            found, found_scales = hook()
            same(found, looked_up(data[layer], indices[layer]))
            same(found_scales, looked_up(scales[layer], indices[layer]))
            assert found_scales.stride(0 if column_major else 1) == 1


@over_every_path
def test_uneven_shards_repeated_rows_and_fp8_on_several_layers(transport):
    run(fetch_uneven_layers, 3, transport)


def fetch_through_an_elastic_buffer(rank):
    gpu_bytes, cpu_bytes = ElasticBuffer.get_engram_storage_size_hint(10, 128, 6)
    buffer = ElasticBuffer(world(), gpu_bytes + cpu_bytes, cpu_bytes)
    indices = torch.tensor([[0, 19, -1], [10, 9, 9]], dtype=torch.int32)
    with pytest.raises(InputError, match="engram_write"):
        buffer.engram_fetch(indices)
    whole = table(20, 128)
    for data, scales in (whole, None), per_token_cast_to_fp8(whole):
        buffer.engram_write(data.chunk(2)[rank], scales)
        found, found_scales = buffer.engram_fetch(indices)()
        same(found, looked_up(data, indices))
        assert found_scales is None if scales is None else torch.equal(found_scales, looked_up(scales, indices))


@over_every_path
def test_elastic_buffer(transport):
    run(fetch_through_an_elastic_buffer, 2, transport)


def pass_bad_arguments(rank, one_sided):
    buffer, whole, odd = new_buffer(), table(8, 16), rank == 1
    with pytest.raises(InputError, match="set_config"):
        buffer.get_storage_tensors()
    with only_rank_fails(1, InputError, "num_entries_per_layer"):
        buffer.set_config([-4 if odd else 4], 16, 1, 1)
    with pytest.raises(Error):
        buffer.set_config([4], 16 + odd, 1, 1)
    buffer.set_config([4], 16, 1, 1)
    shard = whole.chunk(2)[rank]
    buffer.write([shard])
    for bad, words in ([shard[1:]], "shape"), ([shard.float()], "bfloat16"), ([shard] * 2, "one for each layer"):
        with only_rank_fails(1, InputError, words):
            buffer.write(bad if odd else [torch.zeros_like(shard)])

    good = torch.tensor([[[-1, 7, 0]]])
    for bad, kind, words in (
        (good + 1, OutOfRangeError, "row 8"),
        (good - 1, OutOfRangeError, "row -2"),
        (good[0], InputError, "indices must have shape"),
    ):
        if odd or not one_sided:
            with only_rank_fails(1, kind, words):
                buffer.fetch(bad if odd else good)
        same(buffer.fetch(good)[0](), looked_up(whole, good[0]))


@over_every_path
def test_bad_rows_and_shapes_leave_the_tables_as_they_were(transport):
    run(pass_bad_arguments, 2, transport, transport != "torch" or sys.platform == "linux")


def fetch_from_an_absent_owner(rank):
    # Over the group's all-to-all, the first buffer leaves sockets that belong to the group.
    new_buffer().barrier()
    before, buffer, whole = resources(), new_buffer(), table(8, 16)
    buffer.set_config([4], 16, 1, 1)
    buffer.write([whole.chunk(2)[rank]])
    indices = torch.tensor([[[7, 4, 7, 0]]])
    for owner_has_left in False, True:
        if rank == 1 and owner_has_left:
            buffer.destroy()
        dist.barrier()
        if rank == 0:
            same(buffer.fetch(indices)[0](), looked_up(whole, indices[0]))
        dist.barrier()
    buffer.destroy()
    expect_resources(before)


@on_linux
@over_every_path
def test_the_owner_takes_no_part_and_may_destroy_first(transport):
    run(fetch_from_an_absent_owner, 2, transport)


def fetch_without_mappings(rank):
    with mock.patch("socket.gethostname", lambda: "aba"[rank]):
        fetch_uneven_layers(rank)
    elsewhere = mock.patch("os.readlink", lambda _: "/another/file") if rank == 1 else nullcontext()
    with elsewhere, pytest.warns(RuntimeWarning, match="rank 1: the ranks do not see each other's processes"):
        fetch_uneven_layers(rank)
    copied = mock.patch("pyrosome.ep.gpu.sharing.seen_from", lambda _, tensor: tensor.clone())
    with copied, pytest.warns(RuntimeWarning, match="did not give what the other ranks wrote"):
        fetch_uneven_layers(rank)


@on_linux
def test_rows_are_sent_between_hosts_and_where_a_mapping_fails_its_trial():
    run(fetch_without_mappings, 3, "torch")


def refuse_between_hosts(rank):
    with mock.patch("socket.gethostname", lambda: "ab"[rank]):
        pass_bad_arguments(rank, one_sided=False)


def test_a_collective_fetch_is_refused_on_every_rank():
    run(refuse_between_hosts, 2, "torch")
