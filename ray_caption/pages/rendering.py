"""What the HTML pages share. Each is one file that loads nothing, and all text in it is escaped."""

import base64
import hashlib
import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.images.decoding_process import decoding_process
from ray_caption.images.formats import DecodeOptions
from ray_caption.progress import counted, log
from ray_caption.sources.reading import read_image

_PIXELS, _READS_AT_ONCE = 320, 8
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


def thumbnail_jpeg(data: bytes, longest_side: int) -> bytes:
    """Decoded as `caption` decodes it, so that whatever got a caption can be shown."""
    limits = BatchSettings()
    options = DecodeOptions(longest_side, "bicubic", limits.max_pixels, jpeg_quality=75)
    return decoding_process(options, limits.decode_seconds).decode(data)


def thumbnail(data: bytes, longest_side: int) -> Picture:
    jpeg = thumbnail_jpeg(data, longest_side)
    with Image.open(io.BytesIO(jpeg)) as image:
        return Picture(f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", *image.size)


def pictures_of(names: Mapping[str, str], urls: UrlSettings | None) -> dict[str, Picture | None]:
    """Thumbnails by `uri`, from the names to read them by. It warns of those that cannot be read."""
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        found = dict(zip(names, pool.map(lambda name: _picture(name, urls), names.values()), strict=True))
    pictures = {uri: each if isinstance(each, Picture) else None for uri, each in found.items()}
    unread = [f"{uri}: {each}" for uri, each in found.items() if not isinstance(each, Picture)]
    if unread:
        log.warning("the page lacks %s that cannot be read now, such as %s", counted(len(unread), "photo"), unread[0])
    return pictures


def _picture(uri: str, urls: UrlSettings | None) -> Picture | Exception:
    try:
        return thumbnail(read_image(uri, urls), _PIXELS)
    except Exception as error:  # It has moved or changed since it was captioned, and decoders raise anything.
        return error
