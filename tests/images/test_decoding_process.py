from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from ray_caption.images.decoding_process import DecodingProcess
from ray_caption.images.formats import DecodeOptions
from tests.support.scenes import encode

RED, BLUE = bytes([255, 0, 0]), bytes([0, 0, 255])


def png(colour, **options):
    return encode(Image.new("RGB", (4, 4), tuple(colour)), "PNG", **options)


@pytest.fixture
def decoder():
    decoder = DecodingProcess(DecodeOptions(1, "bilinear", 300_000_000), seconds=60)
    assert decoder.decode(png(RED)) == RED
    yield decoder
    decoder.close()


def test_an_interrupted_request_leaves_no_reply_for_the_next_image(decoder, monkeypatch):
    def cancelled(connection):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Connection, "recv_bytes", cancelled)
        decoder.decode(png(RED))
    assert decoder.decode(png(BLUE)) == BLUE


def test_a_child_killed_from_outside_marks_no_image(decoder):
    decoder._child[0].kill()
    assert decoder.decode(png(BLUE)) == BLUE


def test_megabytes_of_metadata_are_no_fault(decoder):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert decoder.decode(png(BLUE, pnginfo=text)) == BLUE


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads peak memory from /proc")
def test_a_200_megapixel_jpeg_is_decoded_in_less_memory_than_its_pixels_fill():
    decoder = DecodingProcess(DecodeOptions(224, "bicubic", 300_000_000), seconds=60)
    assert decoder.decode(encode(Image.new("L", (16_320, 12_240), 255))) == bytes([255] * 3 * 224 * 224)
    status = Path(f"/proc/{decoder._child[0].pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 150_000
