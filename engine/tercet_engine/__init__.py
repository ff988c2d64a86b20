"""An LLM engine that many Trio tasks can use at once. Start at `open_engine`.

A script or a notebook can use `BlockingEngine` instead, and an asyncio program `AsyncioEngine`.
"""

from tercet_engine.asyncio_engine import AsyncioEngine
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
from tercet_engine.types.speech import Segment, Transcript
from tercet_engine.types.statistics import Statistics

# isort: split
# The server needs these too. They are not in `__all__`, and may change in any release.
from tercet_engine.checkpoints.hashing import hash_model as hash_model
from tercet_engine.downloads import Download as Download
from tercet_engine.downloads import find_downloads as find_downloads
from tercet_engine.downloads import inspect_model as inspect_model
from tercet_engine.downloads import list_downloads as list_downloads
from tercet_engine.downloads import pull_model as pull_model
from tercet_engine.fair_limiter import FairLimiter as FairLimiter
from tercet_engine.fair_limiter import on_behalf_of as on_behalf_of
from tercet_engine.formats.chat import Prompt as Prompt
from tercet_engine.inputs.tokenizer import replace_surrogates as replace_surrogates
from tercet_engine.loading.memory.amounts import Estimate as Estimate
from tercet_engine.loading.memory.budget import Claim as Claim
from tercet_engine.opening import estimate_memory as estimate_memory
from tercet_engine.opening import import_libraries as import_libraries
from tercet_engine.opening import open_with_claim as open_with_claim
from tercet_engine.runtime.admission import Admission as Admission
from tercet_engine.runtime.admission import Ticket as Ticket
from tercet_engine.types.errors import leaves as leaves
from tercet_engine.types.info import ModelInfo as ModelInfo
from tercet_engine.types.options import CommonOptions as CommonOptions
from tercet_engine.types.options import Quantization as Quantization
from tercet_engine.types.options import SpecialTokens as SpecialTokens
from tercet_engine.types.options import StrictNumbers as StrictNumbers
from tercet_engine.types.options import first_problem as first_problem
from tercet_engine.types.options import normalize_keyword as normalize_keyword
from tercet_engine.types.pieces import Delta as Delta
from tercet_engine.types.sampling import MAX_LOGPROBS as MAX_LOGPROBS

__all__ = [
    "IMAGE",
    "AsyncioEngine",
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
    "Segment",
    "Statistics",
    "Stream",
    "Text",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "Tools",
    "Transcript",
    "Usage",
    "open_engine",
    "release_memory",
]
