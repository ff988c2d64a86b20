"""A chat's images on their way from files to embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class ProcessedImage:
    """What is cached of an image file, as a conversation sends its images again at each turn."""

    placeholder: str
    """The text that stands for it in the prompt."""
    digest: bytes
    """A hash of its pixels."""
    embeddings: Sequence["Tensor"] = ()
    """One for each tile, once they are computed."""


@dataclass(frozen=True)
class ImageSpan:
    """One image in one prompt."""

    data: bytes
    processed: ProcessedImage
    positions: Sequence[int] = ()
    """Where its embeddings go, once the prompt is tokenized."""
