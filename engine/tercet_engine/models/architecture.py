"""A model that our own decoder runs, as a description of its parts.

A part is plain data, so that it can be sent to a worker. Its `load` reads its weights through a
`Builder`, states its caches, and returns the function that computes it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from tercet_engine.checkpoints.weights.quantization import QuantizationConfig
from tercet_engine.models.step import Forward, Rows, Step

if TYPE_CHECKING:
    from tercet_engine.models.builder import Builder


class Hidden(NamedTuple):
    """The residual stream. The last output is added later, so as to fuse with the next norm."""

    residual: Rows
    output: Rows | None = None

    def total(self, step: Step) -> Rows:
        return self.residual if self.output is None else step.ops.add(self.residual, self.output)


LayerForward: TypeAlias = Callable[[Step, Hidden], Hidden]


class Mixer(Protocol):
    """The part of a layer in which tokens meet: attention, a recurrence or a convolution."""

    def load(self, layer: "Builder") -> tuple[Forward, Forward]:
        """The mixing, and then the output projection, which fewer rows may need."""


class FeedForward(Protocol):
    def load(self, layer: "Builder") -> Forward: ...


class DecoderLayer(Protocol):
    def load(self, layer: "Builder") -> LayerForward: ...


class FinalNorm(Protocol):
    def load(self, model: "Builder") -> Callable[[Step, Hidden], Rows]: ...


class StepInput(Protocol):
    """Computed once a step, from the embeddings, for all the layers that name an equal one."""

    def load(self, model: "Builder") -> Forward: ...


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary: int
    hidden: int
    max_positions: int
    short_context: int = 0
    """LongRoPE: a server with a longer context uses the long factors, at every position."""
    layers: Sequence[DecoderLayer]
    final_norm: FinalNorm
    tied_embeddings: bool
    norm_eps: float
    norm_offset: float = 0.0
    """Added to the norms' weights: Gemma 3 and Qwen3.5 store them around zero."""
    embedding_scale: float = 1.0
    normalizes_embeddings: bool = False
    """With an RMSNorm that has no weight."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    """Maps a dot-separated part of a Llama tensor name to this family's name for it."""
    mtp_layers: int = 0
    """How many layers for multi-token prediction the checkpoint may have after the last one."""
    mtp_layer: DecoderLayer | None = None
    """The layer of the family's multi-token head, which a checkpoint may lack."""
    mtp_module: str = ""
    """Where this checkpoint has that head, if it is to be loaded."""
    quantization: QuantizationConfig | None = None
