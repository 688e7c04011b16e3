"""The one spelling of each image's `uri`, and the way back from it. docs/formats.md lists the forms."""

import os
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.storage import files

RAW_SUFFIXES = frozenset(
    {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".rwl", ".pef", ".srw", ".mrw"}
)
IMAGE_SUFFIXES = RAW_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".jp2", ".ppm", ".pgm", ".jxl"}
)
MEMBER_SCHEMES = ("tar://", "zip://", "parquet://")


class Address(NamedTuple):
    """Where the bytes of a `uri` are."""

    path: str
    kind: str = "file"
    """`file`, `url`, or the kind of container at `path`: `tar`, `zip` or `parquet`."""
    member: str = ""


def is_image_name(path: str) -> bool:
    # macOS leaves a `._NAME` of metadata beside each file that it copies.
    return files.suffix(path) in IMAGE_SUFFIXES and not files.name(path).startswith("._")


def file_uri(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:  # Parquet's strings must be UTF-8, and a file's name need not be.
        return "file://" + quote(os.fsencode(path))
    return path


def member_uri(kind: str, member: str, path: str) -> str:
    return f"{kind}://{quote(member, errors='surrogateescape')}::{file_uri(path)}"


def is_member(uris: pa.Array) -> pa.Array:
    """For each `uri`, whether it lies inside a container."""
    return pc.match_substring_regex(uris, f"^({'|'.join(MEMBER_SCHEMES)})")


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def parse_uri(uri: str) -> Address:
    if is_url(uri):
        return Address(uri, "url")
    if uri.startswith(MEMBER_SCHEMES):
        kind, _, rest = uri.partition("://")
        member, _, container = rest.partition("::")
        return Address(parse_uri(container).path, kind, unquote(member, errors="surrogateescape"))
    if uri.startswith("file://"):
        return Address(unquote(uri.removeprefix("file://"), errors="surrogateescape"))
    return Address(uri)


def image_name(uri: str) -> str:
    address = parse_uri(uri)
    if address.kind == "url":
        return unquote(files.name(uri.partition("?")[0].rstrip("/")))
    return files.name(address.member or address.path)
