"""Checks of arguments. Each returns its argument in the form that an exchange takes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .exchange import Rows

INDEX = (torch.int64, torch.int32)
SUMMED = (torch.bfloat16, torch.float32)
SCALES = (torch.float32, torch.int32)
FLOAT = (torch.float32,)
_LARGEST_COUNT = 2**31 - 1
_MOST_EXPERTS = 1 << 20

Tokens = Tensor | tuple[Tensor, Tensor]
Bias = Tensor | tuple[Tensor, ...] | None
Shape = tuple[int | None, ...]


def count(name: str, value: Any, least: int = 0, most: int = _LARGEST_COUNT) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise InputError(f"{name} must be from {least} to {most}, not {number}")
    return number


def target(
    name: str, value: object, shape: Shape, dtypes: Sequence[torch.dtype], device: torch.device | None
) -> Tensor:
    """A tensor that may be written to. None stands for any size or device, and no `dtypes` for any type."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
    found = value.shape
    fits = len(found) == len(shape)
    for axis, wanted in enumerate(shape):
        if fits and wanted is not None and wanted != found[axis]:
            fits = False
    if not fits:
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} must have shape [{sizes}], not {list(found)}")
    if dtypes and value.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}, but this call runs on {device}; move it there")
    return value.detach() if value.requires_grad else value


def tensor(
    name: str, value: object, shape: Shape, dtypes: Sequence[torch.dtype], device: torch.device | None
) -> Tensor:
    checked = target(name, value, shape, dtypes, device)
    return checked if checked.is_contiguous() else checked.contiguous()


def statistics(name: str, value: object, size: int, device: torch.device) -> Tensor | None:
    return None if value is None else target(name, value, (size,), INDEX, device)


def matrix(name: str, value: object, rows: int | None, dtypes: Sequence[torch.dtype], device: torch.device) -> Tensor:
    checked = tensor(name, value, (rows, None), dtypes, device)
    if not checked.shape[1]:
        raise InputError(f"{name} must have at least one column")
    return checked


def rows(x: object, tokens: int | None, device: torch.device) -> Rows:
    if not isinstance(x, (tuple, list)):
        return Rows(matrix("x", x, tokens, (), device))
    if len(x) != 2:
        raise InputError(f"x must be a tensor or a pair (data, scales), not {len(x)} values")
    data = matrix("x", x[0], tokens, (), device)
    return Rows(data, None if x[1] is None else matrix("the scales of x", x[1], data.shape[0], SCALES, device))


def topk_idx(value: object, tokens: int | None, device: torch.device) -> Tensor:
    ids = matrix("topk_idx", value, tokens, INDEX, device)
    return as_type(ids, torch.int64)


def as_type(ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a cast that changes nothing takes a microsecond."""
    return ids if ids.dtype is dtype else ids.type(dtype)


def topk_weights(value: object, ids: Tensor) -> Tensor | None:
    return None if value is None else tensor("topk_weights", value, ids.shape, FLOAT, ids.device)


def biases(bias: object, tokens: int, x: Tensor) -> list[Tensor]:
    if bias is None:
        return []
    addends = bias if isinstance(bias, (tuple, list)) else (bias,)
    if len(addends) > 2:
        raise InputError(f"bias must be one or two tensors, not {len(addends)}")
    return [tensor("bias", one, (tokens, x.shape[1]), (x.dtype,), x.device) for one in addends if one is not None]


def within_cap(tokens: int, name: str, cap: int) -> None:
    if tokens > cap:
        raise InputError(f"{tokens} tokens are over {name}, which is {cap}; raise it on every rank, or send fewer")


def experts(value: object) -> int:
    return count("num_experts", value, 1, _MOST_EXPERTS)
