"""Whisper: an audio encoder, and a text decoder that attends to it. Each is one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.checkpoints.weights.unread import check_all_read
from tercet_engine.checkpoints.whisper import WhisperConfig
from tercet_engine.models.step import Rows
from tercet_engine.types.speech import AUDIO_POSITIONS
from tercet_kernels.caches import KVSpec
from tercet_kernels.interface import Backend, Cache, Matrix, Operations, RopeTable
from tercet_kernels.quantizer import quantize

FRAMES_PER_ROW = 5
"""The two convolutions see the mel frames from `2 * row - 2` to `2 * row + 2`."""

_EPS = 1e-5

Ops = Operations[Rows]
_Norm = tuple[Tensor, Tensor, float]


class _Attention(NamedTuple):
    norm: _Norm
    inputs: Matrix
    """Queries, keys and values; in cross-attention, only the queries."""
    output: Matrix


class _Layer(NamedTuple):
    attention: _Attention
    mlp_norm: _Norm
    up: Matrix
    down: Matrix


def cache_specs(config: WhisperConfig) -> list[KVSpec]:
    """Each decoder layer's cache of the audio, and then each one's of the text.

    No token leaves these windows. They differ so that each kind has a block table of its own.
    """
    heads, layers = config.decoder_attention_heads, config.decoder_layers
    windows = None, config.max_target_positions
    return [KVSpec(heads, config.d_model // heads, w) for w in windows for _ in range(layers)]


class Whisper:
    def __init__(
        self, config: WhisperConfig, weights: Weights, backend: Backend, bits: int | None
    ) -> None:
        read = _Reader(
            weights.renamed(lambda name: name.removeprefix("model.")), backend, bits, config.d_model
        )
        self._bins, self._width = bins, width = config.num_mel_bins, config.d_model
        self._head_dim = width // config.decoder_attention_heads
        half = self._head_dim // 2  # the caches are written by RoPE's kernel, which turns nothing
        no_turn = torch.zeros(half), torch.ones(half), torch.zeros(half, dtype=torch.int32)
        self._rope = RopeTable(*map(backend.constant, no_turn))
        self._positions = backend.constant(torch.arange(AUDIO_POSITIONS).float())
        self._not_first = backend.constant((torch.arange(AUDIO_POSITIONS) > 0).float())

        self._convolutions = read.convolution("conv1", bins), read.convolution("conv2", width)
        self._audio_positions = read.positions("encoder", AUDIO_POSITIONS)
        self._encoder = [
            read.layer(f"encoder.layers.{i}", config.encoder_ffn_dim)
            for i in range(config.encoder_layers)
        ]
        self._encoder_norm = read.norm("encoder.layer_norm")

        layers = [f"decoder.layers.{index}" for index in range(config.decoder_layers)]
        self._embeddings = self._head = read.table("decoder.embed_tokens", config.vocab_size)
        if not config.tie_word_embeddings:
            self._head = read.table("proj_out", config.vocab_size)
        self._text_positions = read.positions("decoder", config.max_target_positions)
        self._decoder = [read.layer(layer, config.decoder_ffn_dim) for layer in layers]
        self._cross = [read.attention(f"{layer}.encoder_attn", "q") for layer in layers]
        self._cross_kv = [read.projections(f"{layer}.encoder_attn", "kv") for layer in layers]
        self._decoder_norm = read.norm("decoder.layer_norm")
        weights.ignore("proj_out.")
        check_all_read(weights, is_quantized=False)

    def encode(self, ops: Ops, caches: Sequence[Cache]) -> Rows:
        """Writes the decoder's keys and values of one window. Its result means nothing."""
        first, second = self._convolutions
        frames = [ops.input_features(tap * self._bins, 3 * self._bins) for tap in range(3)]
        taps = [ops.activate(ops.linear(each, first), "gelu_erf") for each in frames]
        taps[0] = ops.multiply(
            taps[0], ops.by_position(self._not_first)
        )  # the second one's padding
        x = ops.activate(ops.linear(ops.concat(taps), second), "gelu_erf")
        x, rotations = (
            self._with_positions(ops, x, self._audio_positions),
            ops.rotations(self._rope),
        )
        for layer in self._encoder:  # each borrows a cache that is filled only afterwards
            x = self._self_attention(ops, x, layer.attention, rotations, caches[0], causal=False)
            x = _mlp(ops, x, layer)
        x = ops.layer_norm(x, *self._encoder_norm)
        unused_query = ops.split(x, self._head_dim, self._width - self._head_dim)[0]
        for matrix, cache in zip(self._cross_kv, caches, strict=False):
            ops.rope_and_store(ops.concat([unused_query, ops.linear(x, matrix)]), rotations, cache)
        return ops.sampled_rows(x)

    def decode(self, ops: Ops, caches: Sequence[Cache]) -> Rows:
        """The logits. The batch's `visible_ends` must be the audio's end."""
        x = self._with_positions(ops, ops.embed(self._embeddings), self._text_positions)
        rotations, text_caches = ops.rotations(self._rope), caches[len(self._decoder) :]
        layers = zip(self._decoder, self._cross, caches, text_caches, strict=False)
        for layer, cross, audio, text in layers:
            x = self._self_attention(ops, x, layer.attention, rotations, text, causal=True)
            queries = ops.linear(ops.layer_norm(x, *cross.norm), cross.inputs)
            mixed = ops.attention(queries, audio, self._head_dim**-0.5, bidirectional=True)
            x = _mlp(ops, ops.add(x, ops.linear(mixed, cross.output)), layer)
        return ops.linear(ops.layer_norm(ops.sampled_rows(x), *self._decoder_norm), self._head)

    def _with_positions(self, ops: Ops, x: Rows, table: Tensor) -> Rows:
        def look_up(positions: Tensor) -> Tensor:
            return table.index_select(0, positions[:, 0].int())

        return ops.add(x, ops.host_call(ops.by_position(self._positions), look_up, self._width))

    def _self_attention(
        self,
        ops: Ops,
        x: Rows,
        attention: _Attention,
        rotations: Rows,
        cache: Cache,
        *,
        causal: bool,
    ) -> Rows:
        qkv = ops.linear(ops.layer_norm(x, *attention.norm), attention.inputs)
        queries = ops.rope_and_store(qkv, rotations, cache)
        mixed = ops.attention(queries, cache, self._head_dim**-0.5, bidirectional=not causal)
        return ops.add(x, ops.linear(mixed, attention.output))


def _mlp(ops: Ops, x: Rows, layer: _Layer) -> Rows:
    up = ops.linear(ops.layer_norm(x, *layer.mlp_norm), layer.up)
    return ops.add(x, ops.linear(ops.activate(up, "gelu_erf"), layer.down))


@dataclass
class _Reader:
    weights: Weights
    backend: Backend
    bits: int | None
    width: int

    def layer(self, name: str, inner: int) -> _Layer:
        up = self._linear(f"{name}.fc1", inner, self.width)
        down = self._linear(f"{name}.fc2", self.width, inner)
        attention = self.attention(f"{name}.self_attn", "qkv")
        return _Layer(attention, self.norm(f"{name}.final_layer_norm"), up, down)

    def attention(self, name: str, parts: str) -> _Attention:
        output = self._linear(f"{name}.out_proj", self.width, self.width)
        return _Attention(self.norm(f"{name}_layer_norm"), self.projections(name, parts), output)

    def projections(self, name: str, parts: str) -> Matrix:
        """Some of q, k and v, fused. Keys have no bias."""
        read, width = self.weights.read, self.width
        weight = torch.cat([read(f"{name}.{part}_proj.weight", width, width) for part in parts])
        biases = [
            torch.zeros(width) if part == "k" else read(f"{name}.{part}_proj.bias", width)
            for part in parts
        ]
        return self._matrix(weight, torch.cat(biases), self.bits)

    def norm(self, name: str) -> _Norm:
        weight, bias = (self.weights.read(f"{name}.{p}", self.width) for p in ("weight", "bias"))
        return self.backend.constant(weight), self.backend.constant(bias), _EPS

    def convolution(self, name: str, inputs: int) -> Matrix:
        """It takes its three taps side by side."""
        weight = self.weights.read(f"encoder.{name}.weight", self.width, inputs, 3)
        bias = self.weights.read(f"encoder.{name}.bias", self.width)
        return self._matrix(weight.transpose(1, 2).flatten(1), bias, None)

    def table(self, name: str, rows: int) -> Matrix:
        """The logits are sensitive to these weights, so they keep 8 bits."""
        return self._matrix(
            self.weights.read(f"{name}.weight", rows, self.width), None, self.bits and 8
        )

    def positions(self, name: str, count: int) -> Tensor:
        """In the type of the activations."""
        table, backend = (
            self.weights.read(f"{name}.embed_positions.weight", count, self.width),
            self.backend,
        )
        dtype = torch.float32 if backend.name.startswith("cpu") else backend.dtype
        return table.to(backend.device, dtype, copy=True)

    def _linear(self, name: str, outputs: int, inputs: int) -> Matrix:
        weight = self.weights.read(f"{name}.weight", outputs, inputs)
        return self._matrix(weight, self.weights.read(f"{name}.bias", outputs), self.bits)

    def _matrix(self, weight: Tensor, bias: Tensor | None, bits: int | None) -> Matrix:
        return self.backend.matrix(
            quantize(weight, bits, self.backend.device) if bits else weight, bias
        )
