"""A folder of disposable files, with a limit on their size. Several processes may share it.

An entry is its payload's length, the payload, and a checksum of its name and payload. It is renamed
into place, but not synced: if a crash leaves it damaged, it fails that check and is deleted.
Until then it is a partial file, on which its writer holds a lock that ends with the process.
"""

import fcntl
import logging
import os
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tercet_engine.types.errors import one_line
from tercet_engine.types.options import CommonOptions

logger = logging.getLogger(__name__)

Bytes: TypeAlias = NDArray[np.uint8]

_MAGIC = b"tercet-1"  # with the version of this layout
_HEADER, _CHECKSUM = struct.Struct("<8sQ"), struct.Struct("<I")
OVERHEAD = _HEADER.size + _CHECKSUM.size
_ENTRY, _PARTIAL = ".entry", ".partial"
_MODELS = "prepared-models"
_LOCKING_SECONDS = 60  # within which a writer locks the empty file that it has made
_SPARE_DISK_BYTES = 2**30
_CHUNK_BYTES = 4 * 2**20  # each has a CRC of its own, so that threads can share the reading
_READERS = 4
_MANY_FILES, _LISTINGS_PER_LIMIT = 4096, 64


class CacheFolder:
    """No method raises for a fault of the disk. The first one is logged. They all block."""

    def __init__(self, path: Path, limit: int) -> None:
        self.limit = limit
        self._path = path
        self._has_warned = False
        self._known_room = 0  # bytes that may be written before the folder is listed again
        self.is_usable = self._open()
        if self.is_usable:
            self.trim()  # the limit may have been lowered

    def __contains__(self, name: str) -> bool:
        return os.access(self._entry(name), os.F_OK)

    def read(
        self, name: str, allocate: Callable[[int], Bytes] = lambda size: np.empty(size, np.uint8)
    ) -> Bytes | None:
        """None if it is missing or damaged."""
        try:
            with self._entry(name).open("rb") as file:
                if (stat := os.fstat(file.fileno())).st_uid != os.getuid():
                    raise ValueError("it belongs to another user")
                magic, size = _HEADER.unpack(file.read(_HEADER.size))
                if magic != _MAGIC or not size or size + OVERHEAD != stat.st_size:
                    raise ValueError("its header is wrong")
                checksums = _read_chunks(file.fileno(), payload := allocate(size))
                if os.pread(file.fileno(), OVERHEAD, _HEADER.size + size) != _seal(name, checksums):
                    raise ValueError("its checksum is wrong")
                return payload
        except FileNotFoundError:
            return None
        except (OSError, ValueError, struct.error) as error:
            self._warn(f"an entry cannot be read, and is dropped: {one_line(error)}")
            with suppress(OSError):
                self._entry(name).unlink()
            return None

    def write(
        self, name: str, parts: Sequence[Bytes], check: Callable[[], None] = lambda: None
    ) -> bool:
        """Call `make_room` first. `check` is called now and then, and may raise to give up."""
        partial, checksums = None, []
        try:
            descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self._path)  # private to this user
            with os.fdopen(descriptor, "wb") as file:
                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.write(_HEADER.pack(_MAGIC, sum(map(len, parts))))
                for pieces in _chunks(parts):
                    check()
                    file.writelines(pieces)
                    checksums.append(reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0))
                file.write(_seal(name, checksums))
                file.flush()
                Path(partial).replace(self._entry(name))
        except OSError as error:
            self._warn(f"an entry cannot be written: {one_line(error)}")
            return False
        finally:
            if partial:
                with suppress(OSError):
                    Path(partial).unlink()
        return True

    def touch(self, names: Iterable[str]) -> None:
        """Make these the most recently used, with the first of them the last to be evicted."""
        now = time.time_ns()
        for age, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._entry(name), ns=(now - 1000 * age,) * 2)

    def make_room(self, size: int, keep: Iterable[str] = ()) -> bool:
        """Evict the least recently used until this many more bytes fit. False if they cannot."""
        if size > self.limit or not self._open():
            return False
        try:
            if shutil.disk_usage(self._path).free < size + _SPARE_DISK_BYTES:
                raise OSError("the disk is nearly full")
            if size > self._known_room:
                self._evict(size, {self._entry(name).name for name in keep})
        except OSError as error:
            self._warn(f"there is no room for an entry: {one_line(error)}")
            return False
        if fits := size <= self._known_room:
            self._known_room -= size
        return fits

    def trim(self) -> None:
        """Evict until the folder is within its limit."""
        with suppress(OSError):
            self._evict(0, set())

    def _evict(self, size: int, kept: set[str]) -> None:
        """Listing a large folder is slow, so this frees a little more, for the next few entries."""
        files, slack = self._files(), self.limit // _LISTINGS_PER_LIMIT
        room = self.limit - sum(stat.st_size for stat, _ in files)
        for stat, name in files:
            if name.endswith(_PARTIAL) and _is_abandoned(self._path / name, stat):
                (self._path / name).unlink(missing_ok=True)
                room += stat.st_size
        wanted = size + slack if len(files) > _MANY_FILES and room < size else size
        for stat, name in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if room < wanted and name.endswith(_ENTRY) and name not in kept:
                (self._path / name).unlink(missing_ok=True)
                room += stat.st_size
        self._known_room = min(room, size + slack)  # other processes may be filling it too

    def _open(self) -> bool:
        """Another user's entries could hold anything. Someone may also delete the folder."""
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            if (stat := self._path.stat()).st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            if stat.st_mode & 0o077:
                self._path.chmod(0o700)
        except OSError as error:
            self._warn(f"it cannot be used: {one_line(error)}")
            return False
        return True

    def _files(self) -> list[tuple[os.stat_result, str]]:
        files = []
        with os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name.endswith((_ENTRY, _PARTIAL)) and entry.is_file():
                        files.append((entry.stat(), entry.name))
        return files

    def _entry(self, name: str) -> Path:
        return self._path / f"{name}{_ENTRY}"

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            logger.warning("the cache in %s: %s", self._path, problem)
        self._has_warned = True


def open_folder(options: CommonOptions, name: str, limit: int | None) -> CacheFolder | None:
    """None if that cache is turned off, or cannot be used."""
    folder = CacheFolder(options.cache_path / name, limit) if limit else None
    return folder if folder and folder.is_usable else None


def model_folder(options: CommonOptions) -> CacheFolder | None:
    """Where descriptions and packed weights are kept."""
    return open_folder(options, _MODELS, options.cache_bytes)


def model_entries(options: CommonOptions, owners: Iterable[str]) -> list[Path]:
    """Those in `model_folder` whose names begin so. To open the folder could evict others."""
    beginnings = tuple(owners)
    entries = (options.cache_path / _MODELS).glob(f"*{_ENTRY}")
    return [entry for entry in entries if entry.name.startswith(beginnings)]


def _is_abandoned(partial: Path, stat: os.stat_result) -> bool:
    is_old = time.time() - stat.st_mtime > _LOCKING_SECONDS
    try:
        with partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # the file system has no locks, or it has just been renamed
        return is_old
    return is_old or stat.st_size > 0


def _chunks(parts: Sequence[Bytes]) -> Iterator[list[memoryview]]:
    """The pieces of these parts that make up each chunk."""
    pieces: list[memoryview] = []
    room = _CHUNK_BYTES
    for part in parts:
        rest = part.data
        while len(rest) >= room:
            yield [*pieces, rest[:room]]
            pieces, rest, room = [], rest[room:], _CHUNK_BYTES
        pieces.append(rest)
        room -= len(rest)
    if room < _CHUNK_BYTES:
        yield pieces


def _read_chunks(descriptor: int, payload: Bytes) -> list[int]:
    """Fill the payload, and return each chunk's CRC."""

    def read(start: int) -> int:
        chunk = payload[start : start + _CHUNK_BYTES].data
        os.preadv(descriptor, [chunk], _HEADER.size + start)
        return zlib.crc32(chunk)

    if len(starts := range(0, len(payload), _CHUNK_BYTES)) == 1:
        return [read(0)]
    with ThreadPoolExecutor(_READERS) as threads:
        return [*threads.map(read, starts)]


def _seal(name: str, checksums: Iterable[int]) -> bytes:
    return _CHECKSUM.pack(zlib.crc32(b"".join([name.encode(), *map(_CHECKSUM.pack, checksums)])))
