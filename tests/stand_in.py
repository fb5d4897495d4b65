"""stand_in.py LLAMA_SOURCE FOLDER: writes a checkpoint of seeded random weights, shaped as the model FOLDER names.

It serves where the hub does not give that model. It takes the same memory and arithmetic, and writes nonsense.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader, TokenType
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 8192}
GRANITE = {"architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "max_position_embeddings": 131072}
GRANITE |= {"num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 1 / 64}
GRANITE |= {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
# The family, the sizes, and the token that ends a turn.
SHAPES = {
    "SmolLM2-135M-Instruct": (LLAMA, [576, 1536, 30, 9, 3], "<|im_end|>"),
    "SmolLM2-360M-Instruct": (LLAMA, [960, 2560, 32, 15, 5], "<|im_end|>"),
    "granite-3.1-1b-a400m-instruct": (GRANITE, [1024, 512, 24, 16, 8], "<|end_of_text|>"),
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def tokenizer(source: Path, end: str) -> Tokenizer:
    """StarCoder's, from llama.cpp's tests. It has as many tokens as the real ones."""
    fields = GGUFReader(source / "models/ggml-vocab-starcoder.gguf").fields
    tokens, merges, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ["tokens", "merges", "token_type"])
    tokens[1:3] = ["<|im_start|>", end]
    built = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [tuple(m.split()) for m in merges]))
    digits, words = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence([digits, words]), decoders.ByteLevel()
    built.add_special_tokens([token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.CONTROL])
    return built


def weights(config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    hidden, inner, layers, heads, kv_heads = (config[size] for size in SIZES)
    experts = config.get("num_local_experts")

    def matrix(*shape: int, gain: float = 1) -> torch.Tensor:
        return (torch.randn(shape) * (gain / shape[-1] ** 0.5)).bfloat16()

    yield "embed_tokens", matrix(config["vocab_size"], hidden, gain=2)
    # With equal signs, the tied head would only repeat the last token.
    yield "norm", torch.randn(hidden).sign().bfloat16() * config.get("logits_scaling", 1)
    for layer in range(layers):
        parts = {name: torch.ones(hidden).bfloat16() for name in ["input_layernorm", "post_attention_layernorm"]}
        parts |= {f"self_attn.{name}_proj": matrix(hidden // heads * kv_heads, hidden) for name in "kv"}
        # Stronger attention would make all tokens alike, and send them to the same experts.
        parts |= {"self_attn.q_proj": matrix(hidden, hidden), "self_attn.o_proj": matrix(hidden, hidden, gain=0.3)}
        if experts:
            parts["block_sparse_moe.router.layer"] = matrix(experts, hidden)
            parts["block_sparse_moe.input_linear"] = matrix(experts, 2 * inner, hidden)
            parts["block_sparse_moe.output_linear"] = matrix(experts, hidden, inner)
        else:
            parts |= {f"mlp.{name}_proj": matrix(inner, hidden) for name in ["gate", "up"]}
            parts["mlp.down_proj"] = matrix(hidden, inner)
        yield from ((f"layers.{layer}.{name}", values) for name, values in parts.items())


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    family, sizes, end = SHAPES[folder.name]
    words = tokenizer(source, end)
    config = {**family, **dict(zip(SIZES, sizes, strict=True)), "vocab_size": words.get_vocab_size()}
    config |= {"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 1e5, "tie_word_embeddings": True}
    config |= {"dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "chat_template": TEMPLATE}
    folder.mkdir(exist_ok=True)
    (folder / "STAND-IN").write_text("The weights are random.\n")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    words.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    save_file({f"model.{name}.weight": values for name, values in weights(config)}, folder / "model.safetensors")


if __name__ == "__main__":
    main()
