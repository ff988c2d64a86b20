"""Tokens in, tokens out: a model, served to many Trio tasks at once. Start at `open_engine`."""

from tercet_engine.chat import Chat
from tercet_engine.choice import Logprob, Piece
from tercet_engine.engine import Engine, open_engine
from tercet_engine.errors import (
    ContextLengthError,
    EngineError,
    EngineStoppedError,
    GenerationError,
    InvalidRequestError,
    LoadError,
    OverloadedError,
)
from tercet_engine.sampling import Sampling
from tercet_engine.scheduler import Statistics
from tercet_engine.stream import Stream, Usage

__all__ = [
    "Chat",
    "ContextLengthError",
    "Engine",
    "EngineError",
    "EngineStoppedError",
    "GenerationError",
    "InvalidRequestError",
    "LoadError",
    "Logprob",
    "OverloadedError",
    "Piece",
    "Sampling",
    "Statistics",
    "Stream",
    "Usage",
    "open_engine",
]
