"""A checkpoint's head for multi-token prediction (MTP): one more layer, which drafts.

From a position's last hidden state and the token after it, it predicts the token after that. It
shares the model's embeddings and LM head. A checkpoint's further heads go unread.
"""

from collections.abc import Callable
from typing import NamedTuple

from tercet_engine.checkpoints.weights.safetensors import Weights, decoder_name
from tercet_engine.models.architecture import Architecture, Hidden
from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.hyper_connections import HyperConnection
from tercet_engine.models.layers.residual import RMSNorm
from tercet_engine.models.step import Rows, Step
from tercet_engine.types.errors import LoadError, MtpHeadError


class _Names(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


_OWN_MODULE = _Names("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")  # Qwen's
_EXTRA_LAYER = _Names("enorm", "hnorm", "eh_proj", "shared_head.norm")  # DeepSeek's, GLM's, GGUF's


def find_mtp_module(arch: Architecture, weights: Weights) -> str:
    """Empty if there is none: fine-tunes often drop it, whatever their config says."""
    tensors = weights.renamed(decoder_name)
    modules = ["mtp", "model.mtp", f"model.layers.{len(arch.layers)}"] if arch.mtp_layer else []
    return next((m for m in modules if f"{m}.{_names(m).hidden_norm}.weight" in tensors), "")


class MtpHead:
    def __init__(self, root: Builder) -> None:
        arch = root.arch
        assert arch.mtp_layer is not None
        here, names = root.at(arch.mtp_module), _names(arch.mtp_module)
        self._inputs = here.inputs = {}  # the model's own may need caches that a head has not
        final_norm = arch.final_norm
        self._streams = final_norm.streams if isinstance(final_norm, HyperConnection) else 0
        self.width = arch.hidden * (self._streams or 1)
        """Of the hidden states that it takes."""
        try:
            self._combine = self._by_stream(here, names) if self._streams else _joined(here, names)
            self._layer = arch.mtp_layer.load(here.at("layers.0") if names is _OWN_MODULE else here)
            self.final_norm = (final_norm if self._streams else RMSNorm(names.final_norm)).load(
                here
            )
        except LoadError as error:
            raise MtpHeadError(f"the multi-token head cannot be loaded: {error}") from error

    def __call__(self, step: Step, embeddings: Rows, hidden_states: Rows) -> Hidden:
        step.inputs = {key: compute(step, embeddings) for key, compute in self._inputs.items()}
        return self._layer(step, Hidden(self._combine(step, embeddings, hidden_states)))

    def hidden_states(self, hidden: Hidden, normed: Rows) -> Rows:
        """What it takes of the last layer's result, the model's or its own."""
        return hidden.residual if self._streams else normed

    def _by_stream(self, here: Builder, names: _Names) -> Callable[[Step, Rows, Rows], Rows]:
        """Qwen4 projects each residual stream, and adds the embedding to all of them."""
        count, size = self._streams, here.hidden
        embedding_norm = here.norm(names.embedding_norm)
        hidden_norm = here.head_norm(
            here.norm_weight(names.hidden_norm, self.width).view(count, -1)
        )
        of_embedding = here.linear({"fc_embedding": size}, size, min_bits=8)
        of_stream = here.linear({"fc_hidden": size}, size, min_bits=8)

        def combine(step: Step, embeddings: Rows, hidden_states: Rows) -> Rows:
            ops, added = step.ops, of_embedding(step, embedding_norm(step, embeddings))
            streams = ops.split(hidden_norm(step, hidden_states), *[size] * count)
            return ops.concat([ops.add(of_stream(step, each), added) for each in streams])

        return combine


def _joined(here: Builder, names: _Names) -> Callable[[Step, Rows, Rows], Rows]:
    embedding_norm, hidden_norm = here.norm(names.embedding_norm), here.norm(names.hidden_norm)
    project = here.linear({names.projection: here.hidden}, 2 * here.hidden, min_bits=8)
    return lambda step, embeddings, hidden_states: project(
        step, step.ops.concat([embedding_norm(step, embeddings), hidden_norm(step, hidden_states)])
    )


def _names(module: str) -> _Names:
    return _OWN_MODULE if module.endswith("mtp") else _EXTRA_LAYER
