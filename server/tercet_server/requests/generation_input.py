"""What every API parses a request to generate into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tercet_engine import Chat, Sampling


@dataclass(frozen=True, kw_only=True)
class GenerationInput:
    model: str | None
    prompts: Sequence[str | Sequence[int] | Chat]
    sampling: Sampling
    deadline_seconds: float | None
    params: Mapping[str, str] = field(default_factory=dict)
    """This API's names for the engine's arguments, for error messages."""
    image_urls: Sequence[str] = field(default=(), repr=False)
    """The images of its one chat, still to be fetched."""
