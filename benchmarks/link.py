"""A second network, behind a link with a rate and a delay."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NEAR, FAR = "10.1.0.1", "10.1.0.2"
RELAY = Path(__file__).parents[1] / "crates/pyrosome/tests/cli/delay.py"
# The relay shares the cores with what is measured, so packets are as large as those that a network card cuts up.
MTU = 65000


@contextmanager
def waiting(command: list[str]) -> Iterator[int]:
    """A process that prints a line when it is ready, and ends with its input."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            sys.exit(f"{' '.join(command)} failed")
        yield process.pid


@contextmanager
def slow_link(gigabits: float = 1, microseconds: int = 150) -> Iterator[list[str]]:
    """Gives the words that run a command at the far end. The delay is each way."""
    holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && cat"]
    with waiting([sys.executable, str(RELAY), str(microseconds / 1000), str(gigabits)]), waiting(holder) as far:
        enter = ["nsenter", f"--net=/proc/{far}/ns/net"]
        subprocess.run(["ip", "link", "set", "far", "netns", str(far)], check=True)
        for prefix, name, address in [([], "near", NEAR), (enter, "far", FAR)]:
            script = f"ip address add {address}/24 dev {name}; ip link set {name} mtu {MTU} up"
            subprocess.run([*prefix, "sh", "-ec", script], check=True)
        yield enter
