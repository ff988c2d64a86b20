"""The usual layer: a mixer and a feed-forward network, each added to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tercet_engine.models.architecture import FeedForward, Hidden, LayerForward, Mixer
from tercet_engine.models.builder import Builder
from tercet_engine.models.step import Forward, Rows, Step


class Norms(NamedTuple):
    """The names of a layer's norms, or None for those that it lacks."""

    before_mixer: str = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: FeedForward
    norms: Norms = Norms()  # noqa: RUF009 (it is a tuple)
    residual_scale: float = 1.0
    output_norm_eps: float = 0
    """For the norms after the mixer and the MLP, if it is not the model's."""

    def load(self, layer: Builder) -> LayerForward:
        before_mixer = _add_and_norm(layer, self.norms.before_mixer)
        mix, project = self.mixer.load(layer)
        after_mixer = self._output_norm(layer, self.norms.after_mixer)
        before_mlp = _add_and_norm(layer, self.norms.before_mlp)
        mlp = self.mlp.load(layer)
        after_mlp = self._output_norm(layer, self.norms.after_mlp)

        def forward(step: Step, hidden: Hidden) -> Hidden:
            x, residual = before_mixer(step, hidden)
            if step.only_writes_caches:
                return Hidden(mix(step, x))
            x, residual = step.after_mixing(mix(step, x), residual)
            x, residual = before_mlp(step, Hidden(residual, after_mixer(step, project(step, x))))
            return Hidden(residual, after_mlp(step, mlp(step, x)))

        return forward

    def _output_norm(self, layer: Builder, module: str | None) -> Forward:
        norm = layer.norm(module, eps=self.output_norm_eps) if module else lambda step, x: x
        if self.residual_scale == 1:
            return norm
        return lambda step, x: step.ops.scale(norm(step, x), self.residual_scale)


@dataclass(frozen=True)
class MixerLayer:
    """Nemotron-H's layers have only a mixer, or only a feed-forward network."""

    mixer: Mixer

    def load(self, layer: Builder) -> LayerForward:
        norm, (mix, project) = _add_and_norm(layer, "norm"), self.mixer.load(layer)

        def forward(step: Step, hidden: Hidden) -> Hidden:
            x, residual = norm(step, hidden)
            x, residual = step.after_mixing(mix(step, x), residual)
            return Hidden(residual, project(step, x))

        return forward


@dataclass(frozen=True)
class FeedForwardLayer:
    mlp: FeedForward

    def load(self, layer: Builder) -> LayerForward:
        norm, mlp = _add_and_norm(layer, "norm"), self.mlp.load(layer)

        def forward(step: Step, hidden: Hidden) -> Hidden:
            x, residual = norm(step, hidden)
            return Hidden(residual, mlp(step, x))

        return forward


@dataclass(frozen=True)
class RMSNorm:
    """The usual final norm."""

    module: str = "norm"
    has_offset: bool = True
    """Whether the model's `norm_offset` applies to it too."""

    def load(self, model: Builder) -> Callable[[Step, Hidden], Rows]:
        add_and_norm = _add_and_norm(
            model, self.module, 0 if self.has_offset else -model.arch.norm_offset
        )
        return lambda step, hidden: add_and_norm(step, hidden)[0]


def _add_and_norm(
    here: Builder, module: str | None, shift: float = 0
) -> Callable[[Step, Hidden], tuple[Rows, Rows]]:
    """It gives the norm of the residual stream, and the stream itself."""
    weight = here.constant(here.norm_weight(module, here.hidden) + shift) if module else None

    def forward(step: Step, hidden: Hidden) -> tuple[Rows, Rows]:
        if weight is not None and hidden.output is not None:
            return step.ops.add_rms_norm(hidden.output, hidden.residual, weight, here.arch.norm_eps)
        x = hidden.total(step)
        return x if weight is None else step.ops.rms_norm(x, weight, here.arch.norm_eps), x

    return forward
