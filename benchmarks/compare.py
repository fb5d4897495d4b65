"""Measures Pyrosome beside llama.cpp on the same files, in interleaved rounds. Start it with `scripts/bench`.

Each set-up is started afresh in every round. A ratio is the median over rounds of that round's ratio, because
the machine's speed drifts more between rounds than within one.
"""

import argparse
import json
import math
import os
import re
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import shapes
from bandwidth import bytes_per_second, bytes_per_token
from link import FAR, NEAR, slow_link

MODELS = ["granite-3.1-1b-a400m-instruct-Q8_0", "granite-3.1-1b-a400m-instruct-Q4_K_M", "SmolLM2-360M-Instruct-Q8_0"]
# Gbit/s, and microseconds each way.
Link = tuple[float, int]
# The tokens of the prompt, those that are decoded, and how often.
Lengths = tuple[int, int, int]
LENGTHS, DEPTH, SLOW = (128, 32, 3), 4096, (1, 150)
DEADLINE_SECONDS = 600
CORES = sorted(os.sched_getaffinity(0))[:2]


Setup = TypeVar("Setup")


@dataclass
class Arguments:
    binary: Path
    peers: Path
    rounds: int
    only: str
    model: list[str] | None
    rival: Path | None

    def choose(self, setups: dict[str, Setup]) -> dict[str, Setup]:
        return {name: setup for name, setup in setups.items() if re.search(self.only, name)}


@contextmanager
def arguments(description: str | None) -> Iterator[Arguments]:
    """Nodes that start meanwhile have a state folder and a key of their own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("binary", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a regular expression for the set-ups to run")
    parser.add_argument("--model", action="append", help="for the comparison: a GGUF file of the peers; repeatable")
    parser.add_argument("--rival", type=Path, help="for `rival`: the path of another llama-bench")
    given = Arguments(**vars(parser.parse_args()))
    if len(CORES) < 2:
        sys.exit("this needs two cores")
    for marker in sorted(given.peers.glob("models/*/STAND-IN")):
        print(f"{marker.parent.name} is a stand-in with random weights.")
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(PYROSOME_HOME=home, PYROSOME_CLUSTER_KEY=secrets.token_hex(32))
        yield given


@dataclass
class Result:
    prefill: float
    decode: float
    peak_bytes: int = 0
    shape: str = ""


def model_file(peers: Path, name: str) -> Path:
    """A shape with random weights is written when it is first asked for."""
    file = peers / "models" / f"{name}.gguf"
    return shapes.write(file.parent, name) if name in shapes.SHAPES and not file.exists() else file


def output_of(command: Sequence[object]) -> str:
    words = [str(word) for word in command]
    finished = subprocess.run(words, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False)
    if finished.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{finished.stderr[-2000:]}")
    return finished.stdout


@contextmanager
def server(command: Sequence[object], cores: Sequence[int], port: int, host: str = "127.0.0.1") -> Iterator[None]:
    words = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: accepts(host, port), f"{words[3]} did not start")
            yield
        finally:
            process.terminate()


def accepts(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def wait_until(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(failure)
        time.sleep(0.05)


def peak_memory(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def ends(stack: ExitStack, slow: Link | None) -> tuple[list[list[str]], list[str]]:
    """For each of two machines: the words that run a command there, and its address."""
    return ([[], stack.enter_context(slow_link(*slow))], [NEAR, FAR]) if slow else ([[], []], ["127.0.0.1"] * 2)


def pyrosome(
    binary: Path,
    nodes: int,
    threads: int,
    flags: Sequence[str],
    model: Path,
    pin: bool = True,
    slow: Link | None = None,
    first: int = 0,
    lengths: Lengths = LENGTHS,
) -> Result:
    """`first` is the number of the first node, which gives its ports and its core."""
    url = f"--url=http://127.0.0.1:{7000 + first}"
    # The nodes then measure themselves and their link anew, as those are now.
    home = Path(os.environ["PYROSOME_HOME"])
    for file in [home / "devices.json", *home.glob("nodes/*/state.json")]:
        file.unlink(missing_ok=True)
    with ExitStack() as stack:
        prefixes, hosts = ends(stack, slow)
        for node in range(first, first + nodes):
            command: list[object] = [*prefixes[node], binary, "serve", "--no-discovery", "--offline", f"--name={node}"]
            command += [f"--port={7000 + node}", f"--listen={hosts[node]}:{7100 + node}", f"--threads={threads}"]
            command += [f"--peer={hosts[0]}:7100", f"--host={hosts[1]}", "--no-auth"] * (node - first)
            cores = CORES[node : node + threads] if pin else CORES
            stack.enter_context(server(command, cores, 7000 + node, hosts[1] if node else "127.0.0.1"))
        wait_until(
            lambda: len(json.loads(output_of([binary, "status", "--json", url]))["nodes"]) == nodes, "no cluster"
        )
        sizes = [f"--prompt-tokens={lengths[0]}", f"--max-tokens={lengths[1]}", f"--repeats={lengths[2]}"]
        report = json.loads(output_of([binary, "bench", model, url, "--json", *sizes, *flags]))
        instance = report["instance"]
        peak = max(peak_memory(rank["pid"]) for rank in instance["ranks"])
        speeds = report["prefill_tokens_per_s"], report["decode_tokens_per_s"]
        return Result(*speeds, peak, instance["shape"])


def separate_nodes(binary: Path, model: Path) -> Result:
    """Two nodes that exchange nothing, at once: the most that a second core of this machine can add to prefill."""
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda first: pyrosome(binary, 1, 1, [], model, first=first), range(2))
    # They seldom decode at the same moment, so a sum would hide that they share the memory's bandwidth.
    return Result(one.prefill + other.prefill, math.nan)


def llama(binaries: Path, threads: int, flags: Sequence[str], model: Path, prefix: Sequence[str] = ()) -> Result:
    pin = ["taskset", "-c", ",".join(map(str, CORES if "--rpc" in flags else CORES[:threads]))]
    sizes = ["-p", LENGTHS[0], "-n", LENGTHS[1], "-r", LENGTHS[2], "-t", threads]
    rows = json.loads(output_of([*pin, *prefix, binaries / "llama-bench", "-m", model, "-o", "json", *sizes, *flags]))
    prefill, decode = (statistics.median(row["samples_ts"]) for row in rows)
    return Result(prefill, decode)


def llama_rpc(binaries: Path, split: str, model: Path, slow: Link | None = None) -> Result:
    with ExitStack() as stack:
        prefixes, hosts = ends(stack, slow)
        for index, (core, prefix, host) in enumerate(zip(CORES, prefixes, hosts, strict=True)):
            command = [*prefix, binaries / "ggml-rpc-server", "-t", 1, "-H", host, "-p", 7200 + index]
            stack.enter_context(server(command, [core], 7200 + index, host))
        flags = ["--rpc", f"{hosts[0]}:7200,{hosts[1]}:7201", "-ngl", "99", "-sm", split, "-fa", "on"]
        # At idle priority its spinning client leaves the cores to the servers, which is its best.
        return llama(binaries, 1, flags, model, prefix=["chrt", "-i", "0"])


def setups(binary: Path, binaries: Path) -> dict[str, Callable[[Path], Result]]:
    """The closer a ratio is to its target, the closer its two set-ups stand."""
    return {
        "llama.cpp, 1 thread": partial(llama, binaries, 1, ["-fa", "off"]),
        "llama.cpp, 1 thread, flash attention": partial(llama, binaries, 1, ["-fa", "on"]),
        "Slow link: two nodes, auto": partial(pyrosome, binary, 2, 1, [], slow=SLOW),
        "One node, 1 thread": partial(pyrosome, binary, 1, 1, []),
        "Two separate nodes, added up": partial(separate_nodes, binary),
        "Two nodes, tensor, TCP": partial(pyrosome, binary, 2, 1, ["--split=tensor", "--transport=tcp"]),
        "One node, 2 threads": partial(pyrosome, binary, 1, 2, []),
        "llama.cpp, 2 threads": partial(llama, binaries, 2, ["-fa", "off"]),
        "llama.cpp, 2 threads, flash attention": partial(llama, binaries, 2, ["-fa", "on"]),
        "llama.cpp RPC, tensor": partial(llama_rpc, binaries, "tensor"),
        "llama.cpp RPC, layer": partial(llama_rpc, binaries, "layer"),
        "Two nodes, tensor, shared memory": partial(pyrosome, binary, 2, 1, ["--split=tensor", "--transport=shm"]),
        "Two nodes, pipeline, TCP": partial(pyrosome, binary, 2, 1, ["--split=pipeline", "--transport=tcp"]),
        "Two nodes, auto": partial(pyrosome, binary, 2, 1, [], pin=False),
        "Two nodes, expert, shared memory": partial(pyrosome, binary, 2, 1, ["--split=expert"], pin=False),
        "Slow link: llama.cpp RPC, tensor": partial(llama_rpc, binaries, "tensor", slow=SLOW),
        "Slow link: llama.cpp RPC, layer": partial(llama_rpc, binaries, "layer", slow=SLOW),
        "In context: llama.cpp, 2 threads": partial(llama, binaries, 2, ["-fa", "off", "-d", str(DEPTH)]),
        "In context: llama.cpp, 2 threads, flash attention": partial(
            llama, binaries, 2, ["-fa", "on", "-d", str(DEPTH)]
        ),
        "In context: one node, 2 threads": partial(pyrosome, binary, 1, 2, [f"--depth={DEPTH}"]),
    }


# Ours, and the start of the names of the set-ups whose best it is compared with.
RATIOS = [
    ("One node, 1 thread", "llama.cpp, 1 thread"),
    ("One node, 2 threads", "llama.cpp, 2 threads"),
    ("Two nodes, auto", "One node, 1 thread"),
    ("Two nodes, expert, shared memory", "One node, 1 thread"),
    ("Two nodes, tensor, TCP", "One node, 2 threads"),
    ("Two nodes, tensor, TCP", "One node, 1 thread"),
    ("Two separate nodes, added up", "One node, 1 thread"),
    ("Two nodes, tensor, TCP", "Two separate nodes"),
    ("Two nodes, tensor, TCP", "llama.cpp RPC"),
    ("Two nodes, pipeline, TCP", "One node, 1 thread"),
    ("Slow link: two nodes, auto", "One node, 1 thread"),
    ("Slow link: two nodes, auto", "Slow link: llama.cpp RPC"),
    ("In context: one node, 2 threads", "In context: llama.cpp"),
]


def spread(values: Sequence[float], digits: int) -> str:
    if any(map(math.isnan, values)):
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(model: Path, results: dict[str, list[Result]], bandwidths: list[list[float]]) -> None:
    """`bandwidths` are those of one core and of two, in each round."""
    one, two = (statistics.median(column) for column in zip(*bandwidths, strict=True))
    print(f"\n### {model.stem}\n\nMemory gives one core {one / 1e9:.1f} GB/s, and two {two / 1e9:.1f}.\n")
    print("| Set-up | Prefill, tokens/s | Decode | Memory's limit | Peak per rank, MiB | Plans |")
    print("|---|---|---|---|---|---|")
    read = {is_deep: bytes_per_token(model, DEPTH * is_deep) for is_deep in [False, True]}
    for name, runs in results.items():
        prefill, decode = spread([run.prefill for run in runs], 0), spread([run.decode for run in runs], 1)
        peak, plans = max(run.peak_bytes for run in runs) >> 20, ", ".join(sorted({run.shape for run in runs}))
        in_turns = re.search("1 thread|layer|pipeline", name) or ("auto" in name and "tensor" not in plans)
        limit = (one if in_turns else two) / read[name.startswith("In context")]
        print(f"| {name} | {prefill} | {decode} | {limit:.0f} | {peak or ''} | {plans} |")

    def ratio(ours: str, theirs: str, phase: str) -> str:
        rivals = [[getattr(run, phase) for run in runs] for name, runs in results.items() if name.startswith(theirs)]
        best = max(rivals, key=statistics.median)
        return spread([getattr(run, phase) / rival for run, rival in zip(results[ours], best, strict=True)], 2)

    print("\n| Ratio | Prefill | Decode |\n|---|---|---|")
    for ours, theirs in RATIOS:
        if ours in results and any(name.startswith(theirs) for name in results):
            print(f"| {ours} ÷ {theirs} | {ratio(ours, theirs, 'prefill')} | {ratio(ours, theirs, 'decode')} |")


def main() -> None:
    with arguments(__doc__) as given:
        chosen = given.choose(setups(given.binary, given.peers / "llama/bin"))
        for model in given.model or MODELS:
            suited = {name: setup for name, setup in chosen.items() if "expert" not in name or "granite" in model}
            results: dict[str, list[Result]] = {name: [] for name in suited}
            file, bandwidths = model_file(given.peers, model), []
            for _ in range(given.rounds):
                bandwidths.append([bytes_per_second(CORES[:1]), bytes_per_second(CORES)])
                for name, setup in suited.items():
                    results[name].append(setup(file))
                    print(f"{model}: {name}: {results[name][-1]}", file=sys.stderr)
            report(file, results, bandwidths)


if __name__ == "__main__":
    main()
