"""Writes a tiny Llama with the gguf package, in any tensor types."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from tercet_engine.checkpoints.gguf.files import read_gguf
from tercet_engine.checkpoints.gguf.views import View
from tests.support.tiny_model import SPECIAL_TOKENS, TEMPLATE

VOCABULARY = 320
# Where each block has its float16 scales, if not in its first two bytes.
_SCALES = {
    **dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], (0, 2)),
    Type.IQ1_M: (),
    Type.Q6_K: (208,),
    Type.Q3_K: (108,),
    Type.Q2_K: (80, 82),
    Type.TQ1_0: (52,),
    Type.TQ2_0: (64,),
}


def random_blocks(kind, shape, random, spread):
    """The package cannot quantize to most types. Random bytes also reach every code."""
    if kind in (Type.F32, Type.F16, Type.BF16):
        return gguf.quantize(random.normal(0, spread, shape).astype(np.float32), kind)
    size, count = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // size, count), np.uint8)
    rows = blocks.reshape(*shape[:-1], -1)
    if kind == Type.MXFP4:
        blocks[..., 0] = blocks[..., 0] % 3 + (124 + round(np.log2(spread)))
        return rows
    places, sizes = _SCALES.get(kind, (0,)), random.uniform(0.5, 1, (*blocks.shape[:-1], 1))
    sizes *= random.choice([-1, 1], sizes.shape)  # or mins would give the weights a mean
    for _ in range(2):
        halves = sizes.astype(np.float16).view(np.uint8)
        if kind == Type.IQ1_M:  # its scale is the top nibbles of the last four shorts
            nibbles = np.stack([halves << 4, halves & 0xF0], -1).reshape(*halves.shape[:-1], 4)
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles
        for at in places:
            blocks[..., at : at + 2] = halves
        sizes *= spread / gguf.dequantize(rows, kind).std()
    return rows


def write_gguf(path, type_of=lambda name: Type.Q8_0, *, dequantized=False, hidden=256, **options):
    """`metadata` and `tensors` change entries, or remove them with None."""
    metadata, tensors = options.pop("metadata", {}), options.pop("tensors", {})
    writer, random = gguf.GGUFWriter(path, "llama", **options), np.random.default_rng(0)
    tokens = [*SPECIAL_TOKENS, *sorted(ByteLevel.alphabet()), "th"]
    kinds = [3] * 3 + [1] * 257 + [5] * (VOCABULARY - len(tokens))
    usual = {
        "llama.block_count": 2,
        "llama.context_length": 512,
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": 3 * hidden,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{n}]" for n in range(len(tokens), VOCABULARY)],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["t h"],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }
    for key, value in (usual | metadata).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    layer = {"attn_norm": None, "attn_q": (1, 1), "attn_k": (0.5, 1), "attn_v": (0.5, 1)}
    layer |= {"attn_output": (1, 1), "ffn_norm": None, "ffn_gate": (3, 1), "ffn_up": (3, 1)}
    shapes = {"token_embd.weight": (VOCABULARY, hidden), "output_norm.weight": (hidden,)}
    for name, sizes in (layer | {"ffn_down": (1, 3)}).items():
        shape = [int(size * hidden) for size in sizes or [1]]
        shapes |= {f"blk.{index}.{name}.weight": shape for index in range(2)}
    for name, shape in (shapes | tensors).items():
        if shape and len(shape) == 1:
            writer.add_tensor(name, random.normal(1, 0.2, shape).astype(np.float32))
        elif shape:
            stored = random_blocks(kind := type_of(name), shape, random, shape[-1] ** -0.5)
            if dequantized:
                writer.add_tensor(name, gguf.dequantize(stored, kind))
            else:
                writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_whole(*paths):
    """The files' metadata, and their float32 tensors."""
    metadata, tensors = {}, {}
    for file in (read_gguf([path]) for path in reversed(paths)):
        metadata |= {k: v for k, v in file.metadata.items() if not k.startswith("GGUF.")}
        tensors |= {name: View.whole(each).values().numpy() for name, each in file.tensors.items()}
    return metadata, tensors


def write_whole(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
