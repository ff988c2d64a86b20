"""Loads a model's weights through the caches on disk, in this process or in a worker."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.disk_cache.cache_folder import model_folder
from tercet_engine.disk_cache.cache_keys import digest, of_code, of_files, owner
from tercet_engine.loading.spec import LoadSpec, Placement
from tercet_engine.loading.weights import LoadedWeights, load_weights
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.decoder import CausalLM
from tercet_engine.models.projections import MatrixCache
from tercet_engine.models.shard import Shard
from tercet_kernels.interface import Backend


def load_with_cache(
    spec: LoadSpec, placement: Placement, checkpoint: AnyCheckpoint
) -> LoadedWeights:
    return load_weights(spec, placement, checkpoint, _DiskCache(checkpoint, spec, placement.shard))


class _DiskCache:
    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec, shard: Shard) -> None:
        self._checkpoint, self._spec, self._shard = checkpoint, spec, shard
        self.mtp_module = ""

    def block_salts(self, backend: Backend, adapters: Sequence[Adapter]) -> tuple[str, ...]:
        """For each adapter, and then for none. An image's blocks depend on its processor too."""
        checkpoint, options = self._checkpoint, self._spec.options
        if not options.kv_disk_bytes:
            return ()
        on_gpu = backend.device.type == "cuda"
        hardware = torch.cuda.get_device_name(backend.device) if on_gpu else backend.name
        kernels = [backend.name, backend.dtype, hardware, torch.backends.cpu.get_cpu_capability()]
        kernels += options.exact, options.kv_cache_dtype, self.mtp_module
        if isinstance(arch := self._spec.architecture, Architecture):
            kernels.append(self._spec.context > arch.short_context)  # which LongRoPE factors
        names = "preprocessor_config.json", "processor_config.json"
        images = [*map(checkpoint.read, names)]
        files = (*(of_files(adapter.files) for adapter in adapters), None)
        return tuple(digest(self._key, kernels, images, each) for each in files)

    def load(self, backend: Backend, load: Callable[[MatrixCache | None], CausalLM]) -> CausalLM:
        options = self._spec.options
        is_packed = backend.name.startswith("cpu") and not options.random_weights
        if not (is_packed and (folder := model_folder(options))):
            return load(None)
        from tercet_engine.disk_cache.packed_weights import PackedWeights  # it needs the extension

        key = owner(self._checkpoint.weight_files()[0])
        key += digest(self._key, backend.compresses, self.mtp_module)
        decoder = load(packed := PackedWeights(folder, key))
        if not packed.is_warm and self._hash() == self._key:  # or the files have changed meanwhile
            packed.save(self._checkpoint.check_cancelled)
        return decoder

    @cached_property
    def _key(self) -> str:
        """It waits for its first use, as it downloads the weights."""
        return self._hash()

    def _hash(self) -> str:
        options, arch = self._spec.options, self._spec.architecture
        files = [] if options.random_weights else self._checkpoint.weight_files()
        settings = self._checkpoint.config, isinstance(arch, Architecture) and arch
        return digest(of_code(), of_files(files), settings, options.weight_bits, self._shard)
