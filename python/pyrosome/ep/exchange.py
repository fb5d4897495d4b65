"""What the buffers need of a way between ranks. `native` serves CPU tensors, and `gpu` all others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..errors import Error
from .streams import Stream

Kind = Literal["dispatch", "replay", "combine", "low-latency dispatch", "low-latency combine"]


class Link(NamedTuple):
    """How this rank reaches `peer`, and why not in a faster way."""

    peer: int
    transport: str
    fallback_reason: str | None


class Rows(NamedTuple):
    """Contiguous [rows, hidden] data, with [rows, packs] 4-byte scales if it is quantized."""

    data: Tensor
    scales: Tensor | None = None


class Routing(NamedTuple):
    """Where tokens go. With an `alignment` they arrive as one row per expert chosen, grouped by expert."""

    experts: int
    topk_idx: Tensor
    weights: Tensor | None = None
    alignment: int | None = None
    # If positive, no rank has more tokens, and the call need not learn any size on the host.
    cap: int = 0
    # Tokens per expert as the caller counted them, where `topk_idx` names only ranks.
    claimed_counts: Tensor | None = None


class Scaling(NamedTuple):
    """How a cast to FP8 stores its scales."""

    round_scale: bool
    use_ue8m0: bool


class Slots(NamedTuple):
    """The outputs of a low-latency dispatch. `scales` is [local experts, packs, slots]."""

    data: Tensor
    scales: Tensor | None
    counts: Tensor
    src_info: Tensor
    layout_range: Tensor
    # A copy of the ids, and the caller's running sums of `counts`.
    topk_idx: Tensor
    totals: Tensor | None


# Tokens per rank, per host (None if there is one) and per expert, and whether each token goes to each rank.
Counts = tuple[Tensor, Tensor | None, Tensor, Tensor]


class Route(Protocol):
    """What one dispatch sent and delivered. Sizes that only the device knows are 0 or None."""

    @property
    def top_k(self) -> int: ...
    @property
    def sent_tokens(self) -> int: ...
    @property
    def received_tokens(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def expert_counts(self) -> list[int] | None: ...


class Tables(Protocol):
    """One table of bytes per layer, each sharded over the ranks."""

    device: torch.device
    shards: list[Tensor]
    total_rows: list[int]

    def fetch(self, indices: Tensor) -> list[Callable[[], Tensor]]:
        """Starts fetching [layers, count] rows. Each hook may be called once."""

    def drain(self) -> None:
        """Waits until this rank's device has done its reads and writes."""

    def report(self) -> None:
        """Raises a fault that the device has found."""

    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        """Takes the place of a fetch whose arguments were bad."""


R = TypeVar("R", bound=Route)


class Exchange(ABC, Generic[R]):
    """Arguments are contiguous, on `device`, and checked but for the range of ids. Outputs have `min_rows` or more.

    Work on tensors belongs inside a call of `stream`.
    """

    device: torch.device
    rank: int
    size: int
    stream: Stream
    # Whether a dispatch with a cap cannot make its output any larger than `min_rows`.
    fixes_shapes = False

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, sparse: bool = False) -> Tensor:
        """An output. Little of a `sparse` one will be written."""

    @abstractmethod
    def count(self, topk_idx: Tensor, experts: int, hosts: list[int]) -> Counts:
        """`hosts` numbers each rank's host from 0. Local."""

    @abstractmethod
    def dispatch(self, rows: Rows, routing: Routing, min_rows: int = 0, zero_padding: bool = False) -> tuple[Rows, R]:
        """Sends each token once to every rank that holds one of its experts."""

    @abstractmethod
    def replay(self, rows: Rows, route: R, min_rows: int, zero_padding: bool = False) -> Rows:
        """Sends other rows the same way."""

    @abstractmethod
    def local_experts(self, route: R, rows: int) -> Tensor:
        """[rows, top_k] local ids, or -1."""

    @abstractmethod
    def weights(self, route: R, rows: int, expanded: bool) -> Tensor:
        """[rows] if expanded, else [rows, top_k]; 0 where there is no local expert."""

    @abstractmethod
    def expert_counts(self, route: R) -> Tensor:
        """[local experts] int32."""

    @abstractmethod
    def claimed_counts(self, route: R, claimed: Tensor) -> list[int]:
        """What all ranks say that they sent to this rank's experts, after a dispatch that had `claimed`."""

    @abstractmethod
    def source_counts(self, route: R) -> Tensor:
        """[ranks] int32: the tokens received from each."""

    @abstractmethod
    def metadata(self, route: R, rows: int, cap: int) -> Tensor:
        """[rows, 2 + top_k] int32: source rank × cap + source token, source rank, and expanded rows; or -1."""

    @abstractmethod
    def combine(
        self,
        x: Tensor,
        route: R,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        single_reduction: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Sums each token's rows at its source, and any weights back to [tokens, top_k]."""

    @abstractmethod
    def send_to_slots(
        self, x: Tensor, routing: Routing, scaling: Scaling | None, out: Slots, deferred: bool
    ) -> Callable[[], R]:
        """Starts a low-latency dispatch, which the hook ends. If `deferred`, the inputs are free on return."""

    @abstractmethod
    def send_from_slots(
        self, x: Tensor, route: R, ids: Tensor, dispatched: Tensor, weights: Tensor, out: Tensor, deferred: bool
    ) -> Callable[[], None]:
        """Starts a weighted combine. It skips a row whose weight is 0, or whose id has become -1."""

    @abstractmethod
    def tables(self, rows: Sequence[int], row_bytes: int) -> Tables:
        """New tables of zeros. Collective."""

    @abstractmethod
    def barrier(self) -> None:
        """Waits for all ranks. Like a dispatch, it may be refused."""

    @abstractmethod
    def refuse(self, reason: str, kind: Kind | None = None, cap: object = 0) -> None:
        """Takes the place of a call whose arguments were bad. A `cap` that is no integer stands for the last one."""

    @abstractmethod
    def report(self) -> None:
        """Raises a fault that the device has found."""

    @abstractmethod
    def waited_nanoseconds(self) -> list[int] | None:
        """The time spent waiting for each rank so far, if it is known."""


class Checked:
    """Surrounds the checks before a collective call. If one fails, the other ranks are told and do not wait.

    A fault that the device found in an earlier call fails this one in the same way.
    """

    __slots__ = ("_call", "_cap", "_kind")

    def __init__(self, call: Exchange[Any] | Tables, kind: Kind | None = None, cap: object = 0) -> None:
        self._call, self._kind, self._cap = call, kind, cap

    def __enter__(self) -> None:
        try:
            self._call.report()
        except Error as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            with suppress(Error):
                self._call.refuse(str(error), self._kind, self._cap)


def experts_of(rank: int, num_ranks: int, num_experts: int) -> range:
    """The experts that a rank holds. Where they do not divide evenly, the first ranks hold one more."""
    share, extra = divmod(num_experts, num_ranks)
    start = rank * share + min(rank, extra)
    return range(start, start + share + (rank < extra))


def align(count: int, alignment: int) -> int:
    return count + -count % alignment


def as_bits(tensor: Tensor) -> Tensor:
    """FP8 as bytes, which DLPack and PyTorch's indexing take in every version and on every device."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 and tensor.dtype is not torch.uint8 else tensor


def as_bytes(rows: Rows) -> Rows:
    """Contiguous rows as bytes, and their scales as int32."""
    data, scales = rows
    return Rows(dense_strides(data).view(torch.uint8), None if scales is None else scales.view(torch.int32))


def dense_strides(tensor: Tensor) -> Tensor:
    """A contiguous tensor with the usual strides even in dimensions of size 1, as a view of another type needs."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(tensor.shape)
