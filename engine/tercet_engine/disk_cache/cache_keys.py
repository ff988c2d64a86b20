"""Hashes of all that a cached result depends on, so that a stale one is never found."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import AnyCheckpoint, fingerprint
from tercet_engine.loading.spec import LoadSpec
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.shard import Shard
from tercet_kernels import interface
from tercet_kernels.interface import Backend

_LIBRARIES = "torch", "transformers", "tokenizers", "gguf", "pillow", "triton"


def digest(*parts: object) -> str:
    """They must have a `repr` that shows their whole value."""
    return blake2b(repr(parts).encode(), digest_size=20).hexdigest()


def of_files(files: Iterable[Path]) -> str:
    """Hashing gigabytes would take too long. Any write moves the change time, which no program
    can set. Samples of the contents are for file systems that keep no such time."""
    stats = {path.resolve(): path.stat() for path in files}
    times = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()]
    return digest(times, fingerprint([*stats]))


def contents_stamp(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """It changes when they are written or replaced, but not with their owner or their links."""
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]


@cache
def of_code() -> str:
    """A version number would miss a checkout that has been edited or rebuilt."""
    code, versions = blake2b(), []
    folders = Path(__file__).parents[1], Path(interface.__file__).parent
    files = sorted(path for folder in folders for path in folder.rglob("*.py"))
    if native := find_spec("tercet_kernels.cpu._native"):
        files.append(Path(str(native.origin)))
    for path in files:
        code.update(path.read_bytes())
    for library in _LIBRARIES:
        with suppress(ModuleNotFoundError):
            versions.append(version(library))
    return digest(code.digest(), versions)


class WeightKeys:
    """The keys of what one load caches: its packed matrices, and its KV blocks."""

    def __init__(self, checkpoint: AnyCheckpoint, spec: LoadSpec, shard: Shard) -> None:
        self._checkpoint, self._spec, self._shard = checkpoint, spec, shard
        self.matrices = self._hash()

    def is_current(self) -> bool:
        """False if the files have changed since it was made."""
        return self._hash() == self.matrices

    def block_salts(self, backend: Backend, adapters: Sequence[Adapter]) -> tuple[str, ...]:
        """For each adapter, and then for none. An image's blocks depend on its processor too."""
        checkpoint, on_gpu = self._checkpoint, backend.device.type == "cuda"
        hardware = torch.cuda.get_device_name(backend.device) if on_gpu else backend.name
        kernels = [backend.name, backend.dtype, hardware, torch.backends.cpu.get_cpu_capability()]
        options = self._spec.options
        kernels += options.exact, options.kv_cache_dtype
        names = "preprocessor_config.json", "processor_config.json"
        images = isinstance(checkpoint, Checkpoint) and [*map(checkpoint.read, names)]
        files = (*(of_files(adapter.files) for adapter in adapters), None)
        return tuple(digest(self.matrices, kernels, images, each) for each in files)

    def _hash(self) -> str:
        options, arch = self._spec.options, self._spec.architecture
        files = [] if options.random_weights else self._checkpoint.weight_files()
        settings = self._checkpoint.config, isinstance(arch, Architecture) and arch
        return digest(of_code(), of_files(files), settings, options.weight_bits, self._shard)
