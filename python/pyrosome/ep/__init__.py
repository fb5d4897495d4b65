"""DeepEP's dispatch, combine and Engram, with its names, argument order and return values."""

import torch

from ..errors import (
    Error,
    InputError,
    OutOfRangeError,
    PeerLostError,
    PeerTimeoutError,
    RefusedError,
    SetupError,
    UnsupportedError,
)
from .buffer import Buffer, Config
from .engram import EngramBuffer
from .ep_buffer import EPBuffer
from .ep_handle import EPHandle
from .events import EventHandle, EventOverlap
from .exchange import Link, experts_of
from .fp8 import per_token_cast_back, per_token_cast_to_fp8

ElasticBuffer = EPBuffer
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "Error",
    "EventHandle",
    "EventOverlap",
    "InputError",
    "Link",
    "OutOfRangeError",
    "PeerLostError",
    "PeerTimeoutError",
    "RefusedError",
    "SetupError",
    "UnsupportedError",
    "experts_of",
    "per_token_cast_back",
    "per_token_cast_to_fp8",
    "topk_idx_t",
]
