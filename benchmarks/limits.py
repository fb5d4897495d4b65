"""Measures what large requests cost a node and its helper processes. Start it with `scripts/bench limits`.

It fails if a refusal takes more than a second or 100 MB, or if ten times the input costs over fifteen times as much.
"""

import http.client
import json
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from compare import CORES, Arguments, arguments, server

PORT = 7000
MODELS = ["SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct-Q8_0"]
CHAT, TEXT, COUNT = "/v1/chat/completions", "/v1/completions", "/v1/messages/count_tokens"
MOST_SECONDS, MOST_MB, MOST_RATIO = 1.0, 100, 15
NEARLY_16_MIB = 15_900_000

Body = dict[str, object]
Request = tuple[str, Body]


@cache
def csv(size: int) -> str:
    return "".join(f"{row},{row * 7919 % 1000}.{row % 97},item {row % 13},ok\n" for row in range(size // 16))[:size]


def said(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}]}


def turns(count: int, size: int) -> Body:
    text = csv(size)
    return {"messages": [{"role": ("user", "assistant")[turn % 2], "content": text} for turn in range(count)]}


def screenshots(count: int) -> Body:
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVB/" * 750_000}}
    return {"messages": [{"role": "user", "content": [image] * count}, {"role": "user", "content": "Hi"}]}


def tools(count: int, size: int) -> Body:
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": csv(size)}}}
    functions = [{"name": f"tool_{index}", "parameters": schema} for index in range(count)]
    return said("Hi") | {"tools": [{"type": "function", "function": function} for function in functions]}


def wide_tools(count: int) -> Body:
    schema = {"type": "object", "properties": {f"field_{index}": {"type": "string"} for index in range(200)}}
    functions = [{"name": f"tool_{index}", "parameters": schema} for index in range(count)]
    return said("Hi") | {"tools": [{"type": "function", "function": function} for function in functions]}


# Each is run at one and at ten times its size.
GROWING: dict[str, Callable[[int], Request]] = {
    "Tokenize 200 kB": lambda times: ("/tokenize", {"content": csv(200_000 * times)}),
    "Count a message of 200 kB": lambda times: (COUNT, said(csv(200_000 * times))),
    "Count 3,000 messages": lambda times: (COUNT, turns(3000 * times, 40)),
    "Count 10 images of 3 MB": lambda times: (COUNT, screenshots(10 * times)),
    "Render 200 tools": lambda times: ("/apply-template", tools(200 * times, 1000)),
    "Read a body of 1.5 MB": lambda times: ("/tokenize", {"content": "Hi", "unknown": csv(1_500_000 * times)}),
}

# With the numbers of clients that send it at once.
REFUSED: dict[str, tuple[Callable[[], Request], list[int]]] = {
    "Message of 1 MB": (lambda: (CHAT, said(csv(950_000))), [6]),
    "Message of 4 MB": (lambda: (CHAT, said(csv(4_000_000))), [1, 6]),
    "Message of 16 MB": (lambda: (CHAT, said(csv(NEARLY_16_MIB))), [1, 6]),
    "The same to Anthropic's route": (lambda: ("/v1/messages", said(csv(NEARLY_16_MIB))), [1]),
    "The same to the responses route": (lambda: ("/v1/responses", {"input": csv(NEARLY_16_MIB)}), [1]),
    "The same as plain text": (lambda: (TEXT, {"prompt": csv(NEARLY_16_MIB)}), [6]),
    "The same to embed": (lambda: ("/v1/embeddings", {"input": csv(NEARLY_16_MIB)}), [1]),
    "The same to count": (lambda: (COUNT, said(csv(NEARLY_16_MIB))), [1]),
    "One word of 16 MB": (lambda: (CHAT, said("a" * NEARLY_16_MIB)), [6]),
    "A million token ids": (lambda: (TEXT, {"prompt": [5] * 1_000_000}), [1]),
    "32,768 messages": (lambda: (CHAT, turns(32_768, 400)), [1]),
    "32,769 messages": (lambda: (CHAT, turns(32_769, 400)), [1]),
    "2,048 tools": (lambda: (CHAT, tools(2048, 7000)), [1, 6]),
    "2,049 tools": (lambda: (CHAT, tools(2049, 7000)), [1]),
    "60,000 parameters": (lambda: (CHAT, wide_tools(300)), [1]),
    "400,000 parameters": (lambda: (CHAT, wide_tools(2000)), [1]),
    "90,000 objects in 900 kB": (lambda: (CHAT, {"messages": [{"a": 0}] * 90_000}), [1, 6]),
    "Body of 160 MB": (lambda: (CHAT, said("a" * 160_000_000)), [1]),
    "Body of 540 MB": (lambda: (CHAT, screenshots(180)), [1]),
}


@dataclass
class Cost:
    statuses: set[int]
    seconds: float
    cpu_seconds: float
    megabytes: float
    longest_pause: float

    def row(self, name: str) -> str:
        figures = f"{self.seconds:.2f} | {self.cpu_seconds:.2f} | {self.megabytes:.0f} | {self.longest_pause:.2f}"
        return f"| {name} | {', '.join(map(str, sorted(self.statuses)))} | {figures} |"


def send(path: str, body: bytes | None = None) -> int:
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=120)
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    response.read()
    connection.close()
    return response.status


def processes() -> list[Path]:
    """The node and its helpers. Its runner has no part in these requests."""
    found, mark = [], f"PYROSOME_HOME={os.environ['PYROSOME_HOME']}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if mark in (process / "environ").read_bytes() and b"-runner" not in (process / "cmdline").read_bytes():
                found.append(process)
        except OSError:
            continue
    return found


def megabytes(process: Path, figure: str) -> float:
    return int(re.findall(rf"{figure}:\s*(\d+)", (process / "status").read_text())[0]) * 1024 / 1e6


def cpu_seconds(process: Path) -> float:
    return sum(map(int, (process / "stat").read_text().rsplit(")", 1)[1].split()[11:13])) / os.sysconf("SC_CLK_TCK")


def measure(model: str, request: Request, clients: int) -> Cost:
    """Memory is the sum of each process's growth to its peak. The pause is the longest that `/health` took."""
    body = json.dumps(request[1] | {"model": model, "max_tokens": 1}).encode()
    before = processes()
    for process in before:
        (process / "clear_refs").write_text("5")
    memory, cpu = sum(megabytes(process, "VmRSS") for process in before), sum(map(cpu_seconds, before))
    with ThreadPoolExecutor(clients) as pool:
        start, pause = time.monotonic(), 0.0
        answers = [pool.submit(send, request[0], body) for _ in range(clients)]
        while wait(answers, timeout=0.02).not_done:
            asked = time.monotonic()
            send("/health")
            pause = max(pause, time.monotonic() - asked)
        seconds = time.monotonic() - start
    after = processes()
    grown = sum(megabytes(process, "VmHWM") for process in after) - memory
    return Cost({answer.result() for answer in answers}, seconds, sum(map(cpu_seconds, after)) - cpu, grown, pause)


def misses(given: Arguments, model: str) -> list[str]:
    print(f"\n| {model} | Status | Seconds | CPU seconds | MB | Pause for others, s |\n|---|---|---|---|---|---|")
    if measure(model, (CHAT, said("Hi")), 1).statuses != {200}:
        sys.exit(f"{model} does not answer")
    missed = []
    for name, (make, crowds) in given.choose(REFUSED).items():
        request = make()
        for clients in crowds:
            cost, title = measure(model, request, clients), name + f", {clients} at once" * (clients > 1)
            print(cost.row(title))
            if not cost.statuses <= {400, 413} or cost.seconds > MOST_SECONDS or cost.megabytes > MOST_MB:
                missed.append(title)
    for name, grow in given.choose(GROWING).items():
        one, ten = (measure(model, grow(times), 1) for times in (1, 10))
        print(one.row(name), ten.row("Ten times that"), sep="\n")
        # The clock ticks every 10 ms, and memory that was freed earlier is used again first.
        is_steep = ten.cpu_seconds > MOST_RATIO * max(one.cpu_seconds, 0.02)
        if one.statuses | ten.statuses != {200} or is_steep or ten.megabytes > MOST_RATIO * max(one.megabytes, 10):
            missed.append(name)
    return [f"{model}: {name}" for name in missed]


def main() -> None:
    missed = []
    with arguments(__doc__) as given:
        for model in given.model or MODELS:
            command = [given.binary, "serve", "--no-discovery", "--offline", "--listen=127.0.0.1:0", f"--port={PORT}"]
            with server([*command, "--threads=1", "--models-dir", given.peers / "models"], CORES, PORT):
                missed += misses(given, model)
    if missed:
        sys.exit("\n".join(["\nPast the targets:", *missed]))


if __name__ == "__main__":
    main()
