import numpy as np
import pytest
from PIL import Image

from ray_caption.images.decoding import TooManyPixelsError, decode_image
from ray_caption.images.formats import DecodeOptions
from tests.support.scenes import encode

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
OPTIONS = DecodeOptions(32, "bicubic", 300_000_000)


def decode(data, options=OPTIONS):
    return np.frombuffer(decode_image(data, options), np.uint8).reshape(options.size, options.size, 3).astype(int)


def palette(colour, **info):
    image = Image.new("P", (9, 9), 1)
    image.putpalette([0, 0, 0, *colour])
    return encode(image, "PNG", **info)


def frames(format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in (RED, BLUE))
    return encode(first, format, save_all=True, append_images=[second])


def deep_grey(value, format, **info):
    return encode(Image.fromarray(np.full((9, 9), value, np.uint16)), format, **info)


CASES = {
    "grey": (encode(Image.new("L", (9, 9), 90)), (90, 90, 90)),
    "one bit": (encode(Image.new("1", (9, 9), 1), "PNG"), WHITE),
    "CMYK": (encode(Image.new("CMYK", (9, 9), (0, 255, 255, 0))), RED),
    "palette": (palette(GREEN), GREEN),
    "clear palette": (palette(GREEN, transparency=1), WHITE),
    "16-bit PNG": (deep_grey(32896, "PNG"), (128, 128, 128)),
    "16-bit TIFF": (deep_grey(16448, "TIFF"), (64, 64, 64)),
    "clear 16-bit": (deep_grey(700, "PNG", transparency=700), WHITE),
    "float": (encode(Image.new("F", (9, 9), 0.5), "TIFF"), (128, 128, 128)),
    "clear": (encode(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "PNG"), WHITE),
    "half clear": (encode(Image.new("RGBA", (9, 9), (255, 0, 0, 128)), "PNG"), (255, 127, 127)),
    "clear grey": (encode(Image.new("LA", (9, 9), (0, 0)), "PNG"), WHITE),
    "one pixel": (encode(Image.new("RGB", (1, 1), BLUE), "PNG"), BLUE),
    "strip": (encode(Image.new("RGB", (10_000, 10), BLUE)), BLUE),
    "broken EXIF": (encode(Image.new("RGB", (9, 9), RED), exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"), RED),
    **{f"frames of {format}": (frames(format), RED) for format in ("GIF", "WEBP", "MPO", "TIFF")},
}


@pytest.mark.parametrize("case", CASES)
def test_the_picture_is_what_a_viewer_shows(case):
    data, colour = CASES[case]
    assert np.abs(decode(data) - colour).max() <= 4


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", "HEIF", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(format, orientation):
    upright = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(32, axis=0).repeat(48, axis=1)
    turned = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    corners = decode(encode(Image.fromarray(stored[orientation - 1]), format, exif=exif.tobytes()))[4::24, 4::24]
    assert np.abs(corners - [[RED, GREEN], [BLUE, WHITE]]).max() < 40


def test_real_orientations_come_out_upright(real_data):
    first, *others = (decode(path.read_bytes()) for path in sorted(real_data.glob("photos/exif_orientation/*.jpg")))
    assert len(others) == 7
    assert max(np.abs(other - first).mean() for other in others) < 3
    assert min(np.abs(wrong - first).mean() for wrong in (first[::-1], first[:, ::-1], first.transpose(1, 0, 2))) > 20


def test_too_many_pixels_are_refused_from_the_header_alone():
    header = encode(Image.new("RGB", (300, 300)), "PNG")[:60]
    with pytest.raises(TooManyPixelsError, match="300 x 300"):
        decode(header, OPTIONS._replace(max_pixels=1000))
