"""Measures two threads beside one, on two cores that other programs use too. Start it with `scripts/bench crowded`."""

import os
import subprocess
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
# The control repeats the baseline, and so tells the noise.
THREADS = {"baseline": 1, "two threads": 2, "control": 1}
PROMPT_TOKENS, ANSWER_TOKENS = 64, 32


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


def answers(given: Arguments, threads: int, prompts: list[list[int]], busy_cores: int, engine: str) -> list[float]:
    """The seconds on the clock and on the cores, for the first answer after they get busy and for the next."""
    command = [given.binary, "serve", "--no-discovery", "--offline", f"--port={PORT}", "--listen=127.0.0.1:0"]
    with server([*command, f"--threads={threads}", f"--models-dir={given.peers / 'models'}"], CORES, PORT):
        url = f"--url=http://127.0.0.1:{PORT}"
        output_of([given.binary, "load", MODEL, url, "--context=1024", f"--engine={engine}"])
        pid = get("/v1/cluster")["instances"][0]["ranks"][0]["pid"]
        with busy(busy_cores):
            times = []
            for tokens in prompts:
                before = cpu_seconds(pid)
                times += [seconds_for([tokens], ANSWER_TOKENS), cpu_seconds(pid) - before]
        output_of([given.binary, "unload", MODEL, url])
    return times


def main() -> None:
    with arguments(__doc__) as given:
        print("\n| ÷ one thread | First answer: clock | CPU time | Next answer: clock | CPU time |")
        print("|---|---|---|---|---|")
        for name, setup in given.choose(SETUPS).items():
            rounds, sides = [], list(THREADS)
            for _ in range(given.rounds):
                prompts, sides = [prompt(PROMPT_TOKENS), prompt(PROMPT_TOKENS)], [*sides[1:], sides[0]]
                rounds.append({side: answers(given, THREADS[side], prompts, *setup) for side in sides})
            for side in list(THREADS)[1:]:
                ratios = ([times[side][kind] / times["baseline"][kind] for times in rounds] for kind in range(4))
                print(f"| {name}: {side} | {' | '.join(spread(values, 2) for values in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
