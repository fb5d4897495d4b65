"""What the GPU path keeps on one device: its stream, kernels and flags."""

from __future__ import annotations

import torch

from ...errors import UnsupportedError
from ..streams import stream_for
from .control import Control
from .faults import Faults
from .kernels import kernels_for


class Local:
    def __init__(self, control: Control, device: torch.device) -> None:
        self.device, self.stream = device, stream_for(device)
        self.refuse_capture("a buffer's first call on a device", "make that call once before capturing")
        self.kernels = kernels_for(device)
        self.faults = Faults(control.rank, control.size, device, control.look_up)
        # The first call may start without waiting for the caller's stream, which is clearing the flags.
        self.stream.synchronize()

    def refuse_capture(self, what: str, remedy: str) -> None:
        if self.stream.is_capturing():
            raise UnsupportedError(f"CUDA graph capture cannot hold {what}, which needs the host; {remedy}")
