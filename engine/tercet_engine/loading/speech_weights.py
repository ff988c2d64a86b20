"""Puts a speech model's weights on a device. This blocks, and may run in a worker."""

import math

from tercet_engine.audio.device import LocalSpeechDevice, slot_blocks
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.whisper import read_whisper_config
from tercet_engine.loading.backends import open_backend
from tercet_engine.loading.memory.amounts import device_id
from tercet_engine.loading.memory.sizing import Room
from tercet_engine.loading.spec import LoadSpec, MemoryProfile, Placement
from tercet_engine.models.whisper import Whisper, cache_specs
from tercet_engine.types.errors import as_load_error
from tercet_engine.types.options import EngineOptions
from tercet_engine.types.speech import AUDIO_POSITIONS
from tercet_kernels.interface import Capacity

_CPU_SLOTS, _GPU_SLOTS = 16, 64


class SpeechWeights:
    block_salts: tuple[str, ...] = ()

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec, placement: Placement) -> None:
        self._config = config = read_whisper_config(checkpoint)
        self.backend = backend = open_backend(checkpoint, options := spec.options, placement)
        size = speech_bytes(checkpoint, options)
        room, layout = (
            Room(spec, backend.device, size, 1),
            backend.cache_layout(cache_specs(config)),
        )
        wanted = options.max_running or (_CPU_SLOTS if backend.device.type == "cpu" else _GPU_SLOTS)
        slots = min(wanted, room.cache_blocks(layout) // slot_blocks(config))
        self._model = Whisper(config, checkpoint.weights({}), backend, options.weight_bits)
        self._profile = MemoryProfile(
            slots * slot_blocks(config),
            Capacity(AUDIO_POSITIONS, slots, AUDIO_POSITIONS),
            slots,
            backend.name,
            block_bytes=layout.block_bytes,
            weight_bytes=size,
            dtype=str(backend.dtype).removeprefix("torch."),
            devices=(device_id(backend.device),),
        )

    def profile(self) -> MemoryProfile:
        return self._profile

    def start(self, profile: MemoryProfile) -> LocalSpeechDevice:
        with as_load_error("cannot set up the speech model"):
            return LocalSpeechDevice(self._model, self._config, self.backend, profile.max_running)


def speech_bytes(checkpoint: AnyCheckpoint, options: EngineOptions) -> int:
    """About what its weights take in memory."""
    weights = checkpoint.weights({})
    bits = (
        options.weight_bits + 1 if options.weight_bits else 32 if options.dtype == "float32" else 16
    )
    return sum(math.prod(weights.shape(name) or ()) for name in weights) * bits // 8
