"""Measures two 1-thread nodes under `tensor` beside one, over common links. Start it with `scripts/bench links`.

Exits 1 if a target is missed.
"""

import random
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import serve
from bandwidth import bytes_per_second
from compare import CORES, MODELS, Arguments, Link, arguments, model_file, pyrosome, spread
from shapes import SHAPES

LENGTHS, STREAMS = (512, 32, 3), 16
TENSOR = ["--split=tensor", "--transport=tcp"]
LINKS: dict[str, Link | None] = {"Loopback": None}
LINKS |= {f"{rate} Gbit/s, {delay} µs": (rate, delay) for rate in [10, 2.5, 1] for delay in [50, 150]}
MANY = f"Loopback: {STREAMS} streams"
TARGETS = {"Loopback: prefill": 1.85, "2.5 Gbit/s, 50 µs: prefill": 1.6, "2.5 Gbit/s, 150 µs: prefill": 1.6, MANY: 1.75}


def gains_of_one_stream(given: Arguments, file: Path) -> dict[str, float]:
    gains: dict[str, float] = {}
    if links := given.choose(LINKS):
        one = pyrosome(given.binary, 1, 1, [], file, lengths=LENGTHS)
        for name, link in links.items():
            two = pyrosome(given.binary, 2, 1, TENSOR, file, slow=link, lengths=LENGTHS)
            gains |= {f"{name}: prefill": two.prefill / one.prefill, f"{name}: decode": two.decode / one.decode}
    return gains


def gain_of_many_streams(given: Arguments, model: str) -> float:
    prompt = partial(serve.prompt, vocabulary=SHAPES[model].vocabulary) if model in SHAPES else serve.prompt
    (first, *prompts), seconds = [prompt(serve.PROMPT_TOKENS) for _ in range(1 + STREAMS)], []
    for nodes, flags in [(1, []), (2, TENSOR)]:
        with serve.pyrosome(given, nodes, flags, threads=1, model=model):
            serve.seconds_for([first], 2, model)
            seconds.append(serve.seconds_for(prompts, serve.ANSWER_TOKENS, model))
    return seconds[0] / seconds[1]


def measure(given: Arguments, model: str) -> bool:
    """Prints a table, and tells whether it meets the targets."""
    file, gains = model_file(given.peers, model), defaultdict(list)
    for _ in range(given.rounds):
        # Both nodes read this machine's memory, which bounds whatever waits for it.
        gains["A scan of memory"].append(bytes_per_second(CORES) / bytes_per_second(CORES[:1]))
        for name, gain in gains_of_one_stream(given, file).items():
            gains[name].append(gain)
        for name, gain_of in given.choose({MANY: gain_of_many_streams}).items():
            gains[name].append(gain_of(given, model))
    print(f"\n| {model} | Two ÷ one | Target |\n|---|---|---|")
    for name, runs in gains.items():
        print(f"| {name} | {spread(runs, 2)} | {TARGETS.get(name, '')} |", flush=True)
    return all(statistics.median(runs) >= TARGETS.get(name, 0) for name, runs in gains.items())


def main() -> None:
    with arguments(__doc__) as given:
        random.seed(0)
        met = [measure(given, model) for model in given.model or [MODELS[0], "llama-8b-part", "llama-70b-slice"]]
    sys.exit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
