"""How a model wants its images. Saying so needs no decoder."""

from typing import NamedTuple, Protocol


class DecodeOptions(NamedTuple):
    size: int
    interpolation: str
    max_pixels: int
    jpeg_quality: int | None = None
    """If set, make a JPEG in the photo's own shape, with `size` as its longest side, in place of a square of pixels."""


class ImageFormat(Protocol):
    """How a model wants its images."""

    def decode_options(self, max_pixels: int) -> DecodeOptions: ...


class BoundedJpeg(NamedTuple):
    """The ImageFormat of a JPEG in the photo's own shape. It has none of the photo's metadata, such as its place."""

    longest_side: int

    def decode_options(self, max_pixels: int) -> DecodeOptions:
        return DecodeOptions(self.longest_side, "lanczos", max_pixels, jpeg_quality=95)
