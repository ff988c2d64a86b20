"""Qwen4-MoE's embeddings of hashed n-grams, which are gated into the residual streams."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.convolution import causal_conv, conv_weights
from tercet_engine.models.step import Forward, Rows, Step
from tercet_engine.types.errors import LoadError


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    longest: int
    heads_per_length: int
    width: int
    table_parts: int
    conv_taps: int
    streams: int
    end_token: int
    """An n-gram does not reach back past this token, and is padded with it."""
    image_token: int

    def load(self, here: Builder) -> Forward:
        hidden, streams, total = here.hidden, self.streams, self.streams * here.hidden
        look_up = _Table(here.at("ple_embedding"), self)
        # Column `i` of this convolution is the token `i` places back.
        recent_tokens = causal_conv(here, torch.eye(self.longest).flip(0))
        positions = here.constant(torch.arange(here.context).float())
        project = here.linear({"key_proj": total, "value_proj": hidden}, self.width, min_bits=8)
        key_norm, query_norm, conv_norm = (
            here.head_norm(here.norm_weight(f"norm_{name}", total).view(streams, hidden))
            for name in ("key", "query", "conv")
        )
        weights = conv_weights(here, "conv1d", total, self.conv_taps)
        conv = causal_conv(here, weights, dilation=self.longest)

        def forward(step: Step, x: Rows) -> Rows:
            ops = step.ops
            tokens = ops.concat([ops.token_column(self.image_token)] * self.longest)
            ngrams = ops.concat([recent_tokens(step, tokens), ops.by_position(positions)])
            embeddings = ops.host_call(ngrams, look_up, self.width, reads_values=True)
            keys, value = ops.split(project(step, embeddings), total, hidden)
            scores = ops.head_sums(ops.multiply(key_norm(step, keys), query_norm(step, x)), streams)
            scores = ops.activate(ops.scale(scores, hidden**-0.5), "signed_sqrt")
            gated = ops.multiply(ops.concat([value] * streams), ops.activate(scores, "sigmoid"))
            return ops.add(gated, ops.activate(conv(step, conv_norm(step, gated)), "silu"))

        return forward


class _Table:
    """It is about 100 GB, and a token reads 16 of its rows, so it stays in the mapped files."""

    def __init__(self, here: Builder, spec: NgramEmbedding) -> None:
        heads = (spec.longest - 1) * spec.heads_per_length
        self._here, self._spec = here, spec
        self._multipliers = here.tensor("layer_multipliers", spec.longest, integers=True).clone()
        self._sizes = here.tensor("ngram_heads_vocab_sizes", heads, integers=True).clone()
        self._offsets = here.tensor("ngram_heads_offsets", heads, integers=True).clone()
        names = [f"ngram_embedding.shard_{part}.weight" for part in range(spec.table_parts)]
        names = ["ngram_embedding.weight"] if here.has("ngram_embedding.weight") else names
        self._parts = [
            here.tensor(name, -1, spec.width // heads) for name in filter(here.has, names)
        ]
        self._starts = torch.tensor([0, *map(len, self._parts)]).cumsum(0)
        if self._starts[-1] < (self._offsets + self._sizes).max():
            raise LoadError("the weights lack a part of the tensor ngram_embedding")

    def __call__(self, ngrams: Tensor) -> Tensor:
        """A row is its token, the tokens before it from last to first, and its position."""
        spec, (tokens, position) = self._spec, ngrams.cpu().long().tensor_split([-1], dim=1)
        ended = (tokens == spec.end_token) | (torch.arange(spec.longest) > position)
        ended[:, 0] = False
        products = tokens.masked_fill(ended.cumsum(1) > 0, spec.end_token) * self._multipliers
        for length in range(1, spec.longest):
            products[:, length] ^= products[:, length - 1]
        hashes = products[:, 1:].repeat_interleave(spec.heads_per_length, dim=1)
        rows = hashes % self._sizes + self._offsets  # [rows, heads]
        parts = torch.searchsorted(self._starts, rows, right=True) - 1
        found = self._parts[0].new_empty(*rows.shape, self._parts[0].shape[1])
        for part in parts.unique().tolist():
            found[parts == part] = self._parts[part][rows[parts == part] - self._starts[part]]
        return self._here.activations(found.flatten(1))
