"""Any other decoder that transformers has: its own modules, with our paged attention.

A step's tokens go through the modules as one packed sequence. That is exact if attention is the
only layer that mixes tokens, which is checked at load.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.configs import (
    check_settings,
    read_config,
    usable_positions,
    windows_of,
)
from tercet_engine.checkpoints.pretrained import load_pretrained
from tercet_engine.checkpoints.transformers_internals import build_model, can_replace_attention
from tercet_engine.types.errors import LoadError, as_load_error
from tercet_kernels.caches import KVSpec
from tercet_kernels.interface import Backend, Batch, Span
from tercet_kernels.reference.caches import PagedCache, block_shape
from tercet_kernels.reference.operations import EagerOperations

logger = logging.getLogger(__name__)

_CHECK_TOKENS = 12
_CHECK_TOLERANCE = {2: 0.15, 4: 0.002}  # by the size of the dtype
_TIMED_TOKENS = 16
_TIMING_SECONDS = 4
# The share of the step timeout that a step may take: at the start of a context, and at its end.
_USUAL_SHARE, _LARGEST_SHARE = 1 / 10, 1 / 3


class FallbackArchitecture:
    """What the config says, and all that can be refused before the weights are downloaded."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.config = read_config(settings)
        self.kind: str = self.config.model_type
        text = self.config.get_text_config()
        models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if type(self.config) not in models or self.config.is_encoder_decoder:
            if hasattr(self.config, "vision_config"):
                raise self.refusal(f"our own decoder lacks its text model, {text.model_type!r}")
            raise self.refusal("it is not a decoder that generates text")
        model_class = models[type(self.config)]
        if not (hasattr(text, "num_attention_heads") and can_replace_attention(model_class)):
            raise self.refusal("it has recurrent layers, or an attention of its own")
        if method := (settings.get("quantization_config") or {}).get("quant_method"):
            raise self.refusal(f"its weights are quantized ({method})")
        # Checkpoints from before configs had a dtype are in float32.
        self.default_dtype = "auto" if self.config.dtype else "float32"
        with as_load_error(str(self.refusal("it cannot be built from its config"))):
            self.windows = windows_of(text)
            check_settings(text)
            self.vocabulary: int = text.vocab_size
            self.max_positions = usable_positions(text)
            with torch.device("meta"):
                self._parameters: int = build_model(model_class, self.config).num_parameters()

    def weight_bytes(self, dtype: torch.dtype, bits: int | None = None) -> int:
        return self._parameters * dtype.itemsize

    def refusal(self, reason: str) -> LoadError:
        return LoadError(f"the model type {self.kind!r} is not supported: {reason}")


@dataclass(frozen=True)
class StepCost:
    """What one token adds to a step."""

    seconds: float
    """As measured, with next to no context."""
    parameters: int
    query_width: int
    windows: Sequence[int | None]

    def step_tokens(self, default: int, timeout: float, context: int) -> int:
        """The largest token budget, up to the default, that keeps a step far below the timeout."""
        # A token takes a multiply-add for each parameter, and two for each query dimension and key.
        keys = sum(min(window or context, context) for window in self.windows)
        growth = 1 + 2 * self.query_width * keys / self.parameters
        allowed = timeout * min(_USUAL_SHARE, _LARGEST_SHARE / growth)
        tokens = max(1, min(default, int(allowed / self.seconds)))
        if tokens < default:
            logger.warning(
                "a token takes %.2g s, so a step has at most %d, to stay far below --step-timeout; "
                "--step-tokens overrides that",
                self.seconds,
                tokens,
            )
        return tokens


@dataclass
class _ForwardContext:
    """What the attention of every layer needs, for the forward pass that is running."""

    ops: EagerOperations | None = None
    caches: Sequence[PagedCache] = ()
    specs: list[KVSpec] = field(default_factory=list)
    """One for each attention layer that has run so far."""


class FallbackModel:
    """It runs on the reference backend."""

    def __init__(
        self, arch: FallbackArchitecture, checkpoint: Checkpoint, backend: Backend
    ) -> None:
        logger.warning(
            "%s runs on transformers' modules, which are several times slower than our own decoder",
            arch.kind,
        )
        options = {"attn_implementation": "eager", "config": arch.config}
        options["generation_config"] = transformers.GenerationConfig()  # we read that file
        self._model = load_pretrained("AutoModelForCausalLM", checkpoint, backend, **options)
        self._pass = _ForwardContext()
        self.cache_specs: Sequence[KVSpec] = ()
        with as_load_error(str(arch.refusal("it fails with paged attention"))):
            self.step_cost = self._measure_cost(arch, backend.device)
            self._switch_attention(arch, backend)

    def forward(self, ops: Any, caches: Sequence[PagedCache]) -> Tensor:
        step = self._pass
        step.ops, step.caches, step.specs = ops, caches, []
        token_ids = ops.token_ids()
        logits: Tensor = self._model(
            input_ids=token_ids[None],
            position_ids=ops.row_positions[None],
            use_cache=False,
            logits_to_keep=ops.sampled_rows(torch.arange(len(token_ids), device=token_ids.device)),
        ).logits[0]
        return logits

    @torch.inference_mode()
    def _measure_cost(self, arch: FallbackArchitecture, device: torch.device) -> StepCost:
        """Every row gets logits, as in a step of decodes."""

        def seconds_for(rows: int) -> float:
            tokens = torch.arange(rows, device=device)[None] % arch.vocabulary
            start = time.perf_counter()
            self._model(tokens, use_cache=False).logits[0, -1, 0].item()  # this waits for a GPU
            return time.perf_counter() - start

        seconds_for(1)  # pages the weights in
        rows, times = min(_TIMED_TOKENS, arch.max_positions), list[float]()
        while len(times) < 3 and sum(times) < _TIMING_SECONDS:  # the best, as a machine may be busy
            times.append(seconds_for(rows))
        width = arch.config.get_text_config().hidden_size  # near enough to heads * head_dim
        return StepCost(min(times) / rows, self._model.num_parameters(), width, arch.windows)

    @torch.inference_mode()
    def _switch_attention(self, arch: FallbackArchitecture, backend: Backend) -> None:
        """Switch to our attention, learn the caches' shapes, and compare with the model's own."""
        device, half = backend.device, _CHECK_TOKENS // 2
        tokens = [(7 + 97 * index) % arch.vocabulary for index in range(_CHECK_TOKENS)]
        expected = self._model(torch.tensor([tokens], device=device), use_cache=False).logits[0]
        for module in self._model.modules():
            module.tercet_pass = self._pass
        transformers.AttentionInterface.register("tercet", _attention)
        self._model.set_attn_implementation("tercet")

        def run(token_ids: list[int], spans: list[Span], caches: Sequence[PagedCache]) -> Tensor:
            return self.forward(EagerOperations(Batch(token_ids, spans), device), caches)

        run(tokens[:1], [Span(0, 1, [[0]], 1)], ())
        self.cache_specs = self._pass.specs
        if not self.cache_specs:
            raise arch.refusal("it has recurrent layers, and no attention")
        if tuple(spec.window for spec in self.cache_specs) != arch.windows and any(arch.windows):
            raise arch.refusal("it does not pass its sliding window to its attention function")
        layout = backend.cache_layout(self.cache_specs)
        groups = len(layout.windows)
        caches = backend.caches(layout, 2 * groups)
        ours, other = ([[first + group] for group in range(groups)] for first in (0, groups))
        run(tokens[:half], [Span(0, half, ours, 0)], caches)
        # Decode the other tokens one at a time, each batched behind a token of another sequence.
        actual = torch.cat(
            [
                run([tokens[-at], tokens[at]], [Span(0, 1, other, 0), Span(at, 1, ours, 1)], caches)
                for at in range(half, _CHECK_TOKENS)
            ]
        )
        if not _distance(actual, expected[half:]) < _CHECK_TOLERANCE[backend.dtype.itemsize]:
            raise arch.refusal("its layers mix tokens in a way that paged attention does not")


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The median row's relative error, as rounding may send a few rows to other experts."""
    actual, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (actual, expected))
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: object = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, rows, size]`, and gives `[1, rows, heads, size]`."""
    step: _ForwardContext = module.tercet_pass
    assert step.ops is not None
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    value_size, size = values.shape[-1], max(keys.shape[-1], values.shape[-1])
    queries, keys, values = (
        functional.pad(x[0].transpose(0, 1), (0, size - x.shape[-1]))
        for x in (queries, keys, values)
    )
    step.specs.append(spec := KVSpec(keys.shape[1], size, sliding_window))
    if step.caches:
        cache = step.caches[len(step.specs) - 1]
    else:
        cache = PagedCache(spec, 0, keys.new_empty(1, *block_shape(spec)))
    step.ops.store(torch.cat([keys, values], dim=1).flatten(1).to(cache.data), cache)
    queries = queries.flatten(1).to(cache.data)
    result = step.ops.attention(queries, cache, scale, sliding_window, sinks=s_aux, softcap=softcap)
    return result.unflatten(-1, (-1, size))[None, ..., :value_size].to(values).contiguous(), None
