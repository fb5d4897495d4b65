"""Proves Pyrosome's GPU path against dense results, with and without CUDA graphs, and times it. A failure exits 1."""

from __future__ import annotations

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from ..ep import RefusedError, UnsupportedError
from . import machine, timing
from .dense import MOST_TOP_K, Mismatch, Sizes
from .proofs import Proofs, Skipped

_COMMAND = "torchrun --nproc-per-node GPUS -m pyrosome.check"
_PATIENCE = timedelta(minutes=5)
# Each option's meaning, and its default with a GPU and without.
_OPTIONS = {
    "tokens": ("tokens a rank in decoding", 128, 16),
    "prefill-tokens": ("tokens a rank in the high-throughput timings", 4096, 128),
    "hidden": ("values in a token", 7168, 512),
    "experts": ("experts on all ranks together", 256, 16),
    "top-k": ("experts chosen by a token", 8, 4),
}


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(_COMMAND, description=__doc__)
    for name, (meaning, on_gpu, on_cpu) in _OPTIONS.items():
        default = on_gpu if gpus else on_cpu
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (default {default})")
    options = parser.parse_args()
    if min(vars(options).values()) < 1 or options.top_k > min(options.experts, MOST_TOP_K):
        parser.error(f"sizes must be positive, and --top-k at most --experts and {MOST_TOP_K}")
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start one process for each GPU: {_COMMAND}")
    if 0 < gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        parser.error(f"each rank needs a GPU of its own; pass --nproc-per-node {gpus}")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    else:
        os.environ["PYROSOME_TRANSPORT"] = "torch"
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_PATIENCE)
    passed = check(Sizes(dist.get_rank(), dist.get_world_size(), device, **vars(options)))
    # NCCL does not close while a graph that uses it lives.
    gc.collect()
    machine.meet()
    dist.destroy_process_group()
    sys.exit(0 if passed else 1)


def check(sizes: Sizes) -> bool:
    def say(text: str) -> None:
        if sizes.rank == 0:
            print(text, flush=True)

    on = torch.cuda.get_device_name(sizes.device) if sizes.device.type == "cuda" else "CPU tensors, for want of a GPU"
    say(f"{sizes.ranks} ranks on {on}; hidden {sizes.hidden}, top-{sizes.top_k} of {sizes.experts} experts\n")
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    proofs, passed = Proofs(sizes, group), True
    for name, proof in proofs.all():
        outcomes = [_outcome(proof)] * sizes.ranks
        dist.all_gather_object(outcomes, outcomes[0], group)
        rank = next((rank for rank, (word, _) in enumerate(outcomes) if word == "FAILED"), 0)
        word, reason = outcomes[rank]
        passed &= word != "FAILED"
        say(f"{word:8}{name}" + (f" (rank {rank}: {reason})" if word == "FAILED" else f" ({reason})" if reason else ""))
    if passed:
        say(f"\n{timing.HEADING}")
        for line in timing.lines(sizes, proofs.buffer):
            say(line)
    return passed


def _outcome(proof: Callable[[], None]) -> tuple[str, str]:
    """A warning says that something slower has stood in, and so is a failure here."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore")
        warnings.filterwarnings("always", category=RuntimeWarning, module="pyrosome|functools")
        try:
            proof()
            outcome = "ok", ""
        except Skipped as reason:
            outcome = "skipped", str(reason)
        except (Mismatch, RefusedError, UnsupportedError) as error:
            outcome = "FAILED", str(error)
    return ("FAILED", str(caught[0].message)) if caught else outcome


if __name__ == "__main__":
    main()
