"""Attention for an input that is computed whole, in one step, and so needs no KV cache."""

from dataclasses import dataclass

from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.attention import Attention
from tercet_engine.models.step import Forward, Rows, Step


@dataclass(frozen=True, kw_only=True)
class SpanAttention(Attention):
    """It has biases, QK norms and a window, and none of `Attention`'s rarer parts."""

    causal: bool

    def load(self, layer: Builder) -> tuple[Forward, Forward]:
        here, head_dim = layer.at("self_attn"), self.rope.head_dim
        width, kv_width = self.heads * head_dim, self.kv_heads * head_dim
        qkv = self._projection(here, here.shard.heads(self.heads), here.shard.heads(self.kv_heads))
        norm = self._norm(here, self.heads, self.kv_heads) if self.qk_norm else None
        rope = here.step_input(self.rope)

        def mix(step: Step, x: Rows) -> Rows:
            ops = step.encoder_ops
            y, values = ops.split(qkv(step, x), width + kv_width, kv_width)
            y = ops.rope(norm(step, y) if norm else y, step.inputs[rope])
            queries, keys = ops.split(y, width, kv_width)
            return ops.span_attention(
                queries, keys, values, head_dim, self.scale, causal=self.causal, window=self.window
            )

        return mix, here.output("o_proj", width, biased=self.output_bias)
