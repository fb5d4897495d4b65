"""FP8 E4M3 with one scale per 128 channels, in PyTorch operations that run on any device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

CHANNELS = 128
_LARGEST = 448.0
_SMALLEST_AMAX = 1e-4
_MANTISSA_BITS = 23


def scale_packs(hidden: int, use_ue8m0: bool) -> int:
    """How many 4-byte scale elements one row has."""
    return -(-hidden // (CHANNELS * 4 if use_ue8m0 else CHANNELS))


def _blocks(x: Tensor) -> Tensor:
    hidden = x.shape[-1]
    return pad(x.float(), (0, -hidden % CHANNELS)).reshape(*x.shape[:-1], scale_packs(hidden, False), CHANNELS)


def per_token_cast_to_fp8(x: Tensor, round_scale: bool = False, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Gives (data, scales) with x ≈ data × scale. UE8M0 scales are powers of two, packed four to an int32.

    An infinity or NaN becomes NaN, and does not count towards the scale of its neighbours.
    """
    blocks = _blocks(x)
    amax = blocks.abs().nan_to_num_(nan=0, posinf=0).amax(-1).clamp(min=_SMALLEST_AMAX)
    # Given a plain number, a GPU would multiply by its reciprocal, and round otherwise.
    largest = torch.full_like(amax, _LARGEST)
    scales = amax / largest
    if round_scale or use_ue8m0:
        exponents = (scales.view(torch.int32) + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
        scales = (exponents << _MANTISSA_BITS).view(torch.float32)
        factors = scales.reciprocal()
    else:
        factors = largest / amax
    # Some versions of PyTorch would cast an infinity to the largest number.
    scaled = (blocks * factors.unsqueeze(-1)).nan_to_num_(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)
    data = scaled.copysign_(blocks).flatten(-2)[..., : x.shape[-1]].to(torch.float8_e4m3fn).contiguous()
    if use_ue8m0:
        packed = scales.new_zeros((*scales.shape[:-1], scale_packs(x.shape[-1], True)), dtype=torch.int32)
        packed.view(torch.uint8)[..., : scales.shape[-1]] = exponents
        return data, packed
    return data, scales


def per_token_cast_back(x_fp8: Tensor, x_scales: Tensor) -> Tensor:
    """The BF16 values that FP8 data and its float32 or UE8M0 scales stand for."""
    blocks = _blocks(x_fp8)
    if x_scales.dtype == torch.int32:
        exponents = x_scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)[..., : blocks.shape[-2]]
        x_scales = (exponents.int() << _MANTISSA_BITS).view(torch.float32)
    return (blocks * x_scales.unsqueeze(-1)).flatten(-2)[..., : x_fp8.shape[-1]].bfloat16().contiguous()


def column_major(scales: Tensor) -> Tensor:
    """A copy of [rows, packs] scales whose columns are contiguous and start 16 bytes apart, as TMA wants them."""
    rows, packs = scales.shape
    return scales.new_empty((packs, rows + -rows % 4)).t()[:rows].copy_(scales)
