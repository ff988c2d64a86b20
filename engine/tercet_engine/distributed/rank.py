"""What a worker can be asked to do: load its shard of a model, and compute its part of a step."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tercet_engine.checkpoints.sources import fingerprint, open_checkpoint
from tercet_engine.disk_cache.weight_cache import load_with_cache
from tercet_engine.distributed import wire
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.runtime.device import Device, translate_oom
from tercet_engine.runtime.image_rows import move_tile
from tercet_engine.speculation.draft_loader import load_draft
from tercet_engine.types.errors import DeviceLostError, one_line
from tercet_engine.types.images import Tile
from tercet_kernels.interface import Batch, PendingTokens, Sample, Samples, SamplingRow

_NEVER = timedelta(days=1)  # it is for the supervisor to say that a group has hung
_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


class Rank:
    """One worker. After `start`, its `device` takes the calls of a `RemoteDevice`."""

    def load(self, spec: LoadSpec, placement: Placement) -> tuple[tuple[bytes, str], Sequence[str]]:
        self._spec, self._shard = spec, placement.shard
        if spec.draft and placement.shard.rank == 0:
            device, spec = load_draft(spec, placement, lambda: None)
            self.draft = _DecoderShard(device, UNSHARDED, torch.device("cpu"))
        checkpoint = open_checkpoint(spec.model, spec.options, lambda: None)
        self.weights = load_with_cache(spec, placement, checkpoint)
        files = [] if spec.options.random_weights else checkpoint.weight_files()
        return (fingerprint(files), self.weights.backend.device.type), self.weights.block_salts

    def open_store(self, host: str) -> int:
        """Start the rendezvous store, on this address only, and return its port."""
        listener = wire.listen(host)
        port, descriptor = listener.getsockname()[1], listener.detach()
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        return self._store.port

    def join(self, store: tuple[str, int], host: str) -> None:
        """Join the process group. `host` is the address that the other ranks reach this one at."""
        local, device = host.startswith("127."), self.weights.backend.device
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == ("127.0.0.1" if local else host) for each in addresses):
                for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                    if local or variable not in os.environ:
                        os.environ[variable] = name
        if on_gpu := device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=TCPStore(*store, timeout=_RENDEZVOUS_TIMEOUT),
            rank=self._shard.rank,
            world_size=self._shard.size,
            timeout=_NEVER,
        )

    def start(self, profile: MemoryProfile) -> None:
        self.device = self.weights.start(profile)
        if self._spec.architecture:
            self.device = _DecoderShard(self.device, self._shard, self.weights.backend.device)


class _DecoderShard:
    """Every rank computes a forward pass. Only rank 0 samples, and encodes images."""

    def __init__(self, device: Device, shard: Shard, torch_device: torch.device) -> None:
        self._device, self._shard, self._torch_device = device, shard, torch_device
        self.read_blocks, self.write_blocks = device.read_blocks, device.write_blocks
        self._samples: Samples | None = None
        self._prompts: dict[int, Sequence[int]] = {}
        self._error: Exception | None = None  # of a call with no answer; `collect` raises it

    def start_pass(
        self, batch: Batch, pending_rows: Mapping[int, int], method: str, *others: object
    ) -> None:
        """`method` is the device's `forward`, or one of those for its multi-token head."""
        with self._stepping():
            if self._error is None:
                pending = self._pending_tokens(pending_rows) if pending_rows else None
                # Only rank 0 has the input embeddings, so that the all-reduce counts them once.
                embeddings = None if self._shard.rank else batch.embeddings
                batch = replace(batch, pending=pending, embeddings=embeddings)
                getattr(self._device, method)(batch, *others)

    def sample(
        self, rows: Sequence[SamplingRow], keys: Sequence[int], new: Mapping[int, Sequence[int]]
    ) -> None:
        """Each key names a row's prompt, which is in `new` unless the last call had it too."""
        known = {**self._prompts, **new}
        self._prompts = {key: known[key] for key in keys}
        for row, key in zip(rows, keys, strict=True):
            row.prompt = known[key]
        with self._stepping():
            if self._error is None:
                self._samples = self._device.sample(rows)

    def collect(self) -> list[Sample | None]:
        if self._error is not None:
            raise self._error
        assert self._samples is not None
        with translate_oom():
            return self._samples.wait()

    def run_vision_stage(self, stage: int, tile: Tile) -> Tile:
        return move_tile(self._device.run_vision_stage(stage, tile), "cpu")

    def synchronize(self) -> None:
        self._error = None
        self._device.synchronize()

    def _pending_tokens(self, rows: Mapping[int, int]) -> PendingTokens:
        if self._shard.size == 1:
            assert self._samples is not None
            return PendingTokens(self._samples, rows)
        count = max(rows.values()) + 1
        token_ids = torch.zeros(count, dtype=torch.int32, device=self._torch_device)
        if self._samples is not None:
            token_ids.copy_(self._samples.token_ids[:count])
        distributed.broadcast(token_ids, 0)
        return PendingTokens(_BroadcastSamples(token_ids), rows)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        try:
            with translate_oom():
                yield
        except Exception as error:
            if self._shard.size > 1:  # the others are left waiting for this one's part
                raise DeviceLostError(f"its step failed: {one_line(error)}") from error
            self._error = error


@dataclass(frozen=True)
class _BroadcastSamples:
    """The tokens that rank 0 sampled, as every rank gets them."""

    token_ids: torch.Tensor

    def wait(self) -> list[Sample | None]:
        return [Sample(token_id, None, ()) for token_id in self.token_ids.tolist()]
