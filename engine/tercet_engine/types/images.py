"""A chat's images on their way from files to embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from tercet_engine.types.plan import InputEmbeddings


@dataclass(frozen=True, eq=False)
class Tile:
    """An image, or a part of one, on its way through the stages of a vision tower."""

    x: "Tensor"
    """Its pixels at first, then the output of the latest stage."""
    patches: tuple[int, int] = (0, 0)
    """Its height and width in patches, if the tower takes tiles of any size."""
    deepstack: tuple["Tensor", ...] = ()
    """The features that earlier stages have set aside for the decoder's first layers."""


@dataclass
class ProcessedImage:
    """What is cached of an image file, as a conversation sends its images again at each turn."""

    placeholder: str
    """The text that stands for it in the prompt."""
    digest: bytes
    """A hash of its tiles' pixels and sizes."""
    embeddings: Sequence["InputEmbeddings"] = ()
    """One for each tile, once they are computed. Each prompt gives them its own `start`."""


@dataclass(frozen=True)
class ImageSpan:
    """One image in one prompt."""

    data: bytes
    processed: ProcessedImage
    positions: Sequence[int] = ()
    """Where its embeddings go, once the prompt is tokenized."""
    tiles: list[Tile] = field(default_factory=list)
    """Its pixels, from when it is opened until it is encoded, if there is room to keep them."""
