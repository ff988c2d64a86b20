"""A model's workers, as the step thread sees them: one device, at the far end of some sockets."""

import socket
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch

from tercet_engine.audio.device import SpeechDevice
from tercet_engine.disk_cache.cache_folder import Bytes
from tercet_engine.disk_cache.cache_keys import digest
from tercet_engine.distributed import wire
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.models.embedders.pooling import Vectors
from tercet_engine.models.shard import Shard
from tercet_engine.runtime.device import Device
from tercet_engine.runtime.encoder_runner import EncoderDevice
from tercet_engine.types.encoding import Tokens
from tercet_engine.types.errors import WorkersLostError
from tercet_engine.types.images import Tile
from tercet_engine.types.plan import Failure
from tercet_engine.types.speech import Choice, SpeechTokens, WindowPass
from tercet_kernels.interface import Batch, ReadySamples, Sample, Samples, SamplingRow


class Worker(NamedTuple):
    name: str
    host: str
    """Where the other workers reach it."""
    gpu: int
    calls: socket.socket
    heartbeat: socket.socket


class WorkerGroup:
    """Calls the methods of each worker's `Rank`, or of its attributes. The calls block."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.size = len(workers)
        self.block_salts: tuple[str, ...] = ()
        """After `load`: for each adapter, one hash of all the ranks' salts."""
        self._workers = workers
        self._in_use = threading.Lock()

    def load(self, spec: LoadSpec) -> set[tuple[bytes, str]]:
        """Returns the fingerprints of the workers' weights, with the kinds of their devices."""
        workers, hosts = self._workers, Counter(worker.host for worker in self._workers)
        placements = []
        for rank, worker in enumerate(workers):
            local_rank = sum(earlier.host == worker.host for earlier in workers[:rank])
            shard = Shard(rank, len(workers))
            placements.append(Placement(shard, hosts[worker.host], worker.gpu, local_rank))
        loaded = self.call_each("load", [(spec, placement) for placement in placements])
        identities, salts_by_rank = zip(*loaded, strict=True)
        self.block_salts = tuple(map(digest, zip(*salts_by_rank, strict=True)))
        return set(identities)

    def start(self, profile: MemoryProfile | None) -> MemoryProfile:
        """Returns the profile, which is measured unless an earlier group's is given."""
        workers = self._workers
        if len(workers) > 1:
            store = workers[0].host, self.call("open_store", workers[0].host)
            self.call_each("join", [(store, worker.host) for worker in workers])
        if profile is None:
            profiles: list[MemoryProfile] = self.call_each("weights.profile", [()] * self.size)
            has_tower = any(each.has_vision_tower for each in profiles)
            devices = tuple(device for each in profiles for device in each.devices)
            profile = min(profiles, key=lambda each: each.blocks)._replace(
                has_vision_tower=has_tower,
                block_salts=self.block_salts,
                devices=devices,
                draft=profiles[0].draft,
            )
        self.call_each("start", [(profile,)] * len(workers))
        return profile

    def send(self, method: str, *arguments: object, everyone: bool = False) -> None:
        """Call a method of rank 0, or of `everyone`, without waiting for it."""
        message = wire.frame((method, arguments, False))
        for worker in self._workers if everyone else self._workers[:1]:
            with self._calling(worker):
                worker.calls.sendall(message)

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of rank 0, and wait for its answer."""
        return self.call_each(method, [arguments])[0]

    def close(self) -> None:
        """Calls fail from now on, even one that another thread is waiting in."""
        for worker in self._workers:
            _cut(worker)
        with self._in_use:  # or a call might write to a descriptor that has been reused
            for worker in self._workers:
                worker.calls.close()

    def call_each(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """The answers, by rank. An error is raised at once, as others may wait for its rank."""
        workers, answers = self._workers[: len(arguments)], dict[Worker, Any]()
        for worker, its_arguments in zip(workers, arguments, strict=True):
            with self._calling(worker):
                worker.calls.sendall(wire.frame((method, its_arguments, True)))
        while waiting := [worker for worker in workers if worker not in answers]:
            with self._calling(worker := self._first_to_answer(waiting)):
                answers[worker] = wire.receive(worker.calls)
            if isinstance(answers[worker], Exception):
                raise answers[worker]
        return [answers[worker] for worker in workers]

    def _first_to_answer(self, workers: Sequence[Worker]) -> Worker:
        if len(workers) == 1:
            return workers[0]
        with self._calling(workers[0]):
            ready = wait([worker.calls for worker in workers])
        return next(worker for worker in workers if worker.calls in ready)

    @contextmanager
    def _calling(self, worker: Worker) -> Iterator[None]:
        with self._in_use:
            try:
                yield
            except (OSError, ValueError) as error:  # the second is for a socket that is closed
                _cut(worker)  # which its supervisor sees
                raise WorkersLostError(f"{worker.name} has ended") from error


def _cut(worker: Worker) -> None:
    for connection in worker.calls, worker.heartbeat:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class RemoteDevice:
    """A model in worker processes. After they are replaced, `attach` gives it the new group."""

    group: WorkerGroup
    _name = "device"  # which of a `Rank`'s it is

    def attach(self, group: WorkerGroup) -> None:
        self.group = group

    def synchronize(self) -> None:
        self.group.call(f"{self._name}.synchronize")


class RemoteEncoder(RemoteDevice, EncoderDevice):
    def encode(self, inputs: Sequence[Tokens]) -> Vectors:
        vectors: Vectors = self.group.call("device.encode", inputs)
        return vectors


class RemoteSpeech(RemoteDevice, SpeechDevice):
    def step(self, windows: Sequence[WindowPass], tokens: SpeechTokens) -> list[Choice | Failure]:
        choices: list[Choice | Failure] = self.group.call("device.step", windows, tokens)
        return choices


class RemoteDecoder(RemoteDevice, Device):
    def __init__(self, *, is_draft: bool = False) -> None:
        self._name = "draft" if is_draft else "device"
        self._is_sharded = not is_draft
        self.draft = None if is_draft else RemoteDecoder(is_draft=True)
        """The first rank's draft model, if it has loaded one."""

    def attach(self, group: WorkerGroup) -> None:
        super().attach(group)
        self._sent: dict[int, Sequence[int]] = {}  # by id(), which holding the prompt keeps unique
        if self.draft:
            self.draft.attach(group)

    def forward(self, batch: Batch) -> None:
        self._send_pass(batch, "forward")

    def fill_mtp_cache(self, batch: Batch) -> None:
        self._send_pass(batch, "fill_mtp_cache")

    def forward_mtp(self, batch: Batch, rows: Sequence[int]) -> None:
        self._send_pass(batch, "forward_mtp", rows)

    def sample(self, rows: Sequence[SamplingRow]) -> Samples:
        # A repetition penalty needs the whole prompt in every step, but it is sent only once.
        prompts = {id(row.prompt): row.prompt for row in rows}
        new = {key: prompt for key, prompt in prompts.items() if key not in self._sent}
        bare = [replace(row, prompt=()) if row.prompt else row for row in rows]
        self.group.send(f"{self._name}.sample", bare, [id(row.prompt) for row in rows], new)
        self._sent = prompts
        return _RemoteSamples(self.group, self._name)

    def run_vision_stage(self, stage: int, tile: Tile) -> Tile:
        result: Tile = self.group.call("device.run_vision_stage", stage, tile)
        return result

    def read_blocks(self, blocks: Sequence[int]) -> Bytes:
        """A block is each rank's part of it in turn."""
        parts = self.group.call_each("device.read_blocks", [(blocks,)] * self.group.size)
        return np.concatenate(parts, 1)

    def write_blocks(self, blocks: Sequence[int], data: Bytes) -> None:
        parts = np.split(data, self.group.size, 1)
        self.group.call_each("device.write_blocks", [(blocks, part.copy()) for part in parts])

    def _send_pass(self, batch: Batch, *call: object) -> None:
        rows = batch.pending.rows if batch.pending else {}  # the worker has their samples
        arguments = replace(batch, pending=None), rows, *call
        self.group.send(f"{self._name}.start_pass", *arguments, everyone=self._is_sharded)


@dataclass(frozen=True)
class _RemoteSamples:
    group: WorkerGroup
    device_name: str

    @property
    def token_ids(self) -> torch.Tensor:
        return ReadySamples(self.wait()).token_ids

    def wait(self) -> list[Sample | None]:
        samples: list[Sample | None] = self.group.call(f"{self.device_name}.collect")
        return samples
