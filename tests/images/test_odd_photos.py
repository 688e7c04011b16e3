"""Files from other tools' bug reports. Each gives the picture that a viewer shows, or says why not."""

import io
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageCms, PngImagePlugin

import ray_caption
from ray_caption import InputError
from ray_caption.images.decoding import decode_image
from ray_caption.images.formats import DecodeOptions
from tests.support.scenes import draw_scene, encode

SCENE = draw_scene(0, 96)[0]
NOISY = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))
GREY = np.asarray(SCENE.convert("L")).astype(np.uint16)


def pixels(data):
    return np.frombuffer(decode_image(data, DecodeOptions(32, "bicubic", 10**8)), np.uint8).astype(int)


def tiff(data, bits, channels=1, photometric=1, **more):
    """An uncompressed 96 x 96 TIFF. `more` has further tags, as t284=2."""
    planes = channels if more.get("t284") == 2 else 1
    tags = {256: [96], 257: [96], 258: [bits] * channels, 259: [1], 262: [photometric], 277: [channels], 278: [96]}
    tags |= {273: [8 + n * len(data) // planes for n in range(planes)], 279: [len(data) // planes] * planes}
    tags |= {int(name[1:]): [value] for name, value in more.items()}
    entries, body = b"", data
    for tag, values in sorted(tags.items()):
        entries += struct.pack("<HHII", tag, 4, len(values), values[0] if len(values) == 1 else 8 + len(body))
        body += struct.pack(f"<{len(values)}I", *values)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"", b"\0\0\0\x18ftypmp42" + b"\xff\x07\0\3\xff\xc4" * 20, bytes(500)], ids=len)
def test_a_jpeg_without_its_end_marker_is_whole_but_half_of_one_is_not(progressive, tail):
    data = encode(NOISY, progressive=progressive)
    assert np.array_equal(pixels(data[:-2] + tail), pixels(data))
    for share in (0.3, 0.5, 0.9):
        with pytest.raises(OSError, match="truncated"):
            pixels(data[: int(share * len(data))] + bytes(len(tail)))


def test_a_png_whose_profile_has_a_bad_checksum():
    data = bytearray(
        encode(SCENE, "PNG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    )
    data[data.index(b"iCCP") + 30] ^= 1
    assert np.array_equal(pixels(bytes(data)), pixels(encode(SCENE, "PNG")))


def test_deep_and_premultiplied_grey_tiffs():
    twelve = (GREY.astype(np.uint32) * 4095 // 255).reshape(-1, 2)
    packed = b"".join(int(first << 12 | second).to_bytes(3) for first, second in twelve)
    opaque = np.stack([GREY, 0 * GREY + 255], axis=2).astype(np.uint8).tobytes()
    for data in (tiff(packed, 12), tiff((65535 - GREY * 257).tobytes(), 16, photometric=0), tiff(opaque, 8, 2, t338=1)):
        assert np.abs(pixels(data) - pixels(encode(SCENE.convert("L"), "PNG"))).max() <= 2


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (tiff(bytes(96 * 96 * 6), 16, 3, 2, t284=2), "3 channels of 16-bit integers in separate planes"),
        (tiff(bytes(96 * 96 * 12), 32, 3, 2, t339=3), "3 channels of 32-bit floats"),
        (tiff(bytes(96 * 96 * 4), 16, 2, t338=2), "2 channels of 16-bit integers"),
    ],
    ids=["planar", "float", "alpha"],
)
def test_a_tiff_that_pillow_cannot_read_is_named(data, kind):
    with pytest.raises(ValueError, match=f"a TIFF with {kind} is not supported"):
        pixels(data)


def test_a_colour_profile_is_applied():
    """This profile is sRGB with red and blue swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    swapped = Image.merge("RGB", SCENE.split()[::-1])
    assert np.abs(pixels(encode(swapped, "PNG", icc_profile=profile)) - pixels(encode(SCENE, "PNG"))).max() <= 2
    assert np.array_equal(pixels(encode(SCENE, "PNG", icc_profile=b"junk")), pixels(encode(SCENE, "PNG")))


def test_every_reader_opens_what_caption_opens(caption, tiny_model, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    notes = PngImagePlugin.PngInfo()
    notes.add_text("XMP", "x" * 3 * 2**20, zip=True)
    SCENE.save(photos / "text.png", pnginfo=notes)
    Image.new("1", (14_000, 13_000), 1).save(photos / "huge.png")
    assert caption(photos, tmp_path / "out").succeeded == 2
    rows = pd.read_parquet(tmp_path / "out")
    assert [each.text for each in ray_caption.Captioner(tiny_model).caption(list(rows.uri))] == list(rows.caption)
    assert ray_caption.explain(photos, tmp_path / "page.html", model=tiny_model) == 2
    ray_caption.export(tmp_path / "out", "html", tmp_path / "gallery.html")
    assert "cannot be read now" not in (tmp_path / "gallery.html").read_text()


def test_one_bad_image_does_not_cost_the_captioner_the_others(tiny_model):
    captioner = ray_caption.Captioner(tiny_model)
    with pytest.raises(InputError, match="cannot be read") as raised:
        captioner.caption([encode(SCENE), b"junk"])
    assert raised.value.captions == [captioner.caption(encode(SCENE)), None]


def test_the_real_cases_look_like_their_original(real_data):
    cases = real_data / "cases/photo"
    original = Image.open(io.BytesIO((cases / "expected.png").read_bytes()))
    colour, grey = (pixels(encode(original.convert(mode), "PNG")) for mode in ("RGB", "L"))
    for pattern in ("no_end*", "panorama*", "bad_*", "prophoto*", "grey_12*", "*white_is_zero*", "*premultiplied*"):
        for path in cases.glob(pattern):
            wanted = grey if path.name.startswith("grey") else colour
            assert np.abs(pixels(path.read_bytes()) - wanted).mean() < 5, path.name
