"""LayerNorm, which encoders have where decoders have RMSNorm."""

from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.span_attention import encoder_operations
from tercet_engine.models.step import Forward


def layer_norm(here: Builder, module: str, *, biased: bool = True) -> Forward:
    weight, eps = here.constant(here.tensor(f"{module}.weight", here.hidden)), here.arch.norm_eps
    bias = here.constant(here.tensor(f"{module}.bias", here.hidden)) if biased else None
    return lambda step, x: encoder_operations(step).layer_norm(x, weight, bias, eps)
