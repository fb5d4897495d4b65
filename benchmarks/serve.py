"""Measures many streams beside llama-server, the prefix cache and cancellation. Start it with `scripts/bench serve`.

Each set-up is started afresh in every round, and ratios are medians over the rounds, as in `compare.py`.
Exits 1 if a target is missed.
"""

import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

from compare import CORES, DEADLINE_SECONDS, MODELS, Arguments, arguments, output_of, server, spread, wait_until

MODEL, PORT = MODELS[0], 7000
STREAMS, PROMPT_TOKENS, ANSWER_TOKENS, LONG_PROMPT_TOKENS = 8, 32, 64, 2000
CONTEXT = 4096
LLAMA, ONE, TWO = "llama-server, 2 threads", "One node, 2 threads", "Two 1-thread nodes"
FIRST, AGAIN = "First token of a new long prompt", "First token of the same prompt again"
LEFT_PROMPT, LEFT_ANSWER = "Slot and KV free after leaving in a prompt", "Slot and KV free after leaving in an answer"
MOST_SECONDS_TO_FREE = 1

Figures = dict[str, list[float]]


def get(route: str) -> dict[str, Any]:
    with closing(HTTPConnection("127.0.0.1", PORT, timeout=DEADLINE_SECONDS)) as connection:
        connection.request("GET", route)
        return dict(json.load(connection.getresponse()))


def prompt(length: int, vocabulary: int = 40000) -> list[int]:
    """Random words, so that no two prompts share a prefix and the answers choose many experts."""
    return [random.randrange(1000, vocabulary) for _ in range(length)]


@contextmanager
def stream(tokens: list[int], max_tokens: int, model: str = MODEL) -> Iterator[HTTPResponse]:
    body = {"model": model, "prompt": tokens, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"speculate": False, "stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection("127.0.0.1", PORT, timeout=DEADLINE_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                sys.exit(f"a request failed: {response.read()!r}")
            yield response


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    return (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


def seconds_for(prompts: Sequence[list[int]], max_tokens: int, model: str = MODEL) -> float:
    """From sending all of them at once to the end of the last answer."""

    def complete(tokens: list[int]) -> None:
        with stream(tokens, max_tokens, model) as response:
            *_, last = events(response)
        if last.get("usage", {}).get("completion_tokens") != max_tokens:
            sys.exit(f"an answer ended early: {last}")

    start = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(complete, prompts))
    return time.monotonic() - start


def seconds_to_free(prompt_tokens: int, max_tokens: int) -> float:
    def is_busy() -> bool:
        instance = get("/v1/cluster")["instances"][0]
        return bool(instance["running_requests"] or instance["queued_requests"] or instance["kv_used_tokens"])

    with stream(prompt(prompt_tokens), max_tokens):
        time.sleep(random.uniform(1.0, 1.8))
        if not is_busy():
            sys.exit("the request ended before its client could leave")
    start = time.monotonic()
    wait_until(lambda: not is_busy(), "a request went on after its client left")
    return time.monotonic() - start


@contextmanager
def llama(peers: Path) -> Iterator[None]:
    command: list[object] = [peers / "llama/bin/llama-server", "-m", peers / "models" / f"{MODEL}.gguf"]
    with server([*command, "--port", PORT, "-t", len(CORES), "-np", STREAMS, "-c", CONTEXT], CORES, PORT):
        wait_until(lambda: get("/health").get("status") == "ok", "llama-server did not load the model")
        yield


@contextmanager
def pyrosome(
    given: Arguments, nodes: int, flags: Sequence[str], threads: int = 0, model: str = MODEL, context: int = CONTEXT
) -> Iterator[None]:
    binary, peers, threads = given.binary, given.peers, threads or len(CORES) // nodes
    with ExitStack() as stack:
        for node in range(nodes):
            command: list[object] = [binary, "serve", "--no-discovery", "--offline", f"--name={node}"]
            command += [f"--port={PORT + node}", f"--listen=127.0.0.1:{7100 + node}", f"--threads={threads}"]
            command += ["--models-dir", peers / "models", "--device=cpu", *["--peer=127.0.0.1:7100"] * node]
            stack.enter_context(server(command, CORES[node : node + threads], PORT + node))
        wait_until(lambda: len(get("/v1/cluster")["nodes"]) == nodes, "no cluster")
        load = [binary, "load", model, f"--url=http://127.0.0.1:{PORT}", f"--context={context}", f"--nodes={nodes}"]
        print(json.loads(output_of([*load, "--json", *flags]))["shape"], end=": ", file=sys.stderr)
        try:
            yield
        finally:
            # It would come back with the next node.
            output_of([binary, "unload", model, f"--url=http://127.0.0.1:{PORT}"])


def measure(setups: dict[str, Callable[[], AbstractContextManager[None]]], rounds: int) -> tuple[Figures, Figures]:
    rates: Figures = defaultdict(list)
    seconds: Figures = defaultdict(list)
    for _ in range(rounds):
        prompts = [prompt(PROMPT_TOKENS) for _ in range(STREAMS)]
        for name, setup in setups.items():
            with setup():
                # llama-server maps its weights, and this brings every page in.
                seconds_for([prompt(PROMPT_TOKENS)], 2)
                rates[name].append(len(prompts) * ANSWER_TOKENS / seconds_for(prompts, ANSWER_TOKENS))
                print(f"{name}: {rates[name][-1]:.1f} tokens/s", file=sys.stderr)
                if name == TWO:
                    long_prompt = prompt(LONG_PROMPT_TOKENS)
                    seconds[FIRST].append(seconds_for([long_prompt], 1))
                    seconds[AGAIN].append(seconds_for([long_prompt], 1))
                    seconds[LEFT_PROMPT].append(seconds_to_free(CONTEXT - 1, 1))
                    seconds[LEFT_ANSWER].append(seconds_to_free(1, CONTEXT - 1))
    return rates, seconds


def report(rates: Figures, seconds: Figures) -> bool:
    """Whether every target is met."""
    for title, figures, digits in [
        (f"{STREAMS} streams | Tokens/s", rates, 1),
        (f"{TWO} | Seconds", seconds, 3),
    ]:
        print(f"\n| {title} |\n|---|---|")
        for name, values in figures.items():
            print(f"| {name} | {spread(values, digits)} |")
    met = all(statistics.median(seconds.get(name, [0])) <= MOST_SECONDS_TO_FREE for name in [LEFT_PROMPT, LEFT_ANSWER])
    print("\n| Ratio | Median and range | Target |\n|---|---|---|")
    every = rates | seconds
    for above, below, target in [(ONE, LLAMA, 0.95), (TWO, ONE, 0.85), (FIRST, AGAIN, 10)]:
        if above in every and below in every:
            ratios = [a / b for a, b in zip(every[above], every[below], strict=True)]
            print(f"| {above} ÷ {below} | {spread(ratios, 2)} | {target} |")
            met &= statistics.median(ratios) >= target
    return met


def main() -> None:
    with arguments(__doc__) as given:
        setups: dict[str, Callable[[], AbstractContextManager[None]]] = {
            LLAMA: partial(llama, given.peers),
            ONE: partial(pyrosome, given, 1, []),
            TWO: partial(pyrosome, given, 2, ["--transport=tcp"]),
        }
        random.seed(0)
        sys.exit(0 if report(*measure(given.choose(setups), given.rounds)) else "a target was missed")


if __name__ == "__main__":
    main()
