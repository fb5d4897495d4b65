"""Ollama's client manages a model: `named.rs` gives the node, the repository and its size."""

import sys
import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone

import ollama

ADDRESS, REPO, SIZE = sys.argv[1], sys.argv[2], int(sys.argv[3])
client = ollama.Client(f"http://{ADDRESS}")


def status_of(call: Callable[[str], object], model: str) -> int:
    try:
        call(model)
    except ollama.ResponseError as error:
        return error.status_code
    return 200


def listed() -> list[str | None]:
    return [model.model for model in client.list().models]


lines = []
for line in client.pull(REPO, stream=True):
    if line.total and not any(earlier.total for earlier in lines):
        assert (line.completed or 0) < line.total and line.digest, line
        # The hub goes on when it reads this.
        print(flush=True)
    lines.append(line)
assert lines[-1].status == "success" and lines[-2].completed == lines[-2].total == SIZE, lines
assert REPO in listed() and client.pull(REPO).status == "success"
assert status_of(client.pull, "absent") == 404

client.generate(REPO, "Hi", keep_alive="10m", options={"num_ctx": 64, "num_predict": 1})
[running] = client.ps().models
assert running.context_length == 64 and running.expires_at, running
assert timedelta(minutes=7) < running.expires_at - datetime.now(timezone.utc) <= timedelta(minutes=10), running

assert client.delete(REPO).status == "success"
assert REPO not in listed() and not client.ps().models and status_of(client.delete, REPO) == 404

# A model in the user's own folder is neither deleted nor unloaded.
client.generate("llama-9x3")
assert status_of(client.delete, "llama-9x3") == 409 and client.ps().models
client.generate("llama-9x3", "Hi", keep_alive=0.1, options={"num_predict": 1})
deadline = time.monotonic() + 120
while client.ps().models:
    assert time.monotonic() < deadline
    time.sleep(0.05)
assert status_of(client.delete, "llama-9x3") == 404 and "llama-9x3" in listed()
