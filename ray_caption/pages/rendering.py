"""What the HTML pages share. Each is one file that loads nothing, and all text in it is escaped."""

import base64
import hashlib
import io
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from ray_caption.config.settings import BatchSettings
from ray_caption.images.decoding_process import decoding_process
from ray_caption.images.formats import DecodeOptions

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Picture(NamedTuple):
    url: str
    width: int
    height: int


class Script(NamedTuple):
    source: str
    sha256: str
    """The page's content security policy lets only this script run."""


def script(name: str) -> Script:
    source = (resources.files(__package__) / "templates" / name).read_text("utf-8")
    return Script(source, base64.b64encode(hashlib.sha256(source.encode()).digest()).decode())


def render(template: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(template).render(**values).encode(errors="backslashreplace")


def data_url(image: Image.Image, format: str) -> str:
    data = io.BytesIO()
    image.save(data, format)
    return f"data:image/{format};base64,{base64.b64encode(data.getvalue()).decode()}"


def thumbnail(data: bytes, longest_side: int) -> Picture:
    """Decoded as `caption` decodes it, so that whatever got a caption can be shown."""
    limits = BatchSettings()
    options = DecodeOptions(longest_side, "bicubic", limits.max_pixels, jpeg_quality=75)
    jpeg = decoding_process(options, limits.decode_seconds).decode(data)
    with Image.open(io.BytesIO(jpeg)) as image:
        return Picture(f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", *image.size)
