"""Measures two threads beside one, on two cores that other programs use too. Start it with `scripts/bench crowded`."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from compare import CORES, DEADLINE_SECONDS, Arguments, arguments, output_of, server, spread
from serve import MODEL, PORT, get, prompt, seconds_for

SETUPS = {
    "Both cores busy": (2, "native"),
    "One core busy": (1, "native"),
    "Neither busy": (0, "native"),
    "Both cores busy, libllama": (2, "libllama"),
}
PROMPT_TOKENS, ANSWER_TOKENS = 64, 96


@contextmanager
def busy(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for core in CORES[:count]:
            loop = ["taskset", "-c", str(core), "timeout", str(DEADLINE_SECONDS), "sh", "-c", "while :; do :; done"]
            stack.callback(stack.enter_context(subprocess.Popen(loop)).terminate)
        yield


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def answers(given: Arguments, threads: int, busy_cores: int, engine: str) -> list[float]:
    """The seconds on the clock and on the cores, for the first answer after they get busy and for the next."""
    command = [given.binary, "serve", "--no-discovery", "--offline", f"--port={PORT}", "--listen=127.0.0.1:0"]
    with server([*command, f"--threads={threads}", f"--models-dir={given.peers / 'models'}"], CORES, PORT):
        url = f"--url=http://127.0.0.1:{PORT}"
        output_of([given.binary, "load", MODEL, url, "--context=1024", f"--engine={engine}"])
        pid = get("/v1/cluster")["instances"][0]["ranks"][0]["pid"]
        with busy(busy_cores):
            times = []
            for _ in range(2):
                before = cpu_seconds(pid)
                times += [seconds_for([prompt(PROMPT_TOKENS)], ANSWER_TOKENS), cpu_seconds(pid) - before]
        output_of([given.binary, "unload", MODEL, url])
    return times


def main() -> None:
    with arguments(__doc__) as given:
        print("\n| Two threads ÷ one | First answer: clock | CPU time | Next answer: clock | CPU time |")
        print("|---|---|---|---|---|")
        for name, setup in given.choose(SETUPS).items():
            ratios = defaultdict(list)
            for turn in range(given.rounds):
                times = {threads: answers(given, threads, *setup) for threads in [1 + turn % 2, 2 - turn % 2]}
                for kind in range(4):
                    ratios[kind].append(times[2][kind] / times[1][kind])
            print(f"| {name} | {' | '.join(spread(values, 2) for values in ratios.values())} |", flush=True)


if __name__ == "__main__":
    main()
