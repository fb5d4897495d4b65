"""Chooses between the fused kernels and their reference."""

from __future__ import annotations

import os
import warnings
from functools import cache

import torch

from . import reference
from .interface import Kernels
from .trial import first_difference


@cache
def kernels_for(device: torch.device) -> Kernels:
    """The fused kernels on a GPU where they pass their trial, or on a CPU under Triton's interpreter."""
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        from . import fused

        return fused
    if device.type != "cuda":
        return reference
    with torch.cuda.device(device):
        return tried_on(device)


def tried_on(device: torch.device) -> Kernels:
    try:
        from . import fused

        difference = first_difference(fused, reference, device)
        if difference is None:
            return fused
        cause = f"they differ from the reference in {difference}"
    except ImportError as error:
        cause = f"{error}; install Triton"
    except Exception as error:
        # Triton's errors have no common base, and come from compilers and the driver too.
        cause = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"Pyrosome's fused kernels are not used on {device} ({cause}); the slower PyTorch ones take their place",
        RuntimeWarning,
        stacklevel=2,
    )
    return reference
