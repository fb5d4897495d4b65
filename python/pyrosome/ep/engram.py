"""Engram: read-only tables, sharded over the ranks and fetched by global row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError, UnsupportedError
from . import checks, fp8
from .base import SIZE_UNIT, BufferBase, current_gpu
from .delivery import as_tokens
from .exchange import Checked, Exchange, Rows, Tables, align, as_bits
from .gpu.control import Control
from .gpu.mapped_tables import tables_in_host_memory
from .hooks import Hook
from .pool import CPU

MakeTables = Callable[[Sequence[int], int], Tables | None]


class Storage:
    """Tables of one type and width. Every rank keeps the scales of all rows, as in DeepEP."""

    def __init__(
        self,
        exchange: Exchange[Any],
        rows: Sequence[int],
        hidden: int,
        dtype: torch.dtype,
        packs: int,
        preferred: MakeTables | None,
    ) -> None:
        with Checked(exchange):
            if not isinstance(rows, Sequence) or not rows:
                raise InputError(f"num_entries_per_layer must list this rank's rows in each layer, not {rows!r}")
            rows = [checks.count("each of num_entries_per_layer", count) for count in rows]
            if not isinstance(dtype, torch.dtype):
                raise InputError(f"dtype must be a torch.dtype, not {dtype!r}")
            row_bytes = checks.count("hidden", hidden, 1) * dtype.itemsize
            self._packs = checks.count("the number of scales per row", packs)
        exchange.barrier()
        self._exchange, self._dtype = exchange, dtype
        self._tables = (preferred and preferred(rows, row_bytes)) or exchange.tables(rows, row_bytes)
        self.shards = [shard.view(dtype) for shard in self._tables.shards]
        self._scales: list[Tensor] = []

    def write(self, storages: Sequence[Tensor], sfs: Sequence[Tensor] | None) -> None:
        with Checked(self._exchange):
            sources = [
                checks.target("each storage", storage, shard.shape, (self._dtype,), None)
                for storage, shard in zip(self._per_layer("storages", storages), self.shards, strict=True)
            ]
            if (sfs is None) != (self._packs == 0):
                raise InputError(f"num_sf_packs is {self._packs}; pass sfs exactly if it is positive")
            scales = [
                checks.target("each scale table", table, (total, self._packs), checks.SCALES, None)
                for table, total in zip(
                    self._per_layer("sfs", sfs) if self._packs else (), self._tables.total_rows, strict=False
                )
            ]
        self.barrier()
        for shard, source in zip(self.shards, sources, strict=True):
            as_bits(shard).copy_(as_bits(source))
        # Row -1 reads the added zeros.
        self._scales = [torch.nn.functional.pad(table, (0, 0, 0, 1)) for table in scales]
        self.barrier()

    def barrier(self) -> None:
        self._tables.drain()
        self._exchange.barrier()

    def _per_layer(self, name: str, values: object) -> Sequence[object]:
        if not isinstance(values, Sequence) or len(values) != len(self.shards):
            raise InputError(f"{name} must be a list of {len(self.shards)} tensors, one for each layer")
        return values

    def fetch(self, indices: Tensor, column_major: bool, layered: bool = True) -> list[Hook[Rows]]:
        with Checked(self._tables):
            shape = (len(self.shards), None, None) if layered else (None, None)
            indices = checks.target("indices", indices, shape, checks.INDEX, None)
            if indices.is_cuda and torch.cuda.is_current_stream_capturing():
                if {self._tables.device, *(table.device for table in self._scales)} != {indices.device}:
                    raise UnsupportedError(
                        "CUDA graph capture cannot hold a fetch that passes through the host; "
                        "keep the ranks on one host, and the scales on the GPU"
                    )
            if self._packs and not self._scales:
                raise InputError("the tables have no scales yet; pass them to write as sfs")
        tokens, entries = indices.shape[-2:]
        # A copy, since the hooks may run after the caller has reused its tensor.
        rows = indices.to(self._tables.device, torch.int64, copy=True, memory_format=torch.contiguous_format)
        rows = rows.view(len(self.shards), tokens * entries)
        device, scales = indices.device, self._scales

        def finish(layer: int, wait: Callable[[], Tensor]) -> Rows:
            found = wait()
            data = found.view(tokens, entries * found.shape[1]).to(device)
            if not scales:
                return Rows(_typed(data, self._dtype))
            table, wanted = scales[layer], rows[layer].to(scales[layer].device)
            # A GPU reports a bad row only later.
            wanted = wanted.masked_fill((wanted < 0) | (wanted >= len(table)), len(table) - 1)
            factors = table.index_select(0, wanted).view(tokens, entries * self._packs).to(device)
            return Rows(_typed(data, self._dtype), fp8.column_major(factors) if column_major else factors)

        return [Hook(partial(finish, layer, wait)) for layer, wait in enumerate(self._tables.fetch(rows))]


def _typed(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.view(dtype) if data.shape[1] else data.new_empty(data.shape, dtype=dtype)


def pinned_tables(buffer: BufferBase) -> MakeTables | None:
    """Ranks on one host that all use a GPU keep their tables in memory that each of those GPUs can read."""
    if not isinstance(buffer.group, dist.ProcessGroup) or buffer.get_physical_domain_size()[0] > 1:
        return None

    def make(rows: Sequence[int], row_bytes: int) -> Tables | None:
        if not all(buffer._all_gather(torch.cuda.is_initialized())):
            return None
        return tables_in_host_memory(Control(buffer.group, buffer._timeout), current_gpu(), rows, row_bytes)

    return make


def storage_sizes(fetched_rows: int, stored_rows: int, row_bytes: int) -> tuple[int, int]:
    return align(fetched_rows * row_bytes, SIZE_UNIT), align(stored_rows * row_bytes, SIZE_UNIT)


class EngramBuffer(BufferBase):
    """One table per layer. Storage is on the current GPU if there is one and `use_cpu_rdma_storage` is false."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_gpu_bytes: int,
        num_rdma_storage_bytes: int,
        use_cpu_rdma_storage: bool,
        num_allocated_qps: int,
        qp_depth: int,
        restrict_rd_atomic: bool = False,
        allow_hybrid_mode: bool = True,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        super().__init__(group, num_gpu_timeout_secs, explicitly_destroy)
        self.num_gpu_bytes, self.num_rdma_storage_bytes = num_gpu_bytes, num_rdma_storage_bytes
        self.use_cpu_rdma_storage, self.num_allocated_qps = use_cpu_rdma_storage, num_allocated_qps
        self._last_device = CPU if use_cpu_rdma_storage or not torch.cuda.is_available() else current_gpu()
        self._storage: Storage | None = None

    @staticmethod
    def get_storage_size_hint(
        group: dist.ProcessGroup,
        num_entries_per_layer: Sequence[int],
        hidden: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        dtype: torch.dtype = torch.bfloat16,
        num_sf_packs: int = 0,
    ) -> tuple[int, int]:
        """The bytes of a fetch from every layer, and of this rank's shards. Neither needs reserving."""
        fetched = len(num_entries_per_layer) * num_max_tokens * num_entries_per_token
        return storage_sizes(fetched, sum(num_entries_per_layer), hidden * dtype.itemsize)

    @staticmethod
    def get_theoretical_config(
        group: dist.ProcessGroup,
        num_layers: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        num_max_read_requests_per_qp: int = 16,
    ) -> tuple[int, int, bool]:
        """(num_qps, qp_depth, restrict_rd_atomic), which the constructor takes and ignores."""
        return 1, 1, False

    def set_config(
        self,
        num_entries_per_layer: Sequence[int],
        hidden: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        dtype: torch.dtype = torch.bfloat16,
        num_sf_packs: int = 0,
    ) -> None:
        """Makes tables of zeros. The counts are this rank's rows, and may differ from other ranks'. Collective."""
        preferred = pinned_tables(self) if self.use_cpu_rdma_storage else None
        self._storage = Storage(self._exchange_for(None), num_entries_per_layer, hidden, dtype, num_sf_packs, preferred)

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Returns once every rank has called it, and its device has finished with the tables."""
        self._storage.barrier() if self._storage else super().barrier()

    def _configured(self) -> Storage:
        self._check_alive()
        if self._storage is None:
            raise InputError("there are no tables yet; call set_config on every rank first")
        return self._storage

    def get_storage_tensors(self) -> list[Tensor]:
        """This rank's shards, which outlive the buffer. Call barrier() between writing to them and any fetch."""
        return list(self._configured().shards)

    def write(self, storages: Sequence[Tensor], sfs: Sequence[Tensor] | None = None) -> None:
        """Copies this rank's shards in, between two barriers. `sfs` cover all ranks' rows."""
        self._configured().write(storages, sfs)

    def fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = True
    ) -> list[Callable[[], Any]]:
        """Starts fetching [layers, tokens, entries] rows; -1 gives zeros.

        Each layer's hook gives [tokens, entries × hidden], or a pair of that and its scales.
        """
        hooks = self._configured().fetch(indices, use_tma_aligned_col_major_sf)
        return [partial(lambda hook: as_tokens(hook()), hook) for hook in hooks]

    def destroy(self) -> None:
        super().destroy()
        self._storage = None
