"""Opens a chat's images, and puts a note in the place of any that may be left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from tercet_engine.formats.chat import IMAGE, Chat
from tercet_engine.types.images import ImageSpan
from tercet_engine.types.plan import InputEmbeddings

_NOTE = "[An image is left out here, as the model cannot take it.]"


class ImageInputs(Protocol):
    """What a vision model adds. `ImageEncoder` implements it."""

    async def open(
        self, files: Sequence[bytes], optional: int, check: Callable[[int], None]
    ) -> list[ImageSpan | None]:
        """Decode the files. Of the first `optional`, one that cannot be used gives None.

        `check` is given the count of their tokens so far.
        """

    def tokenize(self, text: str, images: Sequence[ImageSpan]) -> tuple[list[int], list[ImageSpan]]:
        """The tokens of a rendered chat, and its images with their positions. This blocks."""

    async def encode(self, images: Sequence[ImageSpan]) -> tuple[InputEmbeddings, ...]: ...


async def open_images(
    chat: Chat, encoder: ImageInputs | None, check: Callable[[int], None]
) -> tuple[Chat, list[ImageSpan]]:
    if not chat.images or (encoder is None and chat.optional_images < len(chat.images)):
        return chat, []  # the renderer refuses an image that a text model is asked to see
    opened: Sequence[ImageSpan | None] = [None] * len(chat.images)
    if encoder:
        opened = await encoder.open(chat.images, chat.optional_images, check)
    images = [image for image in opened if image]
    if len(images) < len(opened):
        places, messages = iter(opened), []
        for message in chat.messages:
            first, *rest = (message.get("content") or "").split(IMAGE)
            texts = ((IMAGE if next(places, True) else _NOTE) + text for text in rest)
            messages.append({**message, "content": "".join([first, *texts])})
        chat = replace(chat, messages=messages, images=[image.data for image in images])
    return chat, images
