"""Formats that Pillow does not read itself."""

import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from ray_caption.images.decoding import TooManyPixelsError, decode_image
from ray_caption.images.formats import DecodeOptions
from ray_caption.images.jpeg_xl import jpeg_xl_size
from ray_caption.sources.folders import may_be_image
from tests.support.scenes import encode

_BYTE, _TEXT, _SHORT, _LONG = 1, 2, 3, 4


def shown(data, size=32, max_pixels=10**8):
    """The strongest channel in the top left and in the bottom left corner."""
    pixels = np.frombuffer(decode_image(data, DecodeOptions(size, "bicubic", max_pixels)), np.uint8)
    return ["RGB"[pixels.reshape(size, size, 3)[row, size // 8].argmax()] for row in (size // 8, -size // 8)]


def red_beside_blue(width=96, height=64):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[:, : width // 2, 0] = pixels[:, width // 2 :, 2] = 220
    return pixels


def directory(tags):
    entries = [
        struct.pack("<HHI4s", tag, kind, len(value), bytes(value))
        if kind in (_BYTE, _TEXT)
        else struct.pack("<HHII", tag, kind, 1, value)
        for tag, (kind, value) in sorted(tags.items())
    ]
    return (struct.pack("<H", len(entries)) + b"".join(entries)).ljust(500, b"\0")


def dng(orientation=1):
    """The sensor saw red beside blue. The preview is green beside blue, so that a test can tell which was read."""
    scene = red_beside_blue().astype("<u2") * 200
    sensor = scene[..., 1].copy()
    sensor[::2, ::2], sensor[1::2, 1::2] = scene[::2, ::2, 0], scene[1::2, 1::2, 2]
    preview = encode(Image.fromarray(red_beside_blue(48, 32)[..., [1, 0, 2]]))

    def image(width, height, bits, compression, colours, channels, start, length):
        values = {256: width, 257: height, 258: bits, 259: compression, 262: colours, 277: channels}
        return {tag: (_SHORT, value) for tag, value in values.items()} | {273: (_LONG, start), 279: (_LONG, length)}

    first = image(48, 32, 8, 7, 6, 3, 1008, len(preview)) | {254: (_LONG, 1), 271: (_TEXT, b"Any\0")}
    first |= {274: (_SHORT, orientation), 330: (_LONG, 508), 50706: (_BYTE, [1, 4, 0, 0])}
    second = image(96, 64, 16, 1, 32803, 1, 1008 + len(preview), sensor.nbytes) | {33422: (_BYTE, [0, 1, 1, 2])}
    return b"II*\0\10\0\0\0" + directory(first) + directory(second) + preview + sensor.tobytes()


@pytest.mark.parametrize(("orientation", "corners"), [(1, "GG"), (3, "BB"), (6, "GB"), (8, "BG")])
def test_a_raw_file_gives_its_preview_or_is_developed_and_is_turned_once(orientation, corners):
    assert shown(dng(orientation), size=32) == list(corners)
    assert shown(dng(orientation), size=224) == list(corners.replace("G", "R"))


def test_a_cameras_plain_tiff_is_not_taken_for_raw():
    assert shown(encode(Image.fromarray(red_beside_blue()), "TIFF", tiffinfo={271: "NIKON"})) == ["R", "R"]


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535), np.float32(1)])
def test_jpeg_xl_of_any_depth(white, container):
    pixels = (red_beside_blue() / 255 * white).astype(white.dtype)
    data = bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1, usecontainer=container))
    assert tuple(decode_image(data, DecodeOptions(32, "bicubic", 10**8))[:3]) == pytest.approx((220, 0, 0), abs=1)


def test_jpeg_xl_is_upright_and_gives_its_first_frame():
    exif = Image.Exif()
    exif[274] = 6
    turned = imagecodecs.jpegxl_encode_jpeg(encode(Image.fromarray(red_beside_blue()), exif=exif))
    assert shown(bytes(turned)) == ["R", "B"]
    frames = np.stack([red_beside_blue(), red_beside_blue()[:, ::-1]])
    assert shown(bytes(imagecodecs.jpegxl_encode(frames, effort=1))) == ["R", "R"]


@pytest.mark.parametrize("size", [(8, 8), (96, 64), (1, 1), (33, 700), (9000, 3), (160, 90), (250, 200)])
@pytest.mark.parametrize("container", [False, True])
def test_the_size_of_jpeg_xl_is_known_before_decoding(size, container):
    data = imagecodecs.jpegxl_encode(np.zeros((*size[::-1], 3), np.uint8), effort=1, usecontainer=container)
    assert jpeg_xl_size(bytes(data)) == size


@pytest.mark.parametrize("name", ["a.JXL", "a.dng"])
def test_they_are_listed_and_bounded_and_half_a_file_is_an_error(name):
    data = dng() if name == "a.dng" else bytes(imagecodecs.jpegxl_encode(red_beside_blue(), effort=1))
    assert may_be_image(name)
    with pytest.raises(TooManyPixelsError, match="96 x 64"):
        shown(data, size=224, max_pixels=6000)
    with pytest.raises(ValueError, match="cut short"):
        shown(data[: len(data) // 2], size=224)
