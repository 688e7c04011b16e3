"""From a file's bytes to the square of RGB pixels that a viewer would show."""

import io
import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

pillow_heif.register_heif_opener()

# Left to itself, Pillow would also try formats such as EPS, which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")


class DecodeOptions(NamedTuple):
    size: int
    interpolation: str
    max_pixels: int


class TooManyPixelsError(ValueError):
    pass


def decode_image(data: bytes, options: DecodeOptions) -> bytes:
    """The upright first frame, squashed to `size` x `size` RGB bytes. Raises on anything unreadable."""
    with warnings.catch_warnings(action="ignore"), _open(data) as image:
        if image.width * image.height > options.max_pixels:
            raise TooManyPixelsError(
                f"the image has {image.width:,} x {image.height:,} pixels; the limit is {options.max_pixels:,}"
            )
        square = (options.size, options.size)
        image.draft(None, square)  # A large JPEG then decodes at down to an eighth of its size.
        image.load()
        with suppress(Exception):  # Broken EXIF is no reason to lose a photo.
            ImageOps.exif_transpose(image, in_place=True)
        small = _to_rgb_or_rgba(image).resize(square, Image.Resampling[options.interpolation.upper()], reducing_gap=3)
    if small.mode == "RGBA":
        small = Image.alpha_composite(Image.new("RGBA", square, "white"), small).convert("RGB")
    return small.tobytes()


def _open(data: bytes) -> Image.Image:
    if not data:
        raise ValueError("the file is empty")
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        is_page = data.lstrip()[:1] == b"<"
        raise ValueError(f"the file is {'HTML or XML, ' if is_page else ''}not an image in a known format") from None


def _to_rgb_or_rgba(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = max(1.0 if image.mode == "F" else 65535.0, float(values.max()))
    grey = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray((values != clear).astype(np.uint8) * 255))
    return grey
