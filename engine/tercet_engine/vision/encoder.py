"""Puts a chat's images into its tokens, and has their embeddings computed between steps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Self, TypeAlias
from weakref import WeakSet

import trio
from cachetools import LRUCache

from tercet_engine.fair_limiter import FairLimiter, current_client
from tercet_engine.formats.chat import IMAGE
from tercet_engine.inputs.images import ImageInputs
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.runtime.core import RunVisionStage
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.images import ImageSpan, ProcessedImage, Tile
from tercet_engine.types.plan import InputEmbeddings
from tercet_engine.vision.decoding import decode

if TYPE_CHECKING:
    from tercet_engine.vision.towers import VisionTower

MAX_IMAGES = 64
_CACHED_IMAGES = 1024
_CACHED_BYTES = 256 * 2**20
# A photograph's pixels and tiles take hundreds of megabytes, so few are open at once.
_MAX_CONCURRENT = 2
# Of all the images that wait for the tower. The others are preprocessed again in their turn.
_KEPT_PIXEL_BYTES = 128 * 2**20

_Key: TypeAlias = tuple[str, str, bytes]


class ImageEncoder(ImageInputs):
    """The tower preprocesses images here, and runs on the device, which may be in a worker."""

    def __init__(
        self, tower: "VisionTower", tokenizer: Tokenizer, run_stage: RunVisionStage
    ) -> None:
        self._tower = tower
        self.tokenizer = tokenizer
        self._run_stage = run_stage
        self._token = tokenizer.added_tokens[tower.token]
        self._token_as_text = [t for letter in tower.token for t in tokenizer.encode_within(letter)]
        self._cache = LRUCache[_Key, ProcessedImage](_CACHED_BYTES, _bytes_of)
        self._kept_tiles: WeakSet[Tile] = WeakSet()  # their requests own them
        self._opening = FairLimiter(_MAX_CONCURRENT)
        self._encoding = FairLimiter(_MAX_CONCURRENT)

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        """For an adapter. It shares the cache and the limits."""
        other = copy(self)
        other.tokenizer = tokenizer
        return other

    async def open(
        self, files: Sequence[bytes], optional: int, check: Callable[[int], None]
    ) -> list[ImageSpan | None]:
        """One at a time, so that a cancel or a full context spares the rest."""
        if (excess := max(len(files) - MAX_IMAGES, 0)) > optional:
            raise InvalidRequestError(f"messages may hold at most {MAX_IMAGES} images", "messages")
        images: list[ImageSpan | None] = [None] * len(files)
        tokens = 0
        for index in range(excess, len(files)):
            try:
                images[index] = image = await self._open(files[index])
            except ValueError as error:
                if index < optional:
                    continue
                problem = f"image {index + 1} in messages {error}"
                raise InvalidRequestError(problem, "messages") from error
            check(tokens := tokens + image.processed.placeholder.count(self._tower.token))
        return images

    def tokenize(self, text: str, images: Sequence[ImageSpan]) -> tuple[list[int], list[ImageSpan]]:
        first, *rest = text.split(IMAGE)
        if len(rest) != len(images):
            raise InvalidRequestError(
                f"messages has {len(images)} images, but the model's chat template has a place "
                f"for {len(rest)}",
                "messages",
            )
        segments = [first]  # the odd ones are images
        for image, after in zip(images, rest, strict=True):
            segments += image.processed.placeholder, after
        # For each occurrence of the image token, the index of its segment.
        owners = (i for i, its in enumerate(segments) for _ in range(its.count(self._tower.token)))
        token_ids: list[int] = []
        positions: list[list[int]] = [[] for _ in images]
        for token_id in self.tokenizer.encode_escaped("".join(segments)):
            if token_id != self._token:
                token_ids.append(token_id)
            elif (owner := next(owners)) % 2:
                positions[owner // 2].append(len(token_ids))
                token_ids.append(token_id)
            else:  # someone typed it
                token_ids += self._token_as_text
        return token_ids, [replace(i, positions=p) for i, p in zip(images, positions, strict=True)]

    async def encode(self, images: Sequence[ImageSpan]) -> tuple[InputEmbeddings, ...]:
        result: list[InputEmbeddings] = []
        for image in images:
            tiles = image.processed.embeddings or await self._run_tower(image)
            image.tiles.clear()
            starts = image.positions[:: len(image.positions) // len(tiles)]
            result += [tile._replace(start=at) for at, tile in zip(starts, tiles, strict=True)]
        return tuple(result)

    async def _run_tower(self, image: ImageSpan) -> Sequence[InputEmbeddings]:
        async with self._encoding:
            if image.processed.embeddings:  # another request has computed them meanwhile
                return image.processed.embeddings
            key = await _key_of(image.data)
            tiles: Sequence[Tile] = image.tiles
            if not tiles:
                tiles, _ = await trio.to_thread.run_sync(self._tile, image.data)
            embeddings = [await self._run_stages(tile, image.processed.digest) for tile in tiles]
        image.processed.embeddings = embeddings
        self._cache.pop(key, None)  # an entry is sized when it is stored
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = image.processed
        return embeddings

    async def _run_stages(self, tile: Tile, digest: bytes) -> InputEmbeddings:
        grid, bidirectional = self._tower.rope_grid(tile), self._tower.bidirectional_tokens > 0
        for stage in range(self._tower.stages):
            tile = await self._run_stage(stage, tile)
        return InputEmbeddings(0, tile.x[0], digest, grid, bidirectional)

    async def _open(self, data: bytes) -> ImageSpan:
        def preprocess() -> tuple[ProcessedImage, Sequence[Tile]]:
            tiles, placeholder = self._tile(data)
            return ProcessedImage(placeholder, _digest(tiles)), tiles

        tiles: Sequence[Tile] = ()
        key = await _key_of(data)
        if (processed := self._cache.get(key)) is None:
            processed, tiles = await self._opening.run_sync(preprocess)
        image = ImageSpan(data, self._cache.setdefault(key, processed))
        if sum(tile.x.nbytes for tile in (*self._kept_tiles, *tiles)) <= _KEPT_PIXEL_BYTES:
            self._kept_tiles.update(tiles)
            image.tiles.extend(tiles)
        return image

    def _tile(self, data: bytes) -> tuple[Sequence[Tile], str]:
        return self._tower.tile(decode(data))


async def _key_of(data: bytes) -> _Key:
    """By tenant and salt as well as the file's hash, since a hit shows in the timing."""
    client, hashed = current_client(), await trio.to_thread.run_sync(blake2b, data)
    return client.tenant, client.cache_salt, hashed.digest()


def _bytes_of(image: ProcessedImage) -> int:
    return max(sum(tile.rows.nbytes for tile in image.embeddings), _CACHED_BYTES // _CACHED_IMAGES)


def _digest(tiles: Sequence[Tile]) -> bytes:
    digest = blake2b()
    for tile in tiles:
        # A wide image and a tall one can have the same list of patches, if they are plain enough.
        digest.update(b"%d x %d:" % tile.patches)
        digest.update(tile.x.contiguous().numpy().data)
    return digest.digest()
