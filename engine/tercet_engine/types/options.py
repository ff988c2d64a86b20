"""How to load a model: the arguments of `open_engine` that the loading thread needs."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    backend: str
    device: str
    dtype: str
    bits: int | None
    speculate: bool
    overlap: bool | None
    lora: Mapping[str, str]
    chat_template: str | None
    random_weights: bool
    threads: int | None
    max_context: int | None
    kv_cache_tokens: int | None
    max_running: int | None
    step_tokens: int | None
    ranks: int
