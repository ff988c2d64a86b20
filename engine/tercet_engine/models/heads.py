"""What turns one input's last hidden states into its vector or its score."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tercet_engine.models.step import Rows
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend, EncoderOperations, Function

HeadForward: TypeAlias = Callable[[EncoderOperations[Rows], Rows], Rows]

_MIN_NORM = 1e-12  # as in `torch.nn.functional.normalize`


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    activation: Function | Literal["relu"] | None = None

    def load(self, backend: Backend, width: int) -> tuple[HeadForward, int]:
        """Its function, and the width of its result."""
        (outputs, inputs), activation = self.weight.shape, self.activation
        _check_width("Dense", inputs, width)
        matrix = backend.matrix(self.weight, self.bias)

        def forward(ops: EncoderOperations[Rows], x: Rows) -> Rows:
            x = ops.linear(x, matrix)
            if activation == "relu":  # too rare for a kernel
                return ops.host_call(x, torch.relu, outputs)
            return ops.activate(x, activation) if activation else x

        return forward, outputs


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float

    def load(self, backend: Backend, width: int) -> tuple[HeadForward, int]:
        _check_width("LayerNorm", len(self.weight), width)
        weight, eps = backend.constant(self.weight), self.eps
        bias = None if self.bias is None else backend.constant(self.bias)
        return lambda ops, x: ops.layer_norm(x, weight, bias, eps), width


class Normalize:
    """Scales a vector to a length of 1."""

    def load(self, backend: Backend, width: int) -> tuple[HeadForward, int]:
        weight = backend.constant(torch.full([width], width**-0.5))
        return lambda ops, x: ops.rms_norm(x, weight, _MIN_NORM**2 / width), width


HeadLayer: TypeAlias = Dense | LayerNorm | Normalize


class Head(NamedTuple):
    poolings: Sequence[str]
    """By sentence-transformers' names. Their results are concatenated."""
    layers: Sequence[HeadLayer]


class Modules(NamedTuple):
    """What a sentence-transformers checkpoint does with its transformer's output."""

    auto_class: str
    classifies: bool
    logits: Sequence[int]
    """The tokens whose logits give the score: for "yes", and perhaps for "no"."""
    head: Head | None
    """None if the transformer's own head gives the score."""
    dimensions: int | None
    normalized: bool
    include_prompt: bool


def _check_width(module: str, inputs: int, width: int) -> None:
    if inputs != width:
        raise LoadError(f"a {module} module takes {inputs} features, but is given {width}")
