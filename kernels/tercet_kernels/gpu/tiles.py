"""Tile sizes. `tiles.json` has those that were measured to be best, for each GPU architecture.

`python -m bench.gpu_check --stages tune` writes it. A kernel that it lacks uses its own default.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_name("tiles.json")


class Tiling(NamedTuple):
    """In attention, `rows` are queries and `depth` is keys."""

    rows: int
    outputs: int
    depth: int
    """How much of the summed dimension each iteration takes."""
    warps: int
    stages: int
    """Triton's `num_stages`: how many iterations' loads are in flight."""


class Target(NamedTuple):
    """All that the choice of a kernel depends on, beside its tensors."""

    capability: int  # 90 for sm_90
    sm_count: int  # streaming multiprocessors (SMs)
    shared_bytes: int
    """The most shared memory that one program may have."""
    exact: bool = False
    """Whether a row's result must not depend on its batch."""
    tuned: Mapping[str, Tiling] = {}

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wgmma(self) -> bool:
        """Or sm_100's successor to it. sm_120 has only the older instructions."""
        return 90 <= self.capability < 120

    def tiling(self, name: str, default: Tiling) -> Tiling:
        """Tiles decide the order of summation, so an exact kernel never takes the table's."""
        return default if self.exact else self.tuned.get(name, default)


def read_tuned(capability: int, path: Path = TABLE) -> dict[str, Tiling]:
    entries = json.loads(path.read_text()).get(f"sm_{capability}", {})
    return {name: Tiling(**sizes) for name, sizes in entries.items()}
