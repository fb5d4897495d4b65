"""Compares each kernel's perplexity with libllama's on the same file. Start it with `scripts/bench perplexity`.

The files are SmolLM2-135M in Q8_0, with every matrix of its layers whose rows are whole blocks in the type under test.
The text is the start of Python's reference. libllama rounds its inputs too, so the same weights in F32 tell which of
the two is nearer to the truth. Exits 1 if a target is missed.
"""

import json
import math
import sys
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics

from compare import DEADLINE_SECONDS, Arguments, arguments, output_of
from serve import PORT, pyrosome

SOURCE = "SmolLM2-135M-Instruct-F16.gguf"
ALL = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "IQ4_NL", "BF16"]
# Of this model's matrices only the last of each layer has rows of 256 values.
WIDE = ["IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
PIECES, CHARACTERS, MOST = 6, 2000, 0.005


def perplexity(given: Arguments, nodes: int, flags: list[str]) -> float:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    prompts = [text[piece * CHARACTERS :][:CHARACTERS] for piece in range(PIECES)]
    body = {"model": "trial", "prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
    connection = HTTPConnection("127.0.0.1", PORT, timeout=DEADLINE_SECONDS)
    with pyrosome(given, nodes, flags, model="trial", context=1024), closing(connection):
        connection.request("POST", "/v1/completions", json.dumps(body))
        choices = json.load(connection.getresponse())["choices"]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    cases = {kind: (kind, 1, list[str]()) for kind in ALL + WIDE}
    cases["A Q8_0 cache"] = "Q8_0", 1, ["--kv-type=q8_0"]
    cases["Sums in 16 bits, on two nodes"] = "Q8_0", 2, []
    with arguments(__doc__) as given, tempfile.TemporaryDirectory() as scratch:
        quantize, source = given.peers / "llama/bin/llama-quantize", given.peers / "models" / SOURCE
        given.peers, met = Path(scratch), True
        trial = given.peers / "models/trial.gguf"
        trial.parent.mkdir()
        print("\n| Kernel | libllama's perplexity | Ours ÷ that | F32 ÷ that |\n|---|---|---|---|")
        for name, (kind, nodes, flags) in given.choose(cases).items():
            pattern = "ffn_down" if kind in WIDE else "blk"
            output_of([quantize, "--tensor-type", f"{pattern}={kind}", source, trial, "Q8_0"])
            theirs = perplexity(given, 1, ["--engine=libllama", *flags])
            ratio = perplexity(given, nodes, ["--engine=native", "--split=tensor", *flags]) / theirs
            output_of([quantize, "--allow-requantize", trial.replace(given.peers / "rounded.gguf"), trial, "F32"])
            exact = perplexity(given, 1, ["--engine=libllama"]) / theirs
            print(f"| {name} | {theirs:.2f} | {ratio:.4f} | {exact:.4f} |", flush=True)
            met &= abs(ratio - 1) <= MOST
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
