"""From an image file to the RGB picture that a person would see."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lmkiln.errors import UsageError

MAX_PIXELS = 64_000_000  # a phone's photograph has up to 50 million
MAX_SIDE = 32_768  # resizing a sliver takes memory by its length, not by its area

_FORMATS = ("PNG", "JPEG", "WEBP")  # some of Pillow's other readers start programs
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)  # what Pillow's readers raise
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(content: bytes | Image.Image) -> Image.Image:
    """Decodes an image, after checking its size from the header alone. An animation gives its first frame."""
    try:
        return _as_seen(Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content)
    except UnidentifiedImageError as error:
        raise UsageError("it is not a PNG, JPEG or WebP file" if content else "it is empty") from error
    except Image.DecompressionBombError as error:
        raise UsageError(f"it has far more than the limit of {MAX_PIXELS:,} pixels") from error
    except _DAMAGE as error:
        raise UsageError(f"the file is damaged or cut short ({error})") from error


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, with white behind whatever is transparent."""
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UsageError(
            f"it is {width} x {height} pixels; the limits are {MAX_PIXELS:,} in all and {MAX_SIDE:,} a side"
        )
    image.load()
    turn = _turn(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Applies the EXIF orientation. `ImageOps.exif_transpose` fails on faults in other tags, which viewers ignore."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        return None
