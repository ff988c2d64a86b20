"""Inputs that enter the residual stream after a layer, and not only before the first."""

from dataclasses import dataclass

from tercet_engine.models.architecture import DecoderLayer, Hidden, LayerForward
from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.embedding import Embedding
from tercet_engine.models.step import Forward, Rows, Step


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddings:
    """Gemma 4's second embedding of each token, mixed with a projection of its first."""

    layers: int
    width: int  # for each layer
    stored_rows: int
    image_token: int

    def load(self, model: Builder) -> Forward:
        total = self.layers * self.width
        table = Embedding(model, "embed_tokens_per_layer", total, self.stored_rows)
        project = model.linear({"per_layer_model_projection": total}, model.hidden, min_bits=8)
        weight = model.norm_weight("per_layer_projection_norm", self.width)
        norm = model.head_norm(weight.repeat(self.layers, 1))

        def forward(step: Step, embeddings: Rows) -> Rows:
            ops = step.ops
            projected = norm(step, ops.scale(project(step, embeddings), model.hidden**-0.5))
            looked_up = table(step, self.width**0.5, self.image_token)
            return ops.scale(ops.add(projected, looked_up), 0.5**0.5)

        return forward


@dataclass(frozen=True)
class Gemma4Layer:
    """A layer, then its part of the per-layer embeddings, if any, and then a learned scale."""

    inner: DecoderLayer
    number: int
    embeddings: PerLayerEmbeddings | None

    def load(self, layer: Builder) -> LayerForward:
        inner, scale = self.inner.load(layer), float(layer.tensor("layer_scalar", 1))
        embedded = self.embeddings and self._gated_input(layer, layer.step_input(self.embeddings))

        def forward(step: Step, hidden: Hidden) -> Hidden:
            x = inner(step, hidden).total(step)
            x = step.ops.add(x, embedded(step, x)) if embedded else x
            return Hidden(step.ops.scale(x, scale))

        return forward

    def _gated_input(self, layer: Builder, embeddings: PerLayerEmbeddings) -> Forward:
        width = embeddings.width
        gate = layer.linear({"per_layer_input_gate": width}, layer.hidden, min_bits=8)
        project = layer.linear({"per_layer_projection": layer.hidden}, width, min_bits=8)
        norm = layer.norm("post_per_layer_input_norm")

        def forward(step: Step, x: Rows) -> Rows:
            ops = step.ops
            own = ops.split(step.inputs[embeddings], *[width] * embeddings.layers)[self.number]
            gated = ops.multiply(ops.activate(gate(step, x), "gelu"), own)
            return norm(step, project(step, gated))

        return forward


@dataclass(frozen=True)
class _ImageFeatures:
    level: int

    def load(self, model: Builder) -> Forward:
        first, width = (1 + self.level) * model.hidden, model.hidden
        return lambda step, _: step.all_reduce(step.ops.input_features(first, width), width)


@dataclass(frozen=True)
class DeepStackLayer:
    """Qwen3-VL adds features from inside its vision tower to an image's rows, after this layer."""

    inner: DecoderLayer
    level: int

    def load(self, layer: Builder) -> LayerForward:
        inner, features = self.inner.load(layer), layer.step_input(_ImageFeatures(self.level))

        def forward(step: Step, hidden: Hidden) -> Hidden:
            x = inner(step, hidden).total(step)
            return Hidden(step.ops.add(x, step.inputs[features]))

        return forward
