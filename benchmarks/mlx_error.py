"""Measures what holding an MLX model in ggml's types does to its predictions. Start it with `scripts/bench mlx_error`.

`--model` is a folder that `mlx_lm.convert` made from the peers' Granite, with 4 or 5 bits in every matrix.
"""

import json
import sys
from http.client import HTTPConnection
from pathlib import Path

import torch
from compare import CORES, DEADLINE_SECONDS, Arguments, arguments, output_of, server
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ORIGINAL, PORT, CANDIDATES = "granite-3.1-1b-a400m-instruct", 7000, 20
TEXTS = ["README.md", "docs/clients.md", "benchmarks/serve.py", "crates/api/src/messages.rs"]
TEXT_TOKENS = 256


def dequantized(folder: Path) -> dict[str, torch.Tensor]:
    """By the names of transformers' files."""
    stored, weights = load_file(folder / "model.safetensors"), {}
    for module in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
        packed, scales, biases = (stored[f"{module}.{part}"] for part in ["weight", "scales", "biases"])
        bits = packed.shape[-1] * 32 // (scales.shape[-1] * 64)
        # Eight codes fill as many bytes as one has bits.
        words = (packed.view(torch.uint8).reshape(-1, bits).long() << 8 * torch.arange(bits)).sum(1, keepdim=True)
        codes = ((words >> bits * torch.arange(8)) & (2**bits - 1)).reshape(*scales.shape, 64)
        weights[f"{module}.weight"] = (codes * scales.float()[..., None] + biases.float()[..., None]).flatten(-2)
    for name in [name for name in weights if "switch_mlp.gate_proj" in name]:
        gate, up, down = (weights.pop(name.replace("gate_proj", f"{part}_proj")) for part in ["gate", "up", "down"])
        weights[name.replace("switch_mlp.gate_proj", "input_linear")] = torch.cat([gate, up], 1)
        weights[name.replace("switch_mlp.gate_proj", "output_linear")] = down
    return weights


def reference(original: Path, changes: dict[str, torch.Tensor], texts: torch.Tensor) -> torch.Tensor:
    """transformers' probabilities after each token."""
    weights = load_file(original / "model.safetensors")
    if changes.keys() - weights.keys():
        sys.exit(f"the model was not made from {ORIGINAL}")
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    if changes:
        model = type(model).from_pretrained(
            None, config=model.config, state_dict=weights | changes, dtype=torch.float32
        )
    with torch.no_grad():
        return torch.Tensor(model(texts).logits.flatten(0, 1).softmax(-1))


def ours(given: Arguments, model: str, texts: torch.Tensor) -> list[dict[str, float]]:
    """The likeliest tokens after each token, with their log-probabilities."""
    url, found = f"--url=http://127.0.0.1:{PORT}", []
    output_of([given.binary, "load", model, url, "--context=1024"])
    connection = HTTPConnection("127.0.0.1", PORT, timeout=DEADLINE_SECONDS)
    for prompt in (text[: end + 1] for text in texts.tolist() for end in range(len(text))):
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "logprobs": CANDIDATES, "ignore_eos": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        found += json.load(connection.getresponse())["choices"][0]["logprobs"]["top_logprobs"]
    output_of([given.binary, "unload", model, url])
    return found


def divergences(truth: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Kullback-Leibler, with all other tokens as one more."""
    truth, other = (torch.cat([one, (1 - one.sum(1, keepdim=True)).clamp(1e-6)], 1) for one in (truth, other))
    return (truth.xlogy(truth) - truth.xlogy(other)).sum(1)


def mean(values: torch.Tensor) -> str:
    return f"{values.mean():.4f} ± {values.std() / len(values) ** 0.5:.4f}"


def main() -> None:
    with arguments(__doc__) as given:
        original, (folder,) = given.peers / "models" / ORIGINAL, map(Path, given.model or sys.exit(__doc__))
        tokenizer, root = AutoTokenizer.from_pretrained(original), Path(__file__).parents[1]
        texts = torch.tensor([tokenizer.encode((root / name).read_text())[:TEXT_TOKENS] for name in TEXTS])
        unquantized, exact = (reference(original, changes, texts) for changes in [{}, dequantized(folder)])
        bits = json.loads((folder / "config.json").read_text())["quantization"]["bits"]
        command = [given.binary, "serve", "--no-discovery", "--offline", "--listen=127.0.0.1:0", f"--port={PORT}"]
        with server([*command, "--models-dir", folder.parent], CORES, PORT):
            rows = {tag: ours(given, f"{folder.name}:{tag}", texts) for tag in [f"Q{bits}_K", f"Q{bits}_1"]}
    # The tokens that both rows list. Those that are part of a character have no text of their own.
    ids = {str(tokenizer.decode([token])): token for token in range(len(tokenizer))}
    tokens = torch.zeros(len(exact), CANDIDATES, dtype=torch.long)
    listed = {name: torch.zeros(tokens.shape) for name in rows}
    for position, (first, second) in enumerate(zip(*rows.values(), strict=True)):
        for place, word in enumerate(word for word in first if word in second and word in ids and "\ufffd" not in word):
            tokens[position, place] = ids[word]
            for name, row in rows.items():
                listed[name][position, place] = torch.tensor(row[position][word]).exp()
    unquantized, exact = (one.gather(1, tokens) * (listed[f"Q{bits}_K"] > 0) for one in (unquantized, exact))
    print("| Divergence, with its standard error | From the unquantized model | From MLX's weights |\n|---|---|---|")
    for name, other in ({"transformers on MLX's weights": exact} | listed).items():
        print(f"| {name} | {mean(divergences(unquantized, other))} | {mean(divergences(exact, other))} |")
    when_compact, when_exact = (divergences(unquantized, other) for other in listed.values())
    print(f"| Their difference | {mean(when_compact - when_exact)} | |")


if __name__ == "__main__":
    main()
