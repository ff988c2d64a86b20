"""What can be said of a model without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    task: str
    """The capability that it is mainly for."""
    family: str
    """Its `model_type`."""
    context: int
    hidden_size: int | None
    format: str
    precision: str
    """Of the stored weights, such as `bfloat16`, `awq` or `Q4_K`."""
    file_bytes: int
    """0 if its weights have not been downloaded."""
    sees: bool = False
    thinks: bool = False
    fills_in: bool = False
    chat_template: str = ""
    samplers: Mapping[str, float] = field(default_factory=dict)
    """The defaults that it has, by their names in `Sampling`."""
