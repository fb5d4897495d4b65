"""Times a shard's way to an empty node beside a raw TCP copy. Start it with `scripts/bench transfer`."""

import os
import re
import shutil
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from compare import CORES, Arguments, arguments, output_of, server, spread, wait_until
from serve import PORT, get

MODEL = "granite-3.1-1b-a400m-instruct"
LINKS = {"Loopback": "noqueue", "10 Gbit/s": "tbf rate 10gbit burst 2mb latency 20ms"}


def warm_memory() -> None:
    """A virtual machine's host takes free pages back, and giving them again costs more than either copy."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.writelines([bytes(1 << 20)] * 3072)


def raw_copy(source: Path, size: int, target: Path) -> float:
    """The seconds from one file to another on disk, with the kernel doing the sending."""

    def send(port: int) -> None:
        with socket.create_connection(("127.0.0.1", port)) as connection, source.open("rb") as file:
            connection.sendfile(file, count=size)

    warm_memory()
    buffer, start = memoryview(bytearray(1 << 20)), time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(send, listener.getsockname()[1])
        with listener.accept()[0] as connection, target.open("wb", buffering=0) as file:
            while count := connection.recv_into(buffer):
                file.write(buffer[:count])
    return time.monotonic() - start


def shard(given: Arguments, model: Path, home: str) -> tuple[int, float]:
    """The bytes that the second of two pipeline ranks receives, and the seconds."""
    with ExitStack() as stack:
        for node, (prefix, flags) in enumerate(
            [([], []), (["env", f"PYROSOME_HOME={home}"], ["--peer=127.0.0.1:7100"])]
        ):
            command = [*prefix, given.binary, "serve", "--no-discovery", "--offline", f"--name={node}", *flags]
            command += [f"--port={PORT + node}", f"--listen=127.0.0.1:{7100 + node}", "--threads=1"]
            command += [] if node else ["--models-dir", model.parent]
            stack.enter_context(server(command, CORES, PORT + node))
            if not node:
                # With the same figures the two nodes are equal, whatever the noise.
                output_of([given.binary, "plan", model.stem, f"--url=http://127.0.0.1:{PORT}"])
                shutil.copy(Path(os.environ["PYROSOME_HOME"], "devices.json"), home)
        wait_until(lambda: len(get("/v1/cluster")["nodes"]) == 2, "no cluster")
        url, received = f"--url=http://127.0.0.1:{PORT}", []
        output_of([given.binary, "plan", model.stem, url])
        warm_memory()
        for _ in range(2):
            output_of([given.binary, "load", model.stem, url, "--split=pipeline", "--on=0,1"])
            output_of([given.binary, "unload", model.stem, url])
            received.append(get("/v1/cluster/files")["disks"][1]["from_peers_bytes"])
        if received[0] != received[1]:
            sys.exit("the second launch sent weights")
        log = "\n".join(get("/v1/cluster/logs?node=1")["lines"])
        size, seconds = re.findall(r"received (\d+) bytes of its shard of \S+ in ([\d.]+) s", log)[0]
        return int(size), float(seconds)


def measure(given: Arguments, model: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as home:
        size, seconds = shard(given, model, home)
    with tempfile.TemporaryDirectory() as home:
        raw = raw_copy(model, size, Path(home, "copy"))
    return [size / 1e9, size / model.stat().st_size, size / seconds / 1e9, size / raw / 1e9, raw / seconds]


def main() -> None:
    if len(output_of(["ip", "-brief", "link", "show", "up"]).splitlines()) > 1:
        sys.exit("this slows the loopback down, so it needs a network of its own; run scripts/bench transfer")
    with arguments(__doc__) as given:
        model = given.peers / "models" / f"{MODEL}-F16.gguf"
        print("\n| Link | Shard, GB | Of the file | GB/s | Raw copy, GB/s | Ratio |\n|---|---|---|---|---|---|")
        for name, queue in given.choose(LINKS).items():
            output_of(["tc", "qdisc", "replace", "dev", "lo", "root", *queue.split()])
            rows = [measure(given, model) for _ in range(given.rounds)]
            print(f"| {name} | {' | '.join(spread(column, 2) for column in zip(*rows, strict=True))} |")


if __name__ == "__main__":
    main()
