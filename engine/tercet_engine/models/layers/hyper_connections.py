"""Qwen4's gated residual: several streams, which each sublayer reads and writes through gates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from tercet_engine.models.architecture import FeedForward, Hidden, LayerForward, Mixer
from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.ngram_embedding import NgramEmbedding
from tercet_engine.models.step import Rows, Step


@dataclass(frozen=True)
class HyperConnection:
    """The streams lie side by side, so a row of them is `streams * hidden` wide."""

    streams: int
    rank: int

    def load(self, model: Builder) -> Callable[[Step, Hidden], Rows]:
        """As the final norm, it only reads."""
        read = self.reader(model.at("hyper_connection_mixer"), writes=False)
        return lambda step, hidden: read(step, hidden.residual)[0]

    def reader(self, here: Builder, *, writes: bool) -> Callable[[Step, Rows], tuple[Rows, Rows]]:
        """It gives a sublayer's input, and how much of its output each stream is to get."""
        count, width = self.streams, self.streams * here.hidden
        norm = here.head_norm(here.norm_weight("hc_norm", width).view(count, -1))
        down = here.linear({"input_mix_weight_down": self.rank}, width, min_bits=8)
        up = here.linear({"input_mix_weight_up": width}, self.rank, min_bits=8)
        inject = here.linear({"block_inject_weight": count}, width, min_bits=16) if writes else None

        def read(step: Step, streams: Rows) -> tuple[Rows, Rows]:
            ops, normed = step.ops, norm(step, streams)
            low_rank = ops.activate(ops.scale(down(step, normed), 1 / count), "silu")
            gated = ops.multiply(normed, ops.activate(up(step, low_rank), "sigmoid"))
            mean = ops.scale(reduce(ops.add, ops.split(gated, *[here.hidden] * count)), 1 / count)
            if inject is None:
                return mean, None
            shares = ops.activate(ops.scale(inject(step, normed), 1 / count), "sigmoid")
            return mean, ops.scale(shares, 2)

        return read


@dataclass(frozen=True, kw_only=True)
class HyperLayer:
    mixer: Mixer
    mlp: FeedForward
    connection: HyperConnection
    is_first: bool
    """The first layer copies the embedding to every stream."""
    ngrams: NgramEmbedding | None = None

    def load(self, layer: Builder) -> LayerForward:
        count = self.connection.streams
        ngrams = self.ngrams and self.ngrams.load(layer.at("ple"))
        before_mixer = self.connection.reader(layer.at("attn_hyper_connection"), writes=True)
        mix, project = self.mixer.load(layer)
        before_mlp = self.connection.reader(layer.at("mlp_hyper_connection"), writes=True)
        mlp = self.mlp.load(layer)

        def forward(step: Step, hidden: Hidden) -> Hidden:
            ops = step.ops

            def write(streams: Rows, output: Rows, shares: Rows) -> Rows:
                return ops.add(streams, ops.multiply(ops.concat([output] * count), shares))

            streams = ops.concat([hidden.residual] * count) if self.is_first else hidden.residual
            streams = ops.add(streams, ngrams(step, streams)) if ngrams else streams
            x, shares = before_mixer(step, streams)
            if step.only_writes_caches:
                return Hidden(mix(step, x))
            x, shares, streams = step.after_mixing(mix(step, x), shares, streams)
            streams = write(streams, project(step, x), shares)
            x, shares = before_mlp(step, streams)
            return Hidden(write(streams, mlp(step, x), shares))

        return forward
