"""The plain data of a load. It pickles, as the weights may load in worker processes."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tercet_engine.loading.memory.amounts import Reserved
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.types.errors import MtpHeadError
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.plan import CacheGroups
from tercet_kernels.interface import Capacity

if TYPE_CHECKING:
    from tercet_engine.inputs.tokenizer import Tokenizer
    from tercet_engine.models.fallback import FallbackArchitecture
    from tercet_engine.vision.towers import VisionTower

logger = logging.getLogger(__name__)


class ModelDescription(NamedTuple):
    """All that the server's process needs of a generating model. No worker gets it."""

    architecture: "Architecture | FallbackArchitecture"
    tokenizer: "Tokenizer"
    template: str | None = None
    """A chat template that takes the place of the tokenizer's."""
    tower: "VisionTower | None" = None


class LoadSpec(NamedTuple):
    """What to load. For our own decoder, it spares a worker from importing transformers."""

    model: str
    options: EngineOptions
    architecture: "Architecture | FallbackArchitecture | None" = None
    """None for an embedder, a reranker or a speech model."""
    context: int = 0
    has_vision_tower: bool = False
    image_tokens: int = 0
    """The most tokens in an image that must be computed whole, for which steps have extra room."""
    reserved: Reserved = Reserved()
    draft: "LoadSpec | None" = None
    """Its draft model."""
    draft_profile: "MemoryProfile | None" = None
    """Once that has been loaded."""
    skips_mtp_head: bool = False

    def without_mtp_head(self, cause: MtpHeadError) -> "LoadSpec":
        """For another try. It raises the cause if the head was asked for."""
        if self.options.speculate == "mtp":
            raise cause
        logger.warning("drafts go without the multi-token head: %s", cause)
        return self._replace(skips_mtp_head=True)


@dataclass(frozen=True)
class Placement:
    """Where one process stands among those that compute a model."""

    shard: Shard = UNSHARDED
    local_ranks: int = 1
    """How many ranks are on its machine, itself included."""
    gpu: int = 0
    """Its GPU, as an offset from the one that `--device` names."""
    local_rank: int = 0


class EmbeddingShape(NamedTuple):
    vocabulary: int
    max_positions: int | None
    dimensions: int
    normalized: bool
    token_types: int
    """How many token type ids it tells apart, or 0 if it takes none."""


class MemoryProfile(NamedTuple):
    """What fits on the device. With several ranks, the engine uses the one with fewest blocks."""

    blocks: int
    capacity: Capacity
    max_running: int
    backend: str
    asynchronous: bool = False
    draft_rows: int = 0
    embedding: EmbeddingShape | None = None
    groups: CacheGroups = CacheGroups()
    cost_model: CostModel | None = None
    has_vision_tower: bool = False
    """Only the first rank loads it, and leaves out an optional one whose weights are missing."""
    block_bytes: int = 0
    """In each rank."""
    weight_bytes: int = 0
    """In each rank. It is an estimate."""
    dtype: str = ""
    block_salts: tuple[str, ...] = ()
    """For prefixes on disk: a hash of all that blocks depend on, for each adapter and then none."""
    devices: tuple[str, ...] = ()
    """Each rank's `device_id`."""
    mtp_cost: CostModel | None = None
    """Of one pass of the multi-token head, if one is loaded."""
    draft: "MemoryProfile | None" = None
    """Of its draft model, which only the first rank has."""

    @property
    def cache_bytes(self) -> int:
        return self.blocks * self.block_bytes
