"""Writes GGUF files with random weights in the shapes of real models. Speed depends on shapes and types, not on values.

NAME-thin has the real depth and vocabulary at a small width, and NAME-of-N is what one of N tensor ranks would hold.
It uses only the standard library, so that it runs wherever the GPU kit does.
"""

import argparse
import math
import os
import random
import struct
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0
    # Of the delta rule, which three layers in four then have. Each has two value heads of the same size.
    linear_heads: int = 0
    linear_size: int = 128
    # Q4_K in place of Q4_0, as in most files that people download.
    k_quants: bool = False
    # Whether a prediction layer follows the others.
    predicts: bool = False


SHAPES = {
    "llama-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "qwen3-30b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, 128, 8),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 32, 4),
    "qwen3.5-35b": Shape("qwen35moe", 40, 2048, 16, 2, 256, 512, 248320, 256, 8, 16),
}
SHAPES |= {
    f"{name}-thin": replace(shape, hidden=256, heads=4, kv_heads=2, head_size=64, ffn=128)
    for name, shape in SHAPES.items()
}
SHAPES["qwen3.5-35b-thin"] = replace(SHAPES["qwen3.5-35b-thin"], experts=32, linear_heads=2, linear_size=32)
SHAPES |= {
    # Some of the layers, with a head cut in proportion.
    "llama-8b-part": Shape("llama", 12, 4096, 32, 8, 128, 14336, 48096),
    "llama-70b-slice": Shape("llama", 3, 8192, 64, 8, 128, 28672, 4800),
    "llama-70b-part": Shape("llama", 12, 8192, 64, 8, 128, 28672, 19200),
    "qwen3-235b-part": Shape("qwen3moe", 8, 4096, 64, 4, 128, 1536, 12800, 128, 8),
    "qwen3.5-35b-part": Shape("qwen35moe", 4, 2048, 16, 2, 256, 512, 24832, 256, 8, 16, k_quants=True),
    "qwen3-30b-part": Shape("qwen3moe", 4, 2048, 32, 4, 128, 768, 12800, 128, 8, k_quants=True),
    "gpt-oss-20b-part": Shape("gpt-oss", 2, 2880, 64, 8, 64, 2880, 16768, 32, 4),
    "try-moe": Shape("qwen3moe", 2, 256, 4, 2, 64, 128, 2048, 8, 2),
    "try-oss": Shape("gpt-oss", 2, 256, 4, 2, 64, 128, 2048, 8, 2),
    "try-dense": Shape("llama", 2, 256, 4, 2, 64, 512, 2048),
}
SHAPES["qwen3.5-35b-predicting"] = replace(SHAPES["qwen3.5-35b-part"], layers=8, predicts=True)


@dataclass(frozen=True)
class Kind:
    """One of ggml's types."""

    code: int
    block_values: int
    block_bytes: int


F32, Q4_0, Q8_0, MXFP4 = Kind(0, 1, 4), Kind(2, 32, 18), Kind(8, 32, 34), Kind(39, 32, 17)
Q4_K = Kind(12, 256, 144)
# Tensors repeat one pool of blocks. Their count is prime, and above any count of rows, so no two rows are equal.
POOL_BLOCKS = 262_147
ALIGNMENT = 32
KERNEL, ATTENTION_INTERVAL = 4, 4


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: Kind
    # The length of a row comes last.
    sizes: tuple[int, ...]

    @property
    def byte_count(self) -> int:
        return math.prod(self.sizes) // self.kind.block_values * self.kind.block_bytes


def shape_of(name: str) -> Shape:
    base, divided, count = name.partition("-of-")
    if base not in SHAPES:
        raise ValueError(f"there is no shape {base}; choose from {', '.join(SHAPES)}")
    shape = SHAPES[base]
    if not divided:
        return shape
    ranks = int(count) if count.isdecimal() else 0
    if not ranks or shape.kv_heads % ranks or shape.ffn % (Q4_0.block_values * ranks):
        raise ValueError(
            f"{base} cannot be cut into {count} equal parts; choose a number that divides heads and blocks"
        )
    parts = {
        field: getattr(shape, field) // ranks for field in ("heads", "kv_heads", "linear_heads", "ffn", "vocabulary")
    }
    return replace(shape, **parts)


def delta_rule_tensors(shape: Shape, dense: Kind) -> list[Tensor]:
    heads, hidden = 2 * shape.linear_heads, shape.hidden
    values = heads * shape.linear_size
    return [
        Tensor("attn_qkv.weight", dense, (2 * values, hidden)),
        Tensor("attn_gate.weight", dense, (values, hidden)),
        Tensor("ssm_beta.weight", dense, (heads, hidden)),
        Tensor("ssm_alpha.weight", dense, (heads, hidden)),
        Tensor("ssm_conv1d.weight", F32, (2 * values, KERNEL)),
        Tensor("ssm_a", F32, (heads,)),
        Tensor("ssm_dt.bias", F32, (heads,)),
        Tensor("ssm_norm.weight", F32, (shape.linear_size,)),
        Tensor("ssm_out.weight", dense, (hidden, values)),
    ]


def tensors(shape: Shape) -> list[Tensor]:
    is_oss, is_hybrid = shape.architecture == "gpt-oss", shape.linear_heads > 0
    dense, hidden, ffn = Q8_0 if is_oss else Q4_K if shape.k_quants else Q4_0, shape.hidden, shape.ffn
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    matrices = [
        Tensor("attn_q", dense, (queries * (2 if is_hybrid else 1), hidden)),
        Tensor("attn_k", dense, (keys, hidden)),
        Tensor("attn_v", dense, (keys, hidden)),
        Tensor("attn_output", dense, (hidden, queries)),
    ]
    if shape.experts:
        kind = MXFP4 if is_oss else dense
        matrices += [
            Tensor("ffn_gate_inp", F32, (shape.experts, hidden)),
            Tensor("ffn_gate_exps", kind, (shape.experts, ffn, hidden)),
            Tensor("ffn_up_exps", kind, (shape.experts, ffn, hidden)),
            Tensor("ffn_down_exps", kind, (shape.experts, hidden, ffn)),
        ]
    if is_hybrid or not shape.experts:
        shared = "_shexp" if is_hybrid else ""
        matrices += [
            Tensor(f"ffn_gate{shared}", dense, (ffn, hidden)),
            Tensor(f"ffn_up{shared}", dense, (ffn, hidden)),
            Tensor(f"ffn_down{shared}", dense, (hidden, ffn)),
        ]
    vectors = {"attn_norm": hidden, "post_attention_norm" if is_oss or is_hybrid else "ffn_norm": hidden}
    if is_hybrid:
        vectors["ffn_gate_inp_shexp"] = hidden
    if shape.architecture.startswith("qwen3"):
        vectors |= {"attn_q_norm": shape.head_size, "attn_k_norm": shape.head_size}
    if is_oss:
        vectors["attn_sinks"] = shape.heads
    layer = [Tensor(f"{name}.weight", F32, (size,)) for name, size in vectors.items()]
    layer += [replace(matrix, name=f"{matrix.name}.weight") for matrix in matrices]
    layer += [Tensor(f"{matrix.name}.bias", F32, matrix.sizes[:-1]) for matrix in matrices if is_oss]
    of_attention = ("attn_q", "attn_k", "attn_v", "attn_output")
    recurrent = [tensor for tensor in layer if not tensor.name.startswith(of_attention)] + delta_rule_tensors(
        shape, dense
    )
    layers = [recurrent if is_hybrid and (index + 1) % ATTENTION_INTERVAL else layer for index in range(shape.layers)]
    if shape.predicts:
        norms = [Tensor(f"nextn.{name}.weight", F32, (hidden,)) for name in ("enorm", "hnorm", "shared_head_norm")]
        layers.append([*layer, *norms, Tensor("nextn.eh_proj.weight", dense, (hidden, 2 * hidden))])
    return [
        Tensor("token_embd.weight", dense, (shape.vocabulary, hidden)),
        Tensor("output.weight", dense, (shape.vocabulary, hidden)),
        Tensor("output_norm.weight", F32, (hidden,)),
        *(replace(tensor, name=f"blk.{index}.{tensor.name}") for index, own in enumerate(layers) for tensor in own),
    ]


Value = int | float | str | list[int] | list[str]


def metadata(shape: Shape) -> dict[str, Value]:
    is_oss = shape.architecture == "gpt-oss"
    model: dict[str, Value] = {
        "block_count": shape.layers + shape.predicts,
        "context_length": 131072 if is_oss else 40960,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    if shape.experts:
        model |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
        model["expert_feed_forward_length"] = shape.ffn
    if is_oss:
        model["attention.sliding_window"] = 128
    if shape.predicts:
        model["nextn_predict_layers"] = 1
    if shape.linear_heads:
        pairs = shape.head_size // 8
        model |= {
            "expert_shared_feed_forward_length": shape.ffn,
            "full_attention_interval": ATTENTION_INTERVAL,
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3, 0],
            "ssm.conv_kernel": KERNEL,
            "ssm.group_count": shape.linear_heads,
            "ssm.time_step_rank": 2 * shape.linear_heads,
            "ssm.state_size": shape.linear_size,
            "ssm.inner_size": 2 * shape.linear_heads * shape.linear_size,
        }

    # GPT-2 gives each byte a printable character.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    tokens = ["<|end|>", *(chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)), "~~"]
    tokens += [f"Ġw{index}" for index in range(shape.vocabulary - len(tokens))]
    control, normal = 3, 1
    return {
        "general.architecture": shape.architecture,
        **{f"{shape.architecture}.{key}": value for key, value in model.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["~ ~"],
        "tokenizer.ggml.token_type": [control] + [normal] * (len(tokens) - 1),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
    }


def encode_text(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def encode_value(value: Value) -> bytes:
    """With GGUF's code for its type in front."""
    u32, i32, f32, text, array = 4, 5, 6, 8, 9
    if isinstance(value, int):
        return struct.pack("<II", u32, value)
    if isinstance(value, float):
        return struct.pack("<If", f32, value)
    if isinstance(value, str):
        return struct.pack("<I", text) + encode_text(value)
    items = (encode_text(item) if isinstance(item, str) else struct.pack("<i", item) for item in value)
    return struct.pack("<IIQ", array, text if isinstance(value[0], str) else i32, len(value)) + b"".join(items)


@cache
def pool(kind: Kind) -> memoryview:
    rng = random.Random(kind.code)
    if kind == F32:
        return memoryview(struct.pack(f"<{POOL_BLOCKS}f", *(rng.gauss(0, 0.02) for _ in range(POOL_BLOCKS))))
    blocks = bytearray(rng.randbytes(POOL_BLOCKS * kind.block_bytes))
    # A block starts with its scale. These give values of about 0.02.
    if kind == MXFP4:
        blocks[:: kind.block_bytes] = bytes([120]) * POOL_BLOCKS
    elif kind == Q4_K:
        # With equal scales and minimums, the codes lie evenly around zero.
        for place, byte in enumerate(struct.pack("<ee", 0.0004, 0.003) + bytes([0x11]) * 12):
            blocks[place :: kind.block_bytes] = bytes([byte]) * POOL_BLOCKS
    else:
        low, high = struct.pack("<e", 0.003 if kind == Q4_0 else 0.0002)
        blocks[:: kind.block_bytes] = bytes([low]) * POOL_BLOCKS
        blocks[1 :: kind.block_bytes] = bytes(rng.choices([high, high | 0x80], k=POOL_BLOCKS))
    return memoryview(blocks)


def write_values(file: BinaryIO, tensor: Tensor, rng: random.Random) -> None:
    if "norm" in tensor.name or tensor.name.endswith("ssm_a"):
        # A state must decay.
        file.write(struct.pack("<f", 1 if "norm" in tensor.name else -0.1) * math.prod(tensor.sizes))
        return
    start, left = rng.randrange(POOL_BLOCKS) * tensor.kind.block_bytes, tensor.byte_count
    while left:
        left -= file.write(pool(tensor.kind)[start : start + left])
        start = 0


def write(folder: Path, name: str) -> Path:
    """The same name always gives the same bytes, and the file appears only when it is whole."""
    shape = shape_of(name)
    listed, keys = tensors(shape), metadata(shape)
    path, partial = folder / f"{name}.gguf", folder / f"{name}.{os.getpid()}.partial"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(keys)))
            file.writelines(encode_text(key) + encode_value(value) for key, value in keys.items())
            offset = 0
            for tensor in listed:
                sizes = tensor.sizes[::-1]
                file.write(encode_text(tensor.name))
                file.write(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.kind.code, offset))
                offset += tensor.byte_count + -tensor.byte_count % ALIGNMENT
            file.write(bytes(-file.tell() % ALIGNMENT))
            rng = random.Random(name)
            for tensor in listed:
                write_values(file, tensor, rng)
                file.write(bytes(-file.tell() % ALIGNMENT))
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checked_name(text: str) -> str:
    """For argparse."""
    name = text.strip().lower()
    try:
        shape_of(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", type=checked_name, metavar="name", help=", ".join(SHAPES))
    arguments = parser.parse_args()
    for name in arguments.names:
        try:
            write(arguments.folder, name)
        except OSError as error:
            parser.exit(1, f"error: {name} cannot be written: {error}\n")


if __name__ == "__main__":
    main()
