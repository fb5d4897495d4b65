"""A trainable mixture-of-experts layer whose experts are spread over the ranks.

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 python/examples/moe.py
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pyrosome.ep import Buffer, experts_of


class Dispatch(torch.autograd.Function):
    """The gradient of a dispatch is a combine."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ids: Tensor, experts: int, buffer: Buffer) -> Any:
        per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
        x, ids, weights, _, handle, _ = buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, ids, weights)
        ctx.buffer, ctx.handle = buffer, handle
        return x, weights, ids, handle

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        x, weights, _ = ctx.buffer.combine(gradients[0], ctx.handle, topk_weights=gradients[1])
        return x, weights, None, None, None


class Combine(torch.autograd.Function):
    """The gradient of a combine is a dispatch along the same route."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, handle: Any, buffer: Buffer) -> Tensor:
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(x, handle)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.buffer.dispatch(gradients[0], handle=ctx.handle)[0], None, None


class MoE(nn.Module):
    """Each rank holds a copy of the router, and at least one expert."""

    def __init__(self, buffer: Buffer, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.buffer, self.top_k = buffer, top_k
        self.router = nn.Linear(hidden, experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, 2 * hidden), nn.SiLU(), nn.Linear(2 * hidden, hidden))
            for _ in experts_of(buffer.rank, buffer.group_size, experts)
        )

    def forward(self, x: Tensor) -> Any:
        weights, ids = self.router(x).float().softmax(-1).topk(self.top_k)
        x, weights, ids, handle = Dispatch.apply(x, weights, ids, self.router.out_features, self.buffer)  # type: ignore[no-untyped-call]
        y = torch.zeros_like(x, dtype=torch.float32)
        # Experts without tokens run too: every rank must reach the same calls in the backward pass.
        for index, expert in enumerate(self.experts):
            rows, slots = (ids == index).nonzero(as_tuple=True)
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return Combine.apply(y.to(x.dtype), handle, self.buffer)  # type: ignore[no-untyped-call]


def main() -> None:
    dist.init_process_group("gloo")
    buffer = Buffer(dist.group.WORLD)
    torch.manual_seed(buffer.rank)
    layer = MoE(buffer, hidden=64, experts=10, top_k=2)
    dist.broadcast(layer.router.weight.data, 0)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    for step in range(41):
        x = torch.randn(256, 64)
        loss = (layer(x) - x.flip(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        dist.all_reduce(layer.router.weight.grad)
        optimizer.step()
        if buffer.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    buffer.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
