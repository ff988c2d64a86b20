"""An LLM engine that many Trio tasks can use at once. Start at `open_engine`.

A script or a notebook can use `BlockingEngine` instead.
"""

from tercet_engine.blocking import BlockingEngine
from tercet_engine.engine import Engine
from tercet_engine.formats.chat import IMAGE, Chat, Infill
from tercet_engine.formats.tools import Tool, Tools
from tercet_engine.opening import open_engine, release_memory
from tercet_engine.stream import Stream, Usage
from tercet_engine.tasks.embedding import Embeddings
from tercet_engine.tasks.reranking import Ranking
from tercet_engine.types.client import Client
from tercet_engine.types.constraints import Constraint, JsonSchema, OneOf, Regex
from tercet_engine.types.errors import (
    ContextLengthError,
    EngineError,
    EngineStoppedError,
    GenerationError,
    InvalidRequestError,
    LoadError,
    NotEnoughMemoryError,
    OverloadedError,
)
from tercet_engine.types.pieces import (
    Logprob,
    Part,
    Piece,
    Reasoning,
    Text,
    ToolCall,
    ToolCallDelta,
)
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.statistics import Statistics

__all__ = [
    "IMAGE",
    "BlockingEngine",
    "Chat",
    "Client",
    "Constraint",
    "ContextLengthError",
    "Embeddings",
    "Engine",
    "EngineError",
    "EngineStoppedError",
    "GenerationError",
    "Infill",
    "InvalidRequestError",
    "JsonSchema",
    "LoadError",
    "Logprob",
    "NotEnoughMemoryError",
    "OneOf",
    "OverloadedError",
    "Part",
    "Piece",
    "Ranking",
    "Reasoning",
    "Regex",
    "Sampling",
    "Statistics",
    "Stream",
    "Text",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "Tools",
    "Usage",
    "open_engine",
    "release_memory",
]
