"""The handle of a high-throughput dispatch, and the combine that both buffer classes make of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from . import checks
from .exchange import Checked, Exchange, Route, Rows


class Delivery:
    """The route of a dispatch whose output had `rows` rows. `cap` is that of its routing."""

    def __init__(self, exchange: Exchange[Any], route: Route, rows: int, cap: int, expanded: bool = False) -> None:
        self.route, self.rows, self.cap, self.expanded = route, rows, cap, expanded
        self._path = path_of(exchange)

    @staticmethod
    def of(handle: object, exchange: Exchange[Any]) -> Delivery:
        if not isinstance(handle, Delivery):
            raise InputError(f"handle must be the one that dispatch returned, not {type(handle).__name__}")
        if handle._path != path_of(exchange):
            raise InputError("handle comes from a dispatch on another device or group; pass this call's own")
        return handle


def cap_of(handle: object) -> int | None:
    return handle.cap if isinstance(handle, Delivery) else None


def path_of(exchange: Exchange[Any]) -> tuple[type, torch.device, int, int]:
    """What must be the same for one exchange to follow another's route."""
    return type(exchange), exchange.device, exchange.rank, exchange.size


def as_tokens(rows: Rows) -> checks.Tokens:
    return rows.data if rows.scales is None else (rows.data, rows.scales)


def combine(
    exchange: Exchange[Any],
    x: Tensor,
    handle: object,
    topk_weights: Tensor | None,
    bias: checks.Bias,
    single_reduction: bool = False,
) -> tuple[Tensor, Tensor | None]:
    with Checked(exchange, "combine", cap_of(handle)):
        delivery = Delivery.of(handle, exchange)
        route = delivery.route
        x = checks.matrix("x", x, None, checks.SUMMED, exchange.device)
        if not route.rows <= x.shape[0] <= delivery.rows:
            raise InputError(f"x has {x.shape[0]} rows, but the dispatch gave {delivery.rows}; pass one for each")
        biases = checks.biases(bias, route.sent_tokens, x)
        if topk_weights is not None:
            shape = (len(x),) if delivery.expanded else (len(x), route.top_k)
            topk_weights = checks.tensor("topk_weights", topk_weights, shape, checks.FLOAT, exchange.device)
    return exchange.combine(x, route, topk_weights, biases, single_reduction)
