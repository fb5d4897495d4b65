"""Measures speculative decoding against the same requests without it. Start it with `scripts/bench speculate`."""

import json
import sys
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from compare import DEADLINE_SECONDS, arguments, spread
from serve import PORT, get, pyrosome

CODE = """def summarize_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        customer = order["customer"].strip().lower()
        amount = sum(item["price"] * item["quantity"] for item in order["items"])
        if order.get("coupon"):
            amount -= min(amount, order["coupon"]["value"])
        totals[customer] = totals.get(customer, 0) + round(amount * (1 + tax_rate), 2)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "total": total} for name, total in ranked]
"""
PROMPTS = {
    "Copy and edit": f"Rename the function to total_by_customer. Give only the whole code.\n```python\n{CODE}```",
    "Free prose": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}
GRANITE, SMOL = "granite-3.1-1b-a400m-instruct-Q8_0", "SmolLM2-360M-Instruct-Q8_0"
TWO = ["--split=tensor", "--transport=tcp"]
SETUPS: dict[str, tuple[str, int, list[str]]] = {
    "Granite, one node": (GRANITE, 1, []),
    "Granite, two nodes": (GRANITE, 2, TWO),
    "SmolLM2-360M, one node": (SMOL, 1, []),
    "SmolLM2-360M, two nodes": (SMOL, 2, TWO),
    "SmolLM2-360M, one node, 135M as its draft": (SMOL, 1, ["--draft=SmolLM2-135M-Instruct-Q4_0"]),
}


def decode_rate(model: str, prompt: str, seed: int, speculate: bool) -> float:
    body: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 160}
    body |= {"temperature": 0.7 if prompt == PROMPTS["Free prose"] else 0, "seed": seed, "speculate": speculate}
    with closing(HTTPConnection("127.0.0.1", PORT, timeout=DEADLINE_SECONDS)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        return float(json.load(connection.getresponse())["timings"]["predicted_per_second"])


def main() -> None:
    with arguments(__doc__) as given:
        if any(given.peers.glob("models/*/STAND-IN")):
            sys.exit("speculation can be measured only with trained models")
        print(f"\n| Decode speed with ÷ without speculation | {' | '.join(PROMPTS)} | Accepted draft tokens |")
        print("|---|---|---|---|")
        for name, (model, nodes, flags) in given.choose(SETUPS).items():
            ratios = defaultdict(list)
            with pyrosome(given, nodes, flags, model=model):
                for seed in range(given.rounds):
                    for kind, prompt in PROMPTS.items():
                        # Each goes first in turn.
                        rates = {on: decode_rate(model, prompt, seed, on) for on in [seed % 2 == 0, seed % 2 == 1]}
                        ratios[kind].append(rates[True] / rates[False])
                instance = get("/v1/cluster")["instances"][0]
            right = f"{instance['accepted_tokens']} of {instance['guessed_tokens']}"
            print(f"| {name} | {' | '.join(spread(values, 2) for values in ratios.values())} | {right} |", flush=True)


if __name__ == "__main__":
    main()
