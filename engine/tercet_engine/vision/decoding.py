"""Decodes an image file to RGB pixels, as an image viewer would show it."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from tercet_engine.types.errors import one_line

MAX_PIXELS = 64_000_000  # enough for a phone's 50-megapixel photos
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def decode(data: bytes) -> Image.Image:
    """Apply EXIF orientation, and put transparency on white. An animation gives its first frame.

    Raises:
        ValueError: Its message continues a sentence that names the image: "is damaged: ...".
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        image = ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        raise ValueError(f"is not in any of the formats {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"has over {MAX_PIXELS} pixels") from None
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"is damaged: {one_line(error)}") from error
    if image.mode.startswith("I"):  # convert() would clip 16-bit values instead of scaling them
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
