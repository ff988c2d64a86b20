"""Puts a chat's images into its tokens, and has their rows computed between steps."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import trio

from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.chat import IMAGE
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.plan import InputEmbeddings
from tercet_engine.vision.decoding import decode

if TYPE_CHECKING:
    from tercet_engine.vision.towers import VisionTower

MAX_IMAGES = 64
_KEPT_IMAGES = 1024
_KEPT_BYTES = 256 * 2**20
# A photograph's pixels and tiles take hundreds of megabytes, so few are open at once.
_AT_ONCE = 2


@dataclass
class ProcessedImage:
    """What is known of an image file. A conversation sends its images again at each turn."""

    text: str
    digest: bytes
    """Of its pixels."""
    rows: Sequence[Any] = ()
    """A tensor for each tile, once they are computed."""


@dataclass(frozen=True)
class ImageSpan:
    data: bytes
    picture: ProcessedImage
    positions: Sequence[int] = ()
    """Of its rows in the prompt, once that is laid out."""


class ImageEncoder:
    def __init__(
        self,
        tower: "VisionTower",
        tokenizer: Tokenizer,
        run_vision_stage: Callable[[int, Any], Any],
    ) -> None:
        self._tower = tower
        self._run_stage = run_vision_stage
        self._tokenizer = tokenizer
        self._token = tokenizer.added_tokens[tower.token]
        self._spelled = [t for letter in tower.token for t in tokenizer.encode_within(letter)]
        self._kept: OrderedDict[bytes, ProcessedImage] = OrderedDict()  # by the digest of the file
        self._opening = trio.CapacityLimiter(_AT_ONCE)
        self._encoding = trio.CapacityLimiter(_AT_ONCE)

    async def open(
        self, files: Sequence[bytes], check_tokens: Callable[[int], None]
    ) -> list[ImageSpan]:
        """One at a time, so that a cancel or a full context spares the rest."""
        if len(files) > MAX_IMAGES:
            raise InvalidRequestError(f"messages may hold at most {MAX_IMAGES} images", "messages")
        images, tokens = [], 0
        for number, data in enumerate(files, start=1):
            key = (await trio.to_thread.run_sync(blake2b, data)).digest()
            picture = self._kept.get(key) or await self._open(number, data)
            images.append(ImageSpan(data, self._kept.setdefault(key, picture)))
            self._kept.move_to_end(key)
            self._trim()
            check_tokens(tokens := tokens + picture.text.count(self._tower.token))
        return images

    def lay_out(self, text: str, images: Sequence[ImageSpan]) -> tuple[list[int], list[ImageSpan]]:
        """The tokens of a rendered chat, and where its images are. A worker runs this."""
        between = text.split(IMAGE)
        if len(between) != len(images) + 1:
            raise InvalidRequestError(
                f"messages has {len(images)} images, but the model's chat template has a place "
                f"for {len(between) - 1}",
                "messages",
            )
        pictures = [image.picture for image in images]
        texts = [
            between[0],
            *(t for p, after in zip(pictures, between[1:], strict=True) for t in (p.text, after)),
        ]
        # For each of the image token's occurrences, which text it is in. The odd ones are images.
        owners = (i for i, its in enumerate(texts) for _ in range(its.count(self._tower.token)))
        token_ids: list[int] = []
        positions: list[list[int]] = [[] for _ in pictures]
        for token_id in self._tokenizer.encode("".join(texts), add_special_tokens=False):
            if token_id != self._token:
                token_ids.append(token_id)
            elif (owner := next(owners)) % 2:
                positions[owner // 2].append(len(token_ids))
                token_ids.append(token_id)
            else:  # someone typed it
                token_ids += self._spelled
        return token_ids, [replace(i, positions=p) for i, p in zip(images, positions, strict=True)]

    async def patches(
        self,
        placed: Sequence[ImageSpan],
        run_between_steps: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> tuple[InputEmbeddings, ...]:
        patches = []
        for image in placed:
            rows = image.picture.rows or await self._encode(image, run_between_steps)
            starts = image.positions[:: len(image.positions) // len(rows)]
            patches += [
                InputEmbeddings(*pair, image.picture.digest)
                for pair in zip(starts, rows, strict=True)
            ]
        return tuple(patches)

    async def _encode(
        self, image: ImageSpan, run_between_steps: Callable[[Callable[[], Any]], Awaitable[Any]]
    ) -> Sequence[Any]:
        async with self._encoding:
            if image.picture.rows:  # another request has it too
                return image.picture.rows
            # They are cut a second time, as a queue of requests could not all keep their tiles.
            tiles, _ = await trio.to_thread.run_sync(lambda: self._tower.cut(decode(image.data)))
            rows = []
            for tile in tiles:
                x = tile[None].clone()  # a view would take all the tiles along to a worker
                for stage in range(self._tower.stages):
                    x = await run_between_steps(partial(self._run_stage, stage, x))
                rows.append(x[0])
        image.picture.rows = rows
        self._trim()
        return rows

    async def _open(self, number: int, data: bytes) -> ProcessedImage:
        def cut() -> ProcessedImage:
            tiles, text = self._tower.cut(decode(data))
            return ProcessedImage(text, blake2b(tiles.contiguous().numpy().data).digest())

        try:
            return await trio.to_thread.run_sync(cut, limiter=self._opening)
        except ValueError as error:
            raise InvalidRequestError(f"image {number} in messages {error}", "messages") from error

    def _trim(self) -> None:
        size = sum(rows.nbytes for picture in self._kept.values() for rows in picture.rows)
        while len(self._kept) > _KEPT_IMAGES or (size > _KEPT_BYTES and self._kept):
            size -= sum(rows.nbytes for rows in self._kept.popitem(last=False)[1].rows)
