"""The scheduler's `CostModel` for a model's shape and a kind of processor.

It is not measured at load, which would take seconds and differ from one start to the next.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import TypeVar

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.layers.attention import Attention
from tercet_engine.models.layers.latent_attention import LatentAttention
from tercet_engine.models.layers.moe import DenseAndExperts, MoE
from tercet_engine.scheduler.cost_model import AttentionCost, CostModel

# The roofline's ridge: how many multiply-adds take as long as reading one 16-bit value.
_RIDGES = {"triton": 200, "cpu-amx": 48, "cpu-avx512bf16": 11, "cpu-avx512vnni": 8, "cpu-avx512": 8}
_USUAL_RIDGE = 6
_MAX_CORE_FACTOR = 3  # with more cores, arithmetic grows faster than the memory's bandwidth
_INTEGER_SPEEDUP = 1.5
_ATTENTION_SLOWDOWN = 1.5  # for its softmax, and its narrow products
_OVERHEAD_READS = 4e6  # the host's part of a step, as the values that could be read meanwhile
_DRAFT_OVERHEAD_READS = 3e5

_Part = TypeVar("_Part")


def cost_model(
    arch: Architecture,
    parameters: int,
    weight_bytes: int,
    backend: str,
    threads: int,
    state_bytes: int = 0,
) -> CostModel:
    """The sizes are for the whole model, and `state_bytes` for one sequence's recurrent state."""
    ridge: float = _RIDGES.get(backend, _USUAL_RIDGE)
    if backend.startswith("cpu"):
        ridge *= min((threads / 2) ** 0.5, _MAX_CORE_FACTOR)
    values_each = weight_bytes / parameters / 2
    speedup = _INTEGER_SPEEDUP if values_each < 0.7 else 1  # compressed bfloat16 has 0.75

    routed = [(moe.experts, moe.routing.top_k) for moe in _parts(arch, MoE)]
    routed += [(moe.experts, moe.top_k) for moe in _parts(arch, DenseAndExperts)]
    experts = sum(each.parameters(arch.hidden) * each.total for each, _ in routed)
    active = sum(each.parameters(arch.hidden) * top_k for each, top_k in routed)
    head = arch.vocabulary * arch.hidden
    dense = parameters - experts - head * (1 if arch.tied_embeddings else 2)
    return CostModel(
        overhead=_OVERHEAD_READS * ridge,
        per_row=(dense + active) / speedup,
        read_dense=(dense + head) * values_each * ridge,
        read_experts=experts * values_each * ridge,
        active_share=active / experts if experts else 0,
        attention=_attention_costs(arch, ridge),
        per_sample=head / speedup,
        per_draft=(_DRAFT_OVERHEAD_READS + state_bytes) * ridge,  # a write costs two reads
    )


def mtp_cost_model(
    arch: Architecture, own: int, parameters: int, weight_bytes: int, backend: str, threads: int
) -> CostModel:
    """Of the multi-token head, which has `own` parameters and the LM head. The rest is as above."""
    assert arch.mtp_layer is not None
    head = replace(arch, layers=(arch.mtp_layer,), tied_embeddings=True)
    own += arch.vocabulary * arch.hidden
    cost = cost_model(head, own, weight_bytes * own // parameters, backend, threads)
    return cost._replace(overhead=cost.overhead / 4)  # its passes are not scheduled or reported


def _attention_costs(arch: Architecture, ridge: float) -> list[AttentionCost]:
    layers = []  # each one's window, and for one key: a query's multiply-adds, and the values read
    for mixer in _parts(arch, Attention):
        width = 2 * mixer.rope.head_dim
        layers.append((mixer.window, mixer.heads * width, mixer.kv_heads * width))
    for latent in _parts(arch, LatentAttention):
        width = latent.kv_rank + latent.rope.head_dim
        layers.append((None, latent.heads * (width + latent.kv_rank), width))
    return [
        AttentionCost(
            window or arch.max_positions,
            _ATTENTION_SLOWDOWN * sum(work for its, work, _ in layers if its == window),
            ridge * sum(read for its, _, read in layers if its == window),
        )
        for window in {window for window, _, _ in layers}
    ]


def _parts(whole: object, kind: type[_Part]) -> Iterator[_Part]:
    """The parts of this kind, however deeply a family has nested them in its layers."""
    if isinstance(whole, kind):
        yield whole
    elif isinstance(whole, Architecture):
        for layer in whole.layers:
            yield from _parts(layer, kind)
    elif is_dataclass(whole):
        for field in fields(whole):
            yield from _parts(getattr(whole, field.name), kind)
