"""Measures one node beside another llama-bench. Start it with `scripts/bench rival --rival PATH`.

Exits 1 if a target is missed.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bandwidth import bytes_per_second, bytes_per_token
from compare import CORES, DEPTH, Result, arguments, model_file, output_of, pyrosome, spread

MODELS = [f"granite-3.1-1b-a400m-instruct-{kind}" for kind in ["Q8_0", "Q4_K_M"]]
MODELS += [f"SmolLM2-360M-Instruct-{kind}" for kind in ["Q8_0", "Q4_0"]]
MODELS += ["qwen3-30b-part", "gpt-oss-20b-part"]
PROMPT_TOKENS, DECODE_TOKENS, THREADS = 512, 64, 2
# Decode may miss its target if it reads its bytes at this share of the rate at which the cores scan memory.
PREFILL_TARGET, DECODE_TARGET, SCAN_TARGET = 1.0, 1.1, 0.9


def ours(binary: Path, file: Path, is_deep: bool) -> Result:
    """A deep run reads a prompt of that length, and decodes after it."""
    if not is_deep:
        return pyrosome(binary, 1, THREADS, [], file, lengths=(PROMPT_TOKENS, DECODE_TOKENS, 1))
    reading = pyrosome(binary, 1, THREADS, [], file, lengths=(DEPTH, 1, 1))
    decoding = pyrosome(binary, 1, THREADS, [f"--depth={DEPTH}"], file, lengths=(1, DECODE_TOKENS, 1))
    return Result(reading.prefill, decoding.decode)


def theirs(rival: Path, file: Path, is_deep: bool) -> Iterator[Result]:
    """With each of its settings. ik_llama.cpp can repack its weights, and has its own flag for a depth."""
    usage = subprocess.run([rival, "--help"], capture_output=True, text=True, timeout=30, check=False).stdout
    reading, decoding = ["-p", DEPTH if is_deep else PROMPT_TOKENS, "-n", 0], ["-p", 0, "-n", DECODE_TOKENS]
    if is_deep:
        decoding = (
            ["-p", 0, "-n", 0, "-gp", f"{DEPTH},{DECODE_TOKENS}"] if "-gp " in usage else [*decoding, "-d", DEPTH]
        )
    for flags in [["-rtr", 0], ["-rtr", 1]] if "-rtr " in usage else [[]]:
        command = ["taskset", "-c", ",".join(map(str, CORES)), rival, "-m", file, "-t", THREADS, "-r", 1, "-o", "json"]
        rows = [json.loads(output_of([*command, *flags, *phase]))[0] for phase in [reading, decoding]]
        yield Result(rows[0]["avg_ts"], rows[1]["avg_ts"])


def measure(binary: Path, rival: Path, file: Path, is_deep: bool, rounds: int) -> bool:
    """Prints a row, and tells whether it meets the targets."""
    scans, runs = [], []
    for _ in range(rounds):
        scans.append(bytes_per_second(CORES) / bytes_per_token(file, DEPTH * is_deep))
        runs.append([ours(binary, file, is_deep), *theirs(rival, file, is_deep)])
    own, *others = zip(*runs, strict=True)

    def compared(phase: str, *rivals: list[float]) -> list[float]:
        best = max(rivals, key=statistics.median)
        return [getattr(run, phase) / rate for run, rate in zip(own, best, strict=True)]

    prefill = compared("prefill", *([run.prefill for run in other] for other in others))
    decode = compared("decode", *([run.decode for run in other] for other in others))
    scanned = compared("decode", scans)
    rates = f"{statistics.median(run.prefill for run in own):.0f}, {statistics.median(run.decode for run in own):.0f}"
    cells = " | ".join(spread(ratios, 2) for ratios in [prefill, decode, scanned])
    print(f"| {file.stem} | {'deep' if is_deep else 'short'} | {rates} | {cells} |", flush=True)
    decodes_well = statistics.median(decode) >= DECODE_TARGET or statistics.median(scanned) >= SCAN_TARGET
    return statistics.median(prefill) >= PREFILL_TARGET and decodes_well


def main() -> None:
    with arguments(__doc__) as given:
        if not given.rival:
            sys.exit("give the path of another llama-bench with --rival")
        print("\n| Model | Context | Tokens/s | Prefill ÷ theirs | Decode ÷ theirs | ÷ a scan |\n" + "|---" * 6 + "|")
        met = True
        for is_deep in given.choose({"short": False, "deep": True}).values():
            for model in given.model or MODELS:
                met &= measure(given.binary, given.rival, model_file(given.peers, model), is_deep, given.rounds)
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
