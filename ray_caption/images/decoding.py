"""From a file's bytes to what a viewer would show: a square of RGB pixels, or a small JPEG."""

import functools
import io
import warnings
from contextlib import suppress

import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ray_caption.images.camera_raw import first_tiff_tags, may_be_raw, open_raw
from ray_caption.images.colours import to_eight_bits, to_srgb_on_white
from ray_caption.images.formats import BoundedJpeg, DecodeOptions
from ray_caption.images.jpeg_xl import is_jpeg_xl, jpeg_xl_size, open_jpeg_xl
from ray_caption.images.repairs import repaired, without_zero_tail

pillow_heif.register_heif_opener()

# Left to itself, Pillow would also try formats such as EPS, which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")
_TAG = ExifTags.Base
_SEPARATE_PLANES, _FLOATS = 2, 3


class TooManyPixelsError(ValueError):
    pass


def decode_image(data: bytes, options: DecodeOptions) -> bytes:
    """The upright first frame, squashed to `size` x `size` RGB bytes. Raises on anything unreadable."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return _decode(without_zero_tail(data), options)
        except (OSError, SyntaxError):
            with suppress(OSError, SyntaxError):
                mended = repaired(data)
                if mended:
                    return _decode(mended, options)
            raise


def _decode(data: bytes, options: DecodeOptions) -> bytes:
    with _open(data, options) as image:
        return convert(image, options)


def convert(image: Image.Image, options: DecodeOptions) -> bytes:
    """Like `decode_image`, for an image that is open already. It may be changed."""
    _check_size(options.max_pixels, *image.size)
    size = (options.size, options.size)
    image.draft(None, size)  # A large JPEG then decodes at down to an eighth of its size.
    image.load()
    with suppress(Exception):  # Broken EXIF is no reason to lose a photo.
        ImageOps.exif_transpose(image, in_place=True)
    if options.jpeg_quality:
        scale = min(1, options.size / max(image.size))
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    small = to_eight_bits(image).resize(size, Image.Resampling[options.interpolation.upper()], reducing_gap=3)
    small = to_srgb_on_white(small, image.info.get("icc_profile"))
    if not options.jpeg_quality:
        return small.tobytes()
    jpeg = io.BytesIO()
    small.save(jpeg, "JPEG", quality=options.jpeg_quality, comment=b"")
    return jpeg.getvalue()


def blank_jpeg() -> bytes:
    """An image that any model can read."""
    return convert(Image.new("RGB", (64, 64), "grey"), BoundedJpeg(64).decode_options(64 * 64))


def _check_size(max_pixels: int, width: int, height: int) -> None:
    if width * height > max_pixels:
        raise TooManyPixelsError(f"the image has {width:,} x {height:,} pixels; the limit is {max_pixels:,}")


def _open(data: bytes, options: DecodeOptions) -> Image.Image:
    if not data:
        raise ValueError("the file is empty")
    if is_jpeg_xl(data):
        _check_size(options.max_pixels, *jpeg_xl_size(data))
        return open_jpeg_xl(data)
    raw = may_be_raw(data) and open_raw(data, options.size, functools.partial(_check_size, options.max_pixels))
    return raw or _open_with_pillow(data)


def _open_with_pillow(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data.startswith((b"II*\0", b"MM\0*")):
            raise ValueError(_unsupported_tiff(data)) from None
        is_page = data.lstrip()[:1] == b"<"
        raise OSError(f"the file is {'HTML or XML, ' if is_page else ''}not an image in a known format") from None
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(_TAG.PlanarConfiguration) == _SEPARATE_PLANES and len(image.getbands()) > 1
    if is_planar and max(tags.get(_TAG.BitsPerSample, [8])) > 8:  # Pillow would garble it without a word.
        raise ValueError(_unsupported_tiff(data))
    return image


def _unsupported_tiff(data: bytes) -> str:
    tags = first_tiff_tags(data)
    if _TAG.BitsPerSample not in tags:
        return "the TIFF file is cut short or damaged"
    numbers = "floats" if _FLOATS in tags.get(_TAG.SampleFormat, ()) else "integers"
    planes = " in separate planes" if tags.get(_TAG.PlanarConfiguration) == _SEPARATE_PLANES else ""
    channels, bits = tags.get(_TAG.SamplesPerPixel, 1), tags[_TAG.BitsPerSample][0]
    return f"a TIFF with {channels} channels of {bits}-bit {numbers}{planes} is not supported; save it with 8 bits"
