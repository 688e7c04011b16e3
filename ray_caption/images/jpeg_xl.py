"""JPEG XL, which Pillow does not read, through libjxl."""

import numpy as np
from PIL import Image

_CODESTREAM, _CONTAINER = b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n"
_RATIOS = [None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1)]


def is_jpeg_xl(data: bytes) -> bool:
    return data.startswith((_CODESTREAM, _CONTAINER))


def jpeg_xl_size(data: bytes) -> tuple[int, int]:
    """The width and height in the header, which the library only tells by decoding the image."""
    start = _codestream_start(data) + len(_CODESTREAM)
    bits = int.from_bytes(data[start : start + 9], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return (take(5) + 1) * 8 if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height, ratio = side(), _RATIOS[take(3)]
    return height * ratio[0] // ratio[1] if ratio else side(), height


def _codestream_start(data: bytes) -> int:
    if data.startswith(_CODESTREAM):
        return 0
    at = 0
    while at + 8 <= len(data):
        length, kind, header = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8], 8
        if length == 1:
            length, header = int.from_bytes(data[at + 8 : at + 16]), 16
        if kind in (b"jxlc", b"jxlp"):  # The second kind holds a part, and begins with its number.
            return at + header + 4 * (kind == b"jxlp")
        at += max(length, header)
    raise ValueError("the JPEG XL file is cut short or damaged")


def open_jpeg_xl(data: bytes) -> Image.Image:
    """The first frame, upright."""
    import imagecodecs

    try:
        pixels = imagecodecs.jpegxl_decode(data, index=0, numthreads=1)
    except (RuntimeError, IndexError):
        raise ValueError("the JPEG XL file is cut short or damaged") from None
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        pixels = (np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels)
