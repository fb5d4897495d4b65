"""The decode speed that memory allows: how fast cores scan it, over the bytes that a token reads."""

import mmap
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from gguf import GGUFReader

SCANNED_BYTES = 512 << 20
SECONDS_TO_FILL, SECONDS_TO_SCAN = 1.5, 0.5


def scan(core: int, start: float) -> float:
    os.sched_setaffinity(0, {core})
    memory = mmap.mmap(-1, SCANNED_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[:: mmap.PAGESIZE] = b"\1" * (SCANNED_BYTES // mmap.PAGESIZE)
    time.sleep(max(0, start - time.monotonic()))
    start, scans = time.monotonic(), 0
    while time.monotonic() < start + SECONDS_TO_SCAN:
        memory.find(b"\2", 0)
        scans += 1
    return scans * SCANNED_BYTES / (time.monotonic() - start)


def bytes_per_second(cores: Sequence[int]) -> float:
    with ProcessPoolExecutor(len(cores), get_context("fork")) as pool:
        return sum(pool.map(scan, cores, [time.monotonic() + SECONDS_TO_FILL] * len(cores)))


def bytes_per_token(model: Path, depth: int) -> float:
    """The chosen experts, all other weights but an untied embedding, and an F16 cache of `depth` tokens."""
    file = GGUFReader(model)
    sizes = {tensor.name: tensor.n_bytes for tensor in file.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]

    def count(key: str, default: int = 1) -> int:
        field = file.get_field(f"{file.fields['general.architecture'].contents()}.{key}")
        return int(field.contents()) if field else default

    chosen = count("expert_used_count") / count("expert_count")
    head_size = count("attention.key_length", count("embedding_length") // count("attention.head_count"))
    # Of the models that are measured only gpt-oss has a window, in every other layer.
    positions = (depth + min(depth, count("attention.sliding_window", depth))) / 2
    cache = 2 * 2 * head_size * count("attention.head_count_kv") * count("block_count") * positions
    return cache + sum(size * (chosen if "_exps." in name else 1) for name, size in sizes.items())
